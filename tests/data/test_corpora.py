"""Corpora that are not simply loaded: streamed, prepared and indexed."""

import contextlib
import gzip
import json
import lzma
import os
import pathlib
import sys
import types
from unittest import mock

import pyarrow.ipc
import pyarrow.parquet
import pytest

from tests.data.support import (
    BYTES,
    assert_same_batches,
    numbered_lines,
    numbered_pairs,
    open_batches,
    pairs_in,
    take,
    text_of,
    texts_in,
    tf_example,
    write_lines,
    write_pairs,
)
from tests.pods.emulator import Emulator
from tpuframe import cli
from tpuframe.data import DataConfig, EvalBatches
from tpuframe.data.corpus import encoding, opening, streamed
from tpuframe.data.corpus.prepared import prepare
from tpuframe.data.streams import open_streams
from tpuframe.errors import ConfigError, DataError

LINES = [*numbered_lines(150), "café " * 90 + "fin", "x" * 127, "y" * 128, *numbered_lines(3)]


def documents_of(path, **settings):
    """Every block of a corpus in order, as the texts of each field."""
    config = DataConfig(**{"train": path, "input_length": 64} | settings)
    (stream,) = open_streams(config, BYTES, seed=0)
    assert not stream.corpus.in_memory
    fields = stream.blocks.read(range(stream.blocks.count)).fields
    return [[text_of(ids.tolist()) for ids in field if len(ids)] for field in fields.values()]


def prepared(tmp_path, train, **settings):
    prepare(DataConfig(train=train, **settings), BYTES, str(tmp_path / "prepared"))
    return str(tmp_path / "prepared")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n\n"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize("kind", ["txt", "jsonl"])
def test_streamed_blocks_hold_each_line_once(tmp_path, everything_is_large, kind, codec, newline):
    rows = LINES if kind == "txt" else [json.dumps({"Text": x}, ensure_ascii=False) for x in LINES]
    for name, part in (("a", rows[:70]), ("b", []), ("c", rows[70:])):
        (tmp_path / f"{name}.{kind}").write_bytes(newline.join(part).encode(codec))
    assert documents_of(str(tmp_path)) == [LINES]


def test_a_streamed_host_reads_only_its_share(tmp_path, everything_is_large, monkeypatch):
    path = write_lines(tmp_path / "a.txt", numbered_lines(5000))
    starts, find = [], streamed._lines_starting_in
    monkeypatch.setattr(streamed, "_lines_starting_in", lambda *a: starts.append(a[1]) or find(*a))
    shares = []
    for index in (0, 1):
        starts.clear()
        take(open_batches(host=(index, 2), train=path), 50)
        shares.append(set(starts))
    assert shares[0].isdisjoint(shares[1])
    assert 0 < len(shares[0]) * 128 < (tmp_path / "a.txt").stat().st_size / 10


def test_a_streamed_bad_record_is_named_by_line_or_counted(tmp_path, everything_is_large, caplog):
    rows = [json.dumps({"text": line}) for line in LINES]
    path = write_lines(tmp_path / "a.jsonl", [*rows[:99], "oops", *rows[99:]])
    with pytest.raises(DataError, match="a.jsonl, line 100: not valid JSON"):
        take(open_batches(train=path), 200)
    batches = open_batches(train=path, skip_bad_records=True)
    take(batches, 200)
    batches.close()
    assert "bad records while training" in caplog.text

    nothing = write_lines(tmp_path / "b.jsonl", ["oops"] * 50)
    with pytest.raises(DataError, match="no usable record"):
        next(open_batches(train=nothing, skip_bad_records=True))


def test_a_large_corpus_is_summarised_from_a_sample(tmp_path, everything_is_large):
    path = write_lines(tmp_path / "a.txt", numbered_lines(9000))
    facts = dict(line.split(None, 1) for line in open_batches(train=path).summary().splitlines())
    assert int(facts["records"].split()[1].replace(",", "")) == pytest.approx(9000, rel=0.05)
    assert "sample" in facts["note"]


@pytest.mark.parametrize(
    "pack", [gzip.compress, lzma.compress, lambda data: data.decode().encode("utf-16")]
)
def test_a_large_file_that_cannot_be_streamed_points_to_prepare(
    tmp_path, monkeypatch, caplog, pack
):
    path = tmp_path / "a.txt"
    path.write_bytes(pack(b"some text\n" * 500))
    monkeypatch.setattr(opening, "SMALL_BYTES", 10)
    assert set(texts_in(take(open_batches(train=str(path)), 1))) == {"some text"}
    assert "tpuframe prepare" in caplog.text
    monkeypatch.setattr(opening, "MOST_BYTES_LOADED", 1000)
    with pytest.raises(DataError, match="tpuframe prepare"):
        open_batches(train=str(path))


def test_a_prepared_mixture_gives_the_batches_of_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_CHUNK_RECORDS", 1)
    train = [
        {"path": write_lines(tmp_path / "a.txt", LINES), "weight": 2, "prefix": "t: "},
        {"path": write_pairs(tmp_path / "b.jsonl", numbered_pairs(200)), "objective": "seq2seq"},
    ]
    folder = tmp_path / "moved"
    (tmp_path / prepared(tmp_path, train)).rename(folder)
    raw, ready = (open_batches(train=spec, target_length=32) for spec in (train, str(folder)))
    assert raw.fingerprint() == ready.fingerprint()
    assert_same_batches(take(ready, 40), take(raw, 40))


def test_blocks_of_prepared_text_hold_it_all(tmp_path, everything_is_large):
    lines = [line.replace("é", "e") for line in LINES]
    (pieces,) = documents_of(prepared(tmp_path, write_lines(tmp_path / "a.txt", lines)))
    assert "".join(pieces) == "".join(lines)
    assert pieces[:150] == lines[:150]


def test_prepared_pairs_train_and_evaluate(tmp_path, everything_is_large):
    pairs = numbered_pairs(101)
    folder = prepared(tmp_path, write_pairs(tmp_path / "a.jsonl", pairs), objective="seq2seq")
    assert list(zip(*documents_of(folder, objective="seq2seq"), strict=True)) == pairs
    config = DataConfig(eval=folder, objective="seq2seq", input_length=32)
    assert pairs_in(EvalBatches(config, BYTES, batch_size=8)) == pairs
    with pytest.raises(DataError, match="inputs of up to 10 tokens"):
        open_batches(train=folder, objective="seq2seq", input_length=8, overlong="error")


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_large_corpus_resumes_on_other_hosts(tmp_path, everything_is_large, is_prepared):
    path = write_lines(tmp_path / "a.txt", LINES)
    path = prepared(tmp_path, path) if is_prepared else path
    whole, half = open_batches(train=path), open_batches(host=(1, 2), train=path)
    take(whole, 45)
    half.set_state(whole.get_state())
    expected = [{key: rows[2:] for key, rows in batch.items()} for batch in take(whole, 45)]
    assert_same_batches(take(half, 45), expected)


def test_an_interrupted_prepare_is_refused_and_can_be_run_again(tmp_path):
    def interrupt(tally):
        raise KeyboardInterrupt

    path, folder = write_lines(tmp_path / "a.txt", LINES), str(tmp_path / "prepared")
    with pytest.raises(KeyboardInterrupt):
        prepare(DataConfig(train=path), BYTES, folder, interrupt)
    with pytest.raises(DataError, match="has not finished"):
        open_batches(train=folder)
    assert f"records    {len(LINES)}" in open_batches(train=prepared(tmp_path, path)).summary()
    with pytest.raises(DataError, match="already holds a prepared corpus"):
        prepared(tmp_path, path)


@pytest.mark.parametrize("names", [["tokens.bin", "offsets.bin"], ["source-0/tokens.bin"], ["a"]])
def test_prepare_overwrites_nothing_that_it_did_not_write(tmp_path, names):
    files = [tmp_path / "prepared" / name for name in names]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("the user's own")
    with pytest.raises(DataError, match="in use"):
        prepared(tmp_path, write_lines(tmp_path / "a.txt", LINES))
    assert {file.read_text() for file in files} == {"the user's own"}


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_file_replaced_in_mid_run_is_named(tmp_path, everything_is_large, is_prepared):
    source = write_lines(tmp_path / "a.txt", LINES)
    batches = open_batches(train=prepared(tmp_path, source) if is_prepared else source)
    take(batches, 2)
    file = tmp_path / ("prepared/tokens.bin" if is_prepared else "a.txt")
    (tmp_path / "new").write_bytes(file.read_bytes().replace(b"o", b"p"))
    (tmp_path / "new").replace(file)
    with pytest.raises(DataError, match=f"{file} has been changed or replaced"):
        take(batches, 200)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_cloud_storage_is_read_ahead_and_watched(tmp_path, everything_is_large, is_prepared):
    path = write_lines(tmp_path / "a.txt", LINES)
    path = prepared(tmp_path, path) if is_prepared else path
    with contextlib.ExitStack() as cleanup:
        cloud = cleanup.enter_context(contextlib.closing(Emulator(delay=0.005)))
        cleanup.enter_context(mock.patch.dict(os.environ, cloud.environment))
        for file in filter(pathlib.Path.is_file, tmp_path.rglob("*")):
            cloud.put(str(file.relative_to(tmp_path)), file.read_bytes())
        batches = open_batches(train=f"gs://bucket/{pathlib.Path(path).name}")
        cleanup.callback(batches.close)
        assert_same_batches(take(batches, 60), take(open_batches(train=path), 60))
        assert cloud.most_in_flight > 4
        name = "prepared/tokens.bin" if is_prepared else "a.txt"
        cloud.put(name, cloud.read(name).replace(b"o", b"p"))
        with pytest.raises(DataError, match=f"{name} has been changed or replaced"):
            take(batches, 400)
    assert not cloud.strays


@pytest.mark.parametrize("is_large", [False, True])
def test_a_holdout_parts_the_records(tmp_path, monkeypatch, is_large):
    monkeypatch.setattr(opening, "SMALL_BYTES", 0 if is_large else 1 << 20)
    pairs = numbered_pairs(200)
    settings = {"objective": "seq2seq", "input_length": 32, "holdout": 0.1}
    sides = []
    for name, order in (("a.jsonl", pairs), ("b.jsonl", pairs[::-1])):
        path = write_pairs(tmp_path / name, order)
        held_out = pairs_in(EvalBatches(DataConfig(train=path, **settings), BYTES, batch_size=4))
        trained = pairs_in(take(open_batches(train=path, seed=len(sides), **settings), 80))
        assert sorted({*trained} | {*held_out}) == sorted(pairs) and not {*trained} & {*held_out}
        sides.append(sorted(held_out))
    assert sides[0] == sides[1]
    assert len(sides[0]) == pytest.approx(20, abs=10 if is_large else 0)
    with pytest.raises(ConfigError, match="data.holdout"):
        prepared(tmp_path, path, **settings)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tokens.bin", lambda data: data[:-2], "cut short or corrupt"),
        ("tokens.bin", lambda data: b"\x09" + data[1:], "cut short or corrupt"),
        ("tpuframe_corpus.json", lambda data: data[:40], "cut short or corrupt"),
        ("tpuframe_corpus.json", lambda d: d.replace(b'version": 1', b'version": 3'), "newer"),
        ("tpuframe_corpus.json", lambda d: d.replace(b'"bytes"', b'"other"'), "tokenizer other"),
    ],
)
def test_a_prepared_corpus_that_does_not_fit_is_refused(tmp_path, name, change, message):
    folder = prepared(tmp_path, write_lines(tmp_path / "a.txt", LINES))
    with pytest.raises(DataError, match="plain text"):
        open_batches(train=folder, objective="seq2seq")
    file = tmp_path / "prepared" / name
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(DataError, match=message):
        open_batches(train=folder)


def test_the_prepare_command(tmp_path, capsys):
    path, folder = write_lines(tmp_path / "a.txt", ["one", "three"]), str(tmp_path / "out")
    assert cli.main(["prepare", "quickstart", folder, f"data.train={path}"]) == 0
    assert "2 records as 8 tokens" in capsys.readouterr().out
    assert set(texts_in(take(open_batches(train=folder), 2))) == {"one", "three"}
    assert cli.main(["prepare", "recommender", str(tmp_path / "other")]) == 2
    assert "no text to tokenise" in capsys.readouterr().err


def test_the_prepare_command_passes_on_a_mixtures_target_length(tmp_path, capsys):
    text = write_lines(tmp_path / "a.txt", ["one"])
    pairs = write_pairs(tmp_path / "b.jsonl", [("a", "b")])
    train = json.dumps([text, {"path": pairs, "objective": "seq2seq"}])
    assert cli.main(["prepare", "quickstart", str(tmp_path / "out"), f"data.train={train}"]) == 0
    assert "data.target_length=128" in capsys.readouterr().out


@pytest.mark.parametrize(
    "serialise",
    [str.encode, lambda x: json.dumps({"text": x}).encode(), lambda x: tf_example(url="u", text=x)],
)
def test_array_record_files(tmp_path, serialise):
    from array_record.python.array_record_module import ArrayRecordWriter

    lines = numbered_lines(20)
    for index in (0, 1):
        name = tmp_path / f"c4.array_record-0000{index}-of-00002"
        writer = ArrayRecordWriter(str(name), "group_size:1")
        for line in lines[index * 10 :][:10]:
            writer.write(serialise(line))
        writer.close()
    assert documents_of(str(tmp_path)) == [lines]
    config = DataConfig(eval=str(tmp_path), input_length=64)
    assert texts_in(EvalBatches(config, BYTES, batch_size=8)) == lines


def test_a_users_grain_source(monkeypatch):
    import grain

    pairs = grain.MapDataset.range(20).map(lambda i: {"input": f"{i}+1", "target": i + 1})
    module = types.SimpleNamespace(
        pairs=lambda: pairs.filter(lambda pair: pair["target"] != 5), endless=pairs.repeat(), n=1
    )
    monkeypatch.setitem(sys.modules, "my_data", module)
    monkeypatch.setattr(sys, "path", list(sys.path))
    batches = take(open_batches(train="grain:my_data:pairs", objective="seq2seq"), 20)
    assert set(pairs_in(batches)) == {(f"{i}+1", str(i + 1)) for i in range(20) if i != 4}
    for name, message in (("endless", "repeat"), ("n", "__getitem__"), ("typo", "cannot load")):
        with pytest.raises(DataError, match=message):
            open_batches(train=f"grain:my_data:{name}", objective="seq2seq")


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_large_columnar_files_are_read_in_place(tmp_path, everything_is_large, monkeypatch, kind):
    def write(pairs):
        classes = {"target": {"_type": "ClassLabel", "names": ["no", "yes"]}}
        described = {"huggingface": json.dumps({"info": {"features": classes}})}
        table = pyarrow.table([*zip(*pairs, strict=True)], ["input", "target"], metadata=described)
        new_writer = pyarrow.ipc.new_stream if kind == "arrow" else pyarrow.parquet.ParquetWriter
        with new_writer(str(tmp_path / "new"), table.schema) as writer:
            writer.write_table(table, 7)
        return str((tmp_path / "new").replace(tmp_path / f"a.{kind}"))

    monkeypatch.setattr(opening, "MOST_BYTES_LOADED", 0)
    rows = [(f"in{i}", i % 2) for i in range(100)]
    path = write(rows)
    inputs, targets = documents_of(path, objective="seq2seq")
    assert (inputs, targets) == ([text for text, _ in rows], ["no", "yes"] * 50)
    batches = open_batches(train=path, objective="seq2seq")
    write([*rows[:29], ("unlabelled", -1), *rows])
    with pytest.raises(DataError, match="has been changed"):
        next(batches)
    with pytest.raises(DataError, match="row 30: 'target' is -1"):
        documents_of(path, objective="seq2seq")
