"""Records that are nested, partly absent or spread over files, and files that are awkward to read.

The files in cases/ follow public bug reports.
"""

import gzip
import json
import pathlib
import shutil
import tracemalloc
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.support import (
    BYTES,
    open_batches,
    pairs_in,
    take,
    texts_in,
    tf_example,
    write_lines,
    write_pairs,
)
from tests.data.test_shipped import tfrecord
from tpuframe.data import DataConfig, EvalBatches, read_records
from tpuframe.data.corpus import columnar, opening
from tpuframe.data.pairs import read_pairs, text_pair
from tpuframe.data.records import lines, objects
from tpuframe.errors import ConfigError, DataError
from tpuframe.run import load_config

CASES = pathlib.Path(__file__).with_name("cases")
SQUAD = {"input_template": "{question}", "target_field": "answers.text"}
NESTED = SQUAD | {"unnest": "data.paragraphs.qas"}
ALIGNED = [
    ("Good morning.", "Guten Morgen."),
    ("See you\rlater.", "Bis dann."),
    ("Thank\u2028you.", "Danke."),
]


def held_out(spec, **settings):
    spec = list(map(str, spec)) if isinstance(spec, list) else str(spec)
    config = DataConfig(eval=spec, objective="seq2seq", **settings)
    examples = EvalBatches(config, BYTES, batch_size=1).examples()
    return [(example.input_text, *example.references) for example in examples]


def trained(spec, count, **settings):
    batches = open_batches(1, train=spec, objective="seq2seq", pack=False, **settings)
    return sorted(pairs_in(take(batches, count)))


def write_objects(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        write_lines(path, map(json.dumps, rows))
    return str(path)


def test_alpaca():
    overrides = ["data.input_template={instruction} {input}", "data.target_field=output"]
    template = load_config("finetune", overrides).data.input_template
    with pytest.raises(DataError, match=r"line 7: there is no field 'input'.*\{input\?\}"):
        held_out(CASES / "alpaca.json", input_template=template, target_field="output")
    found = held_out(
        CASES / "alpaca.json", input_template="{instruction} {input?}", target_field="output"
    )
    assert found == [
        ("Add these. 2, 3", "5"),
        ("Name a fruit. ", "Pear."),
        ("Name a bird. ", "Wren."),
    ]


@pytest.mark.parametrize("text", ["{a} {b}", "{a}", "{a}: {b?}", "[{a}]", '"{a}" or "{b}"'])
def test_an_override_of_a_text_key_is_taken_as_typed(text):
    overrides = ["data.input_template={old}", f"data.input_template={text}", f"data.prefix={text}"]
    data = load_config("finetune", overrides).data
    assert data.input_template == data.prefix == text and type(data.prefix) is str


def test_an_override_of_any_other_key_is_still_yaml():
    data = load_config("finetune", ["data.train=[a, b]", 'data.prefix="x: "']).data
    assert (data.train, data.prefix) == (("a", "b"), "x: ")
    with pytest.raises(ConfigError, match="the value of data.train, line 1"):
        load_config("finetune", ["data.train=[a] [b]"])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_optional_fields(tmp_path, name):
    path = tmp_path / name
    if name == "a.csv":
        write_lines(path, ["q,hint,Sure?,target", "a,b,y,c", "d,,n,e"])
    else:
        rows = [("a", "b", "y", "c"), ("d", None, "n", "e")]
        write_objects(
            path, [dict(zip(("q", "hint", "Sure?", "target"), x, strict=True)) for x in rows]
        )
    assert held_out(path, input_template="{q}|{hint?}|{typo?}") == [("a|b|", "c"), ("d||", "e")]
    assert held_out(path, input_template="{Sure?}") == [("y", "c"), ("n", "e")]
    config = DataConfig(objective="seq2seq", input_template="<{hint?}>")
    assert [pair.input for pair in read_pairs(path, config)] == ["<b>", "<>"]
    batches = open_batches(train=str(path), objective="seq2seq", input_template="{hint?}{typo?}")
    assert batches.summary().count("check its spelling") == 1


def test_a_bare_text_fills_the_one_field_that_is_needed():
    config = DataConfig(objective="seq2seq", input_template="<{a}|{b?}>")
    assert text_pair("x", "", config).input == "<x|>"


def test_chat_messages():
    fields = {"input_field": "messages.-2.content", "target_field": "messages.-1.content"}
    expected = [("Name a fruit.", "Pear."), ("Name a bird.", "Wren.")]
    assert held_out(CASES / "chat.jsonl", **fields) == expected
    with pytest.raises(DataError, match="line 1: there is no field 'messages.-3.content'"):
        held_out(CASES / "chat.jsonl", **fields | {"input_field": "messages.-3.content"})


def test_squad_2_has_empty_answers():
    answers = [references for _, *references in held_out(CASES / "squad2.jsonl", **SQUAD)]
    assert answers == [["the Northern Guild"], [""], [""], ["1871"]]
    pairs = trained(str(CASES / "squad2.jsonl"), 4, **SQUAD)
    assert sorted(target for _, target in pairs) == ["", "", "1871", "the Northern Guild"]


@pytest.mark.parametrize("form", ["as shipped", "indented", "parquet", "streamed"])
def test_nested_squad(tmp_path, request, form):
    path, document = CASES / "dev-v1.1.json", json.loads((CASES / "dev-v1.1.json").read_text())
    if form == "indented":
        (path := tmp_path / "a.json").write_text(json.dumps(document, indent=1))
    elif form == "parquet":
        path = write_objects(tmp_path / "a.parquet", [document])
    elif form == "streamed":
        request.getfixturevalue("everything_is_large")
        path = write_objects(tmp_path / "a.jsonl", [document] * 2)
    settings = NESTED | {"input_template": "{version} {title}: {question}", "input_length": 64}
    expected = [
        ("1.1 Lighthouse: When was the lighthouse built?", "1871"),
        ("1.1 Lighthouse: Who built the lighthouse?", "the Northern Guild"),
    ]
    assert sorted(set(held_out(path, **settings))) == expected
    assert sorted(set(trained(str(path), 8, **settings))) == expected
    with pytest.raises(DataError, match="set data.unnest=data.paragraphs.qas"):
        held_out(path, **SQUAD)


def test_a_job_gets_each_item_with_its_parents_fields_and_takes_plain_records_too(tmp_path):
    rows = [
        {"id": 1, "c": "x", "qs": [{"id": 7, "q": "a"}, {"id": 8, "q": "b"}]},
        {"c": "y", "q": "d"},
    ]
    config = DataConfig(objective="seq2seq", unnest="qs", input_template="{c}{q}")
    first, second, plain = read_pairs(write_objects(tmp_path / "a.jsonl", rows), config)
    assert first.own == {"c": "x", "parent_id": 1, "id": 7, "q": "a"}
    assert (second.input, plain.input) == ("xb", "yd") and second.where.endswith("line 1, qs.1")


def test_items_may_be_texts_or_stored_by_column_and_one_bad_item_costs_no_other(tmp_path):
    row = {"input": "a", "texts": ["b", None, "c"], "by": {"target": ["d", "e"], "n": [1, 2]}}
    path = write_objects(tmp_path / "a.jsonl", [row])
    assert held_out(path, unnest="by")[0] == ("a", "d", "e")
    entries = [{"path": path, "unnest": "texts", "target_field": "texts"}]
    assert trained(entries, 2, skip_bad_records=True) == [("a", "b"), ("a", "c")]
    with pytest.raises(DataError, match="line 1, texts.1: 'texts' has no value"):
        trained(entries, 2)
    for unnest, message in (("txts", "Did you mean 'texts'"), ("input", "'input' is not a list")):
        with pytest.raises(DataError, match=message):
            held_out(path, unnest=unnest)


def test_the_record_limit_is_for_the_items_of_a_nested_file(monkeypatch, everything_is_large):
    for module in (lines, objects):
        monkeypatch.setattr(module, "MAX_RECORD_SIZE", 100)
    assert len(set(trained(str(CASES / "dev-v1.1.json"), 2, **NESTED))) == 2
    with pytest.raises(DataError, match="qas.0: the record is over the limit"):
        held_out(CASES / "dev-v1.1.json", **NESTED | {"input_template": "{context}"})


@pytest.mark.parametrize(
    ("names", "spec", "settings"),
    [
        ("val.source val.target", ["val.source", "val.target"], {}),
        ("val.source val.target", ["val.target", "val.source"], {}),
        ("val.source val.target", ["val.*"], {}),
        ("a.src.gz a.tgt.gz", [""], {}),
        ("src-a.txt tgt-a.txt", [""], {}),
        ("a.en a.de", ["a.en", "a.de"], {}),
        ("a.de-en.en a.de-en.de", [""], {"input_field": "en", "target_field": "de"}),
    ],
)
def test_line_aligned_files(tmp_path, everything_is_large, names, spec, settings):
    for name, case in zip(names.split(), ("val.source", "val.target"), strict=True):
        content = (CASES / case).read_bytes()
        (tmp_path / name).write_bytes(gzip.compress(content) if "gz" in name else content)
    paths = [str(tmp_path / name) for name in spec]
    assert held_out(paths, **settings) == trained(paths, 3, **settings) == ALIGNED


def test_a_folder_of_line_aligned_splits(tmp_path):
    for side in ("source", "target"):
        shutil.copy(CASES / f"val.{side}", tmp_path)
        write_lines(tmp_path / f"train.{side}", [side, "", "x" * (side == "source")])
    assert held_out(tmp_path) == ALIGNED
    assert trained(str(tmp_path), 2) == [("source", "target"), ("x", "")]
    for path in (tmp_path, tmp_path / "val.source"):
        inputs = [pair.input for pair in read_pairs(path, DataConfig(objective="seq2seq"))]
        assert inputs == [text for text, _ in ALIGNED]


def test_files_that_are_not_aligned_are_refused(tmp_path):
    paths = [write_lines(tmp_path / "a.source", "abcd"), write_lines(tmp_path / "a.target", "ab")]
    with pytest.raises(DataError, match="a.source has 4 and .*a.target has 2"):
        held_out(paths, skip_bad_records=True)
    shards = [write_lines(tmp_path / f"a.{n}.txt", "ab") for n in (1, 2)]
    with pytest.raises(DataError, match="plain text.*train.source, train.target"):
        trained(shards, 1)


def test_a_carriage_return_is_text_in_a_streamed_file_too(everything_is_large):
    batches = open_batches(1, train=str(CASES / "val.source"), pack=False)
    assert set(texts_in(take(batches, 9))) == {text for text, _ in ALIGNED}


def test_a_quote_late_in_a_tsv():
    def count(**settings):
        config = DataConfig(**settings)
        return sum(1 for _ in read_records(CASES / "late.tsv.gz", ["sentence", "label"], config))

    with pytest.raises(DataError, match="line 14002: .*data.quoted"):
        count()
    assert count(quoted=False) == 14_003


@pytest.mark.parametrize("level", [1, 3, 6, 9])
@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord.zlib"])
def test_a_zlib_tfrecord(tmp_path, name, level):
    content = zlib.compress(tfrecord(tf_example(text="one"), tf_example(text="two")), level)
    (tmp_path / name).write_bytes(content)
    assert [x["text"] for x in read_records(tmp_path, ["text"])] == ["one", "two"]
    (tmp_path / name).write_bytes(content[:-6])
    with pytest.raises(DataError, match="cut short"):
        list(read_records(tmp_path, ["text"]))


def test_files_that_only_start_as_zlib_does(tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(tfrecord(b"a" * 0x178))
    write_lines(tmp_path / "b.txt", ["x^2 ≥ 0"])
    assert [x["text"] for x in read_records(tmp_path, ["text"])] == ["a" * 0x178, "x^2 ≥ 0"]


def test_times_in_nanoseconds(tmp_path):
    at = pa.timestamp("ns", "UTC")
    columns = {
        "input": ["a"],
        "at": pa.array([1_700_000_000_123_456_789], at),
        "log": pa.array([[{"at": 1}]], pa.list_(pa.struct({"at": at}))),
        "took": pa.array([1], pa.duration("ns")),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    (pair,) = read_pairs(tmp_path / "a.parquet", DataConfig(objective="seq2seq"))
    assert pair.input == "a" and "2023-11-14 22:13:20.123456789" in str(pair.own["at"])


@pytest.mark.parametrize("kind", ["parquet", "tfrecord"])
def test_the_record_limit_holds_in_binary_formats(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(objects, "MAX_RECORD_SIZE", 50)
    path, texts = tmp_path / f"a.{kind}", ["a", "b" * 51]
    if kind == "parquet":
        write_objects(path, [{"text": text} for text in texts])
    else:
        path.write_bytes(tfrecord(*(tf_example(text=text) for text in texts)))
    with pytest.raises(DataError, match="2: the record is over the limit"):
        list(read_records(path, ["text"]))


def test_a_job_keeps_the_place_of_an_empty_parquet_row(tmp_path):
    rows = [{"input": x, "id": x} for x in ("a", None, "b")]
    pairs = read_pairs(write_objects(tmp_path / "a.parquet", rows), DataConfig(objective="seq2seq"))
    assert [(pair.input, pair.own["id"]) for pair in pairs] == [("a", "a"), ("", None), ("b", "b")]


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_large_row_groups_are_read_in_place_in_pieces(tmp_path, monkeypatch, kind):
    for module, name, size in [
        (opening, "SMALL_BYTES", 0),
        (opening, "MOST_BYTES_LOADED", 100),
        (columnar, "_LARGEST_GROUP", 500),
        (columnar, "_PIECE", 200),
    ]:
        monkeypatch.setattr(module, name, size)
    pairs = sorted((f"in{n}", f"out{n}") for n in range(301))
    table, path = (
        pa.table(list(zip(*pairs, strict=True)), ["input", "target"]),
        tmp_path / f"a.{kind}",
    )
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=130)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=130)
    config = DataConfig(train=str(path), objective="seq2seq")
    (stream,) = open_batches(train=config.train, objective="seq2seq")._streams
    sizes = [stream.blocks.read([n]).tally["records"] for n in range(stream.blocks.count)]
    assert sum(sizes) == 301 and max(sizes) < 20
    assert sorted(set(trained(config.train, 900))) == pairs


def test_many_rows_of_one_input_take_linear_memory(tmp_path):
    def peak(count):
        path = write_pairs(tmp_path / "a.jsonl", [("a", str(n)) for n in range(count)])
        tracemalloc.start()
        first, *_ = held_out(path)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(first) == 1 + count
        return most

    assert peak(2000) < 6 * peak(500)


@pytest.mark.parametrize("side", ["input", "target"])
def test_the_truncation_warning_names_the_key_to_raise(tmp_path, caplog, side):
    path = write_objects(tmp_path / "a.jsonl", [{"input": "a", "target": "b"} | {side: "x" * 20}])
    held_out(path, input_length=8, target_length=9)
    trained(path, 1, input_length=8, target_length=9)
    assert [x.split("cut to fit ")[1][:-2] for x in caplog.messages] == [f"data.{side}_length"] * 2


@pytest.mark.parametrize(
    ("values", "template", "advice", "absent"),
    [
        ({"hint": None}, "{q} {hint}", "write {hint?} in the template", "Name yours"),
        ({}, "{q} {hint}", "Name yours with data.input_template", "data.input_field"),
        ({}, None, "data.input_field", "template"),
    ],
)
def test_the_advice_for_a_missing_field_suits_the_setting_that_names_it(
    tmp_path, values, template, advice, absent
):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"q": "a", "target": "b"} | values))
    with pytest.raises(DataError) as raised:
        held_out(path, input_template=template)
    message = str(raised.value).replace(str(path), "")
    assert advice in message and absent not in message
