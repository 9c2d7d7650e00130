"""Every form in which people save a file, for every reader that it applies to."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from tpuframe.data import DataConfig, read_records
from tpuframe.data.records import BadRecords, lines
from tpuframe.errors import DataError

PAIRS = [("Café, s’il vous plaît", "coffee"), ('He said "hi"; twice', "Größe"), ("2 + 2", "4")]
TABLES = ["csv", "tsv"]
TEXT_FORMATS = ["txt", "jsonl", "json", *TABLES]
FIELDS = ("input", "target")


def table(rows, delimiter=",", header=FIELDS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def content(kind, pairs=PAIRS, header=FIELDS):
    objects = [dict(zip(header, pair, strict=True)) for pair in pairs]
    if kind == "txt":
        return "".join(f"{pair[0]}\n" for pair in pairs)
    if kind == "jsonl":
        return "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in objects)
    if kind == "json":
        return json.dumps(objects, ensure_ascii=False, indent=1) + "\n"
    if kind == "parquet":
        sink = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), sink)
        return sink.getvalue()
    return table(pairs, "," if kind == "csv" else "\t", header)


def expected(kind, pairs=PAIRS):
    return [pair[:1] for pair in pairs] if kind == "txt" else pairs


@pytest.fixture
def read(tmp_path):
    def read(kind, data, fields=None, *, as_text=True, bad=None, **settings):
        path = tmp_path / f"file.{kind}"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        fields = fields or (FIELDS[:1] if kind.startswith("txt") else FIELDS)
        records = read_records(path, fields, DataConfig(**settings), as_text=as_text, bad=bad)
        return [tuple(record.values()) for record in records]

    return read


def in_two_frames(text):
    return zstandard.compress(text[:9].encode()) + zstandard.compress(text[9:].encode())


def with_a_long_window(text):
    frame = bytearray(zstandard.ZstdCompressor(write_content_size=False).compress(text.encode()))
    frame[5] = (28 - 10) << 3  # The header's window size, past the 2**27 that readers allow.
    return bytes(frame)


FORMS = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n\n  \n")).encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": in_two_frames,
    "zstd --long": with_a_long_window,
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
    "bzip2": lambda text: bz2.compress(text[:9].encode()) + bz2.compress(text[9:].encode()),
    "gzip of UTF-16": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("kind", TEXT_FORMATS)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_result(read, kind, form):
    assert read(kind, FORMS[form](content(kind))) == expected(kind)


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet", *TABLES])
@pytest.mark.parametrize("header", [("INPUT", "Target"), (" input ", " target")])
def test_names_match_in_any_case_and_spacing(read, kind, header):
    assert read(kind, content(kind, header=header)) == PAIRS


def test_a_space_in_a_name_matches_an_underscore(read):
    data = content("csv", header=("Source Text", "target"))
    assert read("csv", data, ("source_text", "target")) == PAIRS


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet", *TABLES])
@pytest.mark.parametrize(("number", "text"), [(4, "4"), (-0.25, "-0.25")])
def test_a_number_as_target_is_its_text(read, kind, number, text):
    assert read(kind, content(kind, [("a", number)])) == [("a", text)]


def test_numbers_keep_their_spelling(read):
    assert read("jsonl", '{"input": true, "target": 1.50}') == [("true", "1.50")]
    sink = io.BytesIO()
    columns = {"input": ["a"], "target": pyarrow.array([0.1], pyarrow.float32())}
    pyarrow.parquet.write_table(pyarrow.table(columns), sink)
    assert read("parquet", sink.getvalue()) == [("a", "0.1")]


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("title", ["", "Pairs, March; final\n\n", "sep=;\n", "input\n"])
def test_the_header_and_the_delimiter_are_found(read, kind, delimiter, title):
    assert read(kind, title + table(PAIRS, delimiter)) == PAIRS


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_quoted_newlines(read, kind, newline):
    pairs = [("a\n\nb", "c"), ("d", 'e ""\nf'), *PAIRS]
    as_written = [tuple(text.replace("\n", newline) for text in pair) for pair in pairs]
    assert read(kind, content(kind, pairs).replace("\n", newline)) == as_written


@pytest.mark.parametrize(
    "text",
    [
        "input,target,,\na,b,,\n,,,\nc,d\n",
        'input, target\na, b\nc , "d"\n',
        "\ufeffinput,target\na,b\n\ufeffinput,target\nc,d\n",
        ",target,input\n0,b,a\n1,d,c\n",
    ],
)
def test_spreadsheet_habits(read, text):
    assert read("csv", text) == [("a", "b"), ("c", "d")]


def test_one_column_needs_no_quotes_around_commas(read):
    rows = ["Hello, text", "a; b", "c"]
    assert read("csv", "\n".join(["text", *rows]), ["text"]) == [(row,) for row in rows]


def test_quotes_are_text_in_a_tsv_that_was_only_joined(read):
    pairs = [('"Hi"', '"Hallo"'), ('"Open', "b"), ('"Yes," he said', '5" nail')]
    assert read("tsv", "".join(f"{a}\t{b}\n" for a, b in [FIELDS, *pairs])) == pairs


def test_unclear_quotes_in_a_tsv_are_left_to_the_user(read):
    text = 'input\ttarget\nx\ty\n"a\tb\nc"\td\n'
    with pytest.raises(DataError, match="line 3: .*data.quoted"):
        read("tsv", text)
    assert read("tsv", text, quoted=True)[1:] == [("a\tb\nc", "d")]
    assert read("tsv", text, quoted=False)[1:] == [('"a', "b"), ('c"', "d")]


@pytest.mark.parametrize("early", ["", '"Hi"\tb\n'])
def test_unclear_quotes_late_in_a_tsv_lose_no_record(read, early):
    plain = ("x" * 999 + "\ty\n") * 1100
    text = f'input\ttarget\n{early}{plain}"he left\t0\nthe end\t1\nshe said so"\t1\n'
    with pytest.raises(DataError, match=f"line {1102 + bool(early)}: .*data.quoted"):
        read("tsv", text)
    assert len(read("tsv", text, quoted=False)) == 1103 + bool(early)


def test_ordinary_quotes_late_in_a_tsv_are_text(read):
    text = "input\ttarget\n" + ("x" * 999 + "\ty\n") * 1100 + '"Hi"\tb\n"Yes," he said\tc\n'
    assert read("tsv", text)[-2:] == [('"Hi"', "b"), ('"Yes," he said', "c")]


@pytest.mark.parametrize("header", ["input, target, notes", 'input,target,"notes, other"'])
def test_quoted_text_is_never_changed(read, header):
    assert read("csv", f'{header}\n"  a "," ""b"" ",c\n') == [("  a ", ' "b" ')]


def test_a_comma_inside_a_name_does_not_trim_cells(read):
    assert read("csv", 'input,target,"notes, other"\n a, b ,c\n') == [(" a", " b ")]


def test_an_empty_text_in_a_single_column_is_a_record(read):
    assert read("csv", 'text\na\n""\n\n" "\nb\n', ["text"]) == [("a",), ("",), (" ",), ("b",)]


@pytest.mark.parametrize(("kind", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_a_job_over_records_keeps_a_row_of_empty_cells(tmp_path, kind, delimiter):
    path = tmp_path / f"a.{kind}"
    path.write_text("input,target\na,b\n,\n\nc,d\n".replace(",", delimiter))
    assert [record["input"] for record in read_records(path, FIELDS, whole=True)] == ["a", "", "c"]


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("bad", [b"caf\xe9", b"\x81"])
def test_a_bad_first_record_does_not_make_utf_8_another_encoding(read, mark, bad):
    data = mark + b"a\n" + bad + "\nGröße\n".encode()
    with pytest.raises(DataError, match="line 2: .*not utf-8"):
        read("txt", data)
    assert read("txt", data, skip_bad_records=True) == [("a",), ("Größe",)]


@pytest.mark.parametrize("codec", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("start", ["a", "ab"])
def test_the_sample_for_the_encoding_may_end_inside_a_character(read, monkeypatch, codec, start):
    monkeypatch.setattr(lines, "_SAMPLE_SIZE", 64)
    rows = [start, *["x😀😀😀"] * 40]
    assert read("txt", "\n".join(rows).encode(codec)) == [(row,) for row in rows]


def test_control_characters_in_utf_8_are_text(read):
    assert read("csv", table(PAIRS, "\x01"), delimiter="\x01") == PAIRS


def test_a_byte_order_mark_outranks_the_setting(read):
    for codec in ("utf-8-sig", "utf-16"):
        assert read("txt", "Größe".encode(codec), encoding="cp1251") == [("Größe",)]


def test_settings_name_what_cannot_be_detected(read):
    assert read("tsv", "a\tb\nc\td\n", columns=["target", "input"]) == [("b", "a"), ("d", "c")]
    assert read("csv", table(PAIRS, "^"), delimiter="^") == PAIRS
    assert read("dat", content("jsonl"), format="jsonl") == PAIRS
    russian = "Привет, мир\n".encode("cp1251")
    with pytest.raises(DataError, match="data.encoding"):
        read("txt", russian)
    assert read("txt", russian, encoding="cp1251") == [("Привет, мир",)]


def test_windows_1252_is_noticed_after_a_long_ascii_beginning(read, caplog):
    assert read("txt", (b"a" * 999 + b"\n") * 900 + b"caf\xe9")[-1] == ("café",)
    assert "Windows-1252" in caplog.text


@pytest.mark.parametrize("text", ["café", "1;5€ 2;7€ ", "hyvää päivää, yötä", "ação não é pão"])
@pytest.mark.parametrize("codec", ["cp1252", "utf-16-le", "utf-16-be"])
def test_text_that_misleads_a_statistical_detector(read, text, codec):
    assert read("txt", text.encode(codec)) == [(text,)]


BAD_SECOND_RECORD = [
    ("jsonl", b'{"input": "a", "target": ', "line 2: not valid JSON"),
    ("jsonl", b'{"input": "a"}', "line 2: there is no field 'target'"),
    ("jsonl", b'{"input": "a", "target": null}', "line 2: 'target' has no value"),
    ("jsonl", b'{"input": "a", "target": NaN}', "line 2: 'target' has no value"),
    ("jsonl", b'{"input": "a", "target": ["b"]}', "line 2: 'target' holds a list"),
    ("jsonl", b'{"input": "a", "target": "\\ud800"}', "line 2: 'target' is not valid Unicode"),
    ("jsonl", b'{"input": "a", "input": "b", "target": "c"}', "line 2: .*stands twice"),
    ("jsonl", b'"text"', "line 2: expected a JSON object"),
    pytest.param("jsonl", b"[" * 100_000, "line 2: .*nested too deeply", id="deep"),
    ("csv", b"a,b,c", "line 3: expected 2 cells, but the row has 3"),
    ("csv", b'"a"b,c', "line 3: its quotes"),
    ("csv", b"a,\xff", "line 3: .*not utf-8"),
    ("tsv", b"a", "line 3: expected 2 cells, but the row has 1"),
    ("txt", b"a\xff", "line 2: .*not utf-8"),
]


@pytest.mark.parametrize(("kind", "record", "message"), BAD_SECOND_RECORD)
def test_a_bad_record_stops_the_run_or_is_skipped_and_counted(read, caplog, kind, record, message):
    rows = content(kind).encode().splitlines()
    rows.insert(2 if kind in TABLES else 1, record)
    data = b"\n".join(rows)
    with pytest.raises(DataError, match=f"file.{kind}, {message}.*data.skip_bad_records"):
        read(kind, data)
    assert read(kind, data, skip_bad_records=True) == expected(kind)
    assert "skipped 1 bad record" in caplog.text


def test_bad_records_in_parquet_and_json_arrays_are_placed(read):
    pairs = [("a", "b"), ("c", None)]
    with pytest.raises(DataError, match="row 2: 'target' has no value"):
        read("parquet", content("parquet", pairs))
    with pytest.raises(DataError, match="line 6: 'target' has no value"):
        read("json", content("json", pairs))
    bad = BadRecords(skip=True)
    assert read("parquet", content("parquet", pairs), bad=bad) == pairs[:1]
    assert bad.count == 1


@pytest.mark.parametrize(
    ("kind", "data", "message"),
    [
        ("csv", "title\nid,inputs,target\n1,a,b\n", "line 2: .*'input'.*Did you mean 'inputs'"),
        ("tsv", "a\tb\nc\td\n", r"data.columns=\[input,target\]"),
        ("csv", "Input,INPUT,target\na,b,c\n", "line 1: 2 fields could be 'input'"),
        ("csv", 'input,target\na,"b\nc,d\n', "line 2: its quotes"),
        ("csv", "input,target\n", "no usable record"),
        ("csv", "", "no usable record"),
        ("csv", b"PK\x03\x04\x14\0", "Excel"),
        ("txt", bytes(range(64)) * 9 + bytes(99), "binary"),
        ("json", '[\n{"input": "a", "target": "b"},\n', "cut short"),
        ("dat", "a\tb\n", "plain text.*data.format"),
        ("parquet", b"PAR1 and no more", "cannot be read as Parquet"),
        ("parquet", content("parquet", header=("a", "b")), "no field 'input'"),
        ("txt.gz", gzip.compress(b"some text\n" * 99)[:-12], "cut short"),
        ("txt.zst", zstandard.compress(b"some text\n" * 99)[:-4], "cut short"),
        ("txt.xz", lzma.compress(b"some text\n" * 99)[:-4], "cut short"),
        ("txt.xz", lzma.compress(b"some text\n")[:20] + bytes(99), "corrupt"),
        ("txt.bz2", bz2.compress(b"some text\n" * 99)[:-4], "cut short"),
        ("txt.bz2", bz2.compress(b"some text\n")[:10] + bytes(99), "corrupt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_an_unusable_file_is_refused_even_when_skipping(read, kind, data, message):
    with pytest.raises(DataError, match=message) as error:
        read(kind, data, skip_bad_records=True)
    assert f"file.{kind}" in str(error.value)


@pytest.mark.parametrize("kind", ["txt", "jsonl", *TABLES])
def test_a_record_over_the_size_limit_is_refused(read, monkeypatch, kind):
    monkeypatch.setattr(lines, "MAX_RECORD_SIZE", 80)
    data = content(kind, [PAIRS[0], ("a" * 500, "b"), *PAIRS[1:]])
    with pytest.raises(DataError, match="over the limit"):
        read(kind, data)
    assert read(kind, data, skip_bad_records=True) == expected(kind)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", *TABLES])
def test_values_can_be_lists_and_numbers(read, kind):
    pairs = [([18, 35], 9), ([], 8)]
    assert read(kind, content(kind, pairs), as_text=False) == pairs


def test_optional_fields_and_places(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"a": 1, "B": 2}\n\n{"a": 3}\n')
    records = list(read_records(path, ["a"], optional=["b"], as_text=False))
    assert records == [{"a": 1, "b": 2}, {"a": 3}]
    assert records[1].where == f"{path}, line 3"


def test_folders_globs_and_lists(tmp_path):
    for name in ("b.txt", "a.txt", "deep/c.txt", "README.md", ".hidden/d.txt", "_e.txt", "[f].txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)

    def names(*paths):
        return [r["text"] for r in read_records([str(tmp_path / p) for p in paths], ["text"])]

    assert names("") == ["[f].txt", "a.txt", "b.txt", "deep/c.txt"]
    assert names("**/[a-c].txt") == ["a.txt", "b.txt", "deep/c.txt"]
    assert names("b.txt", "[f].txt", "README.md") == ["b.txt", "[f].txt", "README.md"]
    with pytest.raises(DataError, match="no file matches .*Did you mean 'a.txt'"):
        names("aa.txt")


def test_installed_tensorflow_does_not_take_over_cloud_paths(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise AssertionError('TensorFlow was imported')")
    program = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem
from tpuframe import storage

type(epath.backend.fsspec_backend).fs = lambda self, path: MemoryFileSystem()
assert storage.to_path(".").exists()
assert storage.names_in(storage.to_path("gs://bucket/missing")) == []
"""
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"EPATH_USE_TF": "1"}, check=True
    )


def test_the_builtin_parts_share_no_paragraph():
    from pydoc_data.topics import topics

    train, held_out = (
        " ".join(record["text"] for record in read_records(f"builtin:{name}", ["text"]))
        for name in ("python_docs", "python_docs_eval")
    )
    paragraphs = {" ".join(p.split()) for p in topics["specialnames"].split("\n\n") if len(p) > 400}
    assert paragraphs and all((p in train) != (p in held_out) for p in paragraphs)
    assert len(train) > 200_000 and len(held_out) > 8_000


FUZZ = settings(max_examples=120, deadline=None, derandomize=True, database=None)
PIECES = [b"input", b"target", b"\xff\xfe", b"\x1f\x8b", b"\xc3\xa9", b"null"]
PIECES += [bytes([byte]) for byte in b'",;\t\n\r{}[]: \\a1\0\xe9']


@FUZZ
@given(
    st.sampled_from(TEXT_FORMATS),
    st.integers(0, 80),
    st.lists(st.sampled_from(PIECES), max_size=12).map(b"".join),
    st.booleans(),
)
def test_corruption_gives_records_or_a_data_error(tmp_path_factory, kind, place, noise, skip):
    data = content(kind).encode()
    path = tmp_path_factory.getbasetemp() / f"fuzz.{kind}"
    path.write_bytes(data[:place] + noise + data[place + len(noise) :])
    fields = FIELDS[: len(expected(kind)[0])]
    try:
        records = list(read_records(path, fields, DataConfig(skip_bad_records=skip)))
    except DataError as error:
        records, message = [], str(error)
    assert records or str(path) in message
    assert all(record[field].encode() is not None for record in records for field in fields)


CELLS = st.text('ab",;\t\n é', max_size=6).map(lambda text: f"x{text}")


@FUZZ
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;"))
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path_factory, pairs, delimiter):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    path.write_text(table(pairs, delimiter), encoding="utf-8")
    assert [tuple(record.values()) for record in read_records(path, FIELDS)] == pairs
