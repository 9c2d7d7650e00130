"""Data sets in the forms in which they are published: folders, splits, shards and nested fields."""

import gzip
import io
import json
import logging
import lzma
import pathlib
import shutil
import struct
import tarfile

import fsspec
import pyarrow
import pyarrow.feather
import pytest

from tests.data.hub import REPOSITORY, serving
from tests.data.support import (
    BYTES,
    open_batches,
    pairs_in,
    take,
    tf_example,
    write_lines,
    write_pairs,
)
from tpuframe.data import DataConfig, EvalBatches, read_records
from tpuframe.data.pairs import read_pairs, text_pair
from tpuframe.data.records.tfrecord import _checksum
from tpuframe.errors import ConfigError, DataError, RunError

SHIPPED = pathlib.Path(__file__).with_name("shipped")
RECIPES = {
    "wmt": {"input_field": "translation.en", "target_field": "translation.de"},
    "squad": {"input_template": "q: {question} c: {context}", "target_field": "answers.text"},
    "sst2": {"input_field": "sentence", "target_field": "label"},
}


def texts(path, field="text", split=None, **settings):
    records = read_records(str(path), [field], DataConfig(**settings), split=split)
    return [record[field] for record in records]


def line(text):
    return json.dumps({"text": text}).encode() + b"\n"


def tfrecord(*records):
    sizes = [struct.pack("<Q", len(record)) for record in records]
    return b"".join(
        n + _checksum(n) + x + _checksum(x) for n, x in zip(sizes, records, strict=True)
    )


def trained_and_held_out(path, **settings):
    settings |= {"train": path, "eval": path, "objective": "seq2seq", "input_length": 64}
    held_out = EvalBatches(DataConfig(**settings), BYTES, batch_size=2).examples()
    trained = pairs_in(take(open_batches(3, pack=False, **settings), 1))
    return sorted(trained), [(example.input_text, *example.references) for example in held_out]


@pytest.mark.parametrize(
    ("name", "first_trained", "last_held_out"),
    [
        ("wmt", ("the river", "der Fluss"), ("the hill", "der Hügel")),
        (
            "squad",
            ("q: What is near? c: A river is near.", "river"),
            ("q: What is near? c: A hill is near.", "hill", "A hill"),
        ),
        ("sst2", ("a dull river", "negative"), ("a dull hill", "negative")),
    ],
)
def test_each_key_takes_its_split_of_what_datasets_wrote(name, first_trained, last_held_out):
    trained, held_out = trained_and_held_out(str(SHIPPED / name), **RECIPES[name])
    assert len(set(trained)) == 3 and len(held_out) == 2
    assert (trained[0], held_out[-1]) == (first_trained, last_held_out)


def test_class_names_stand_for_labels_and_an_unlabelled_row_is_bad():
    folder = SHIPPED / "sst2"
    assert texts(folder, "label", "train") == ["negative", "positive", "negative"]
    assert texts(folder / "train*", "label", reader_version=1) == ["0", "1", "0"]
    assert next(read_records(folder, ["label"], as_text=False, split="eval")) == {"label": 1}
    with pytest.raises(DataError, match="row 1: 'label' is -1.*no label"):
        texts(folder, "label", "test")
    (pair,) = read_pairs(folder / "test*", DataConfig(**RECIPES["sst2"]))
    assert (pair.input, pair.own["label"]) == ("a new road", -1)


def test_a_data_set_on_the_hub(tmp_path, monkeypatch):
    for subset in ("one", "two"):
        shutil.copytree(SHIPPED / "sst2", tmp_path / subset)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(line("a")))
    with serving(tmp_path) as hub:
        client, real = hub.client(), fsspec.filesystem
        monkeypatch.setattr(fsspec, "filesystem", lambda x: client if x == "hf" else real(x))
        name = f"hf://datasets/{REPOSITORY}"
        expected = trained_and_held_out(str(SHIPPED / "sst2"), **RECIPES["sst2"])
        assert trained_and_held_out(f"{name}/one", **RECIPES["sst2"]) == expected
        assert texts(f"{name}/*/test*", "sentence") == ["a new road"] * 2
        assert texts(f"{name}@v1/a.jsonl.gz") == ["a"]
        assert texts(f"{name}@v1/two", "label", "eval") == ["positive", "negative"]
        with pytest.raises(DataError, match="several subsets.*reviews/one"):
            texts(name, "sentence", "train")
        for typo in (f"{name}/three", "hf://datasets/me/typo", "hf://datasets"):
            with pytest.raises(DataError, match="no file matches.*HF_TOKEN"):
                texts(typo)
        for hub.status, error in ((403, DataError), (501, RunError)):
            with pytest.raises(error, match="the hub (refuses|failed)"):
                texts(f"{name}/a.jsonl.gz")


def test_every_shard_is_read_and_what_is_left_out_is_named(tmp_path, caplog):
    shards = ["a.jsonl", "c.jsonl.00", "d.jsonlines", "e.jl", "f.json-00001", "part-00000"]
    for name in [*shards, "LICENSE.txt", "README.md", "g.jsonl.bak", "_SUCCESS"]:
        (tmp_path / name).write_bytes(line(name))
    (tmp_path / "b.jsonl.xz").write_bytes(lzma.compress(line("b")))
    assert texts(tmp_path) == sorted([*shards, "b"])
    assert "leaving out LICENSE.txt, README.md, g.jsonl.bak" in caplog.text
    assert texts(tmp_path, reader_version=1) == ['{"text": "LICENSE.txt"}', "a.jsonl"]


@pytest.mark.parametrize(
    ("names", "split", "taken"),
    [
        ("train.txt validation.txt test.txt", "train", "train.txt"),
        ("train.txt validation.txt test.txt", "eval", "validation.txt"),
        ("train.txt validation.txt test.txt", "test", "test.txt"),
        ("c4-train.0.txt c4-train.1.txt c4-dev.txt", "train", "c4-train.0.txt c4-train.1.txt"),
        ("test/a.txt train/test_b.txt extra/c.txt", "eval", "test/a.txt"),
        ("test/a.txt train/b.txt extra/c.txt", "extra", "extra/c.txt"),
        ("contest.txt training.txt", "train", "training.txt"),
        ("contest.txt restraint.txt", "train", None),
    ],
)
def test_splits_go_by_names(tmp_path, caplog, names, split, taken):
    caplog.set_level(logging.INFO, "tpuframe")
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert texts(tmp_path, split=split) == (taken or names).split()
    assert ("taking the" in caplog.text) == bool(taken)
    assert len(texts(tmp_path, split=split, reader_version=1)) == len(names.split())


def test_a_missing_split_is_refused(tmp_path):
    shutil.copytree(SHIPPED / "wmt", tmp_path / "wmt", ignore=lambda *_: ["validation"])
    with pytest.raises(DataError, match="no validation split; it holds train.*data.holdout"):
        texts(tmp_path / "wmt", "translation.en", "eval")


def test_tfrecord_checksums_are_tensorflows():
    # CRC-32C's check value for these digits is 0xE3069283, which TensorFlow rotates and offsets.
    assert struct.unpack("<I", _checksum(b"123456789")) == (0xC78AB0E5,)


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord-00000-of-00001", "a.tfrecords.gz", "a"])
def test_tfrecord_files(tmp_path, name):
    content = tfrecord(tf_example(**{"doc/text": "one"}), tf_example(**{"doc/text": "twö"}))
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    assert texts(tmp_path / name, "doc.text") == ["one", "twö"]
    for broken in (content[:-3], content.replace(b"one", b"two"), content + b"\1"):
        (tmp_path / name).write_bytes(broken)
        with pytest.raises(DataError, match="corrupt, cut short"):
            texts(tmp_path / name, "doc.text", skip_bad_records=True)


def test_a_tensorflow_datasets_folder_with_its_class_names(tmp_path):
    (tmp_path / "x-train.tfrecord-00000-of-00001").write_bytes(tfrecord(tf_example(label=1)))
    for name in ("dataset_info.json", "features.json", "label.labels.txt"):
        (tmp_path / name).write_text("no\nyes\n")
    assert texts(tmp_path, "label") == ["yes"]


def test_arrow_files_by_name_and_by_content(tmp_path):
    stream = (SHIPPED / "wmt/train/data-00000-of-00001.arrow").read_bytes()
    (tmp_path / "download").write_bytes(stream)
    assert texts(tmp_path / "download", "translation.en")[0] == "the river"
    pyarrow.feather.write_feather(pyarrow.table({"text": ["a", "b"]}), tmp_path / "a.arrow")
    assert texts(tmp_path / "a.arrow") == ["a", "b"]
    (tmp_path / "cut.arrow").write_bytes(stream[:-40])
    with pytest.raises(DataError, match="cut.arrow cannot be read as Arrow"):
        texts(tmp_path / "cut.arrow", "translation.en")


def tar_of(content):
    sink, member = io.BytesIO(), tarfile.TarInfo("a.txt")
    member.size = len(content)
    with tarfile.open(fileobj=sink, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("corpus.tar.gz", tar_of(b"some text\n" * 9000), "tar archive; unpack it"),
        ("a.txt", (SHIPPED / "wmt/train/data-00000-of-00001.arrow").read_bytes(), "It is Arrow"),
        ("a.txt", tfrecord(tf_example(text="é" * 40)), "It is TFRecord"),
        ("a.bin", bytes(range(1, 256)) * 9, "binary"),
        ("a.jsonl", b'{"body": "a"}\n' * 3, "no field 'text'"),
        ("a.jsonl", b"plain text\n" * 300, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wholly_wrong_file_is_never_met_with_advice_to_skip(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message) as error:
        texts(tmp_path / name)
    assert "skip_bad_records" not in str(error.value)


def test_dotted_paths(tmp_path):
    record = {"a.b": "own", "a": {"b": "inner", "C": [{"d": 1.50}, {"d": "x"}], "e.f": {"g": 2}}}
    path = write_lines(tmp_path / "a.jsonl", [json.dumps(record)])
    fields = {"a.b": "own", "a.c.1.d": "x", "a.C.0.d": "1.5", "a.e.f.g": "2"}
    assert {field: texts(path, field)[0] for field in fields} == fields
    for field, message in [("a.x", "only 'a.b', 'a.C'"), ("a.C.2", "no such"), ("a", "as in a.b")]:
        with pytest.raises(DataError, match=f"line 1: .*{message}"):
            texts(path, field)


def test_a_template_only_substitutes(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [json.dumps({"a": "{b}", "b": "%s\\1", "n": 1.5})])
    config = DataConfig(objective="seq2seq", input_template="{{{a}}} {b}", target_template="<{n}>")
    (pair,) = read_pairs(path, config, targets=True)
    assert (pair.input, pair.references, pair.own["n"]) == ("{{b}} %s\\1", ("<1.5>",), 1.5)
    for text in ("{a.__class__}", "{a!r}", "{a:>9}", "{a[0]}"):
        with pytest.raises(DataError, match="there is no field"):
            list(read_pairs(path, DataConfig(objective="seq2seq", input_template=text)))
    for text in ("{a", "a}", "{}", "no field"):
        with pytest.raises(ConfigError, match="input_template"):
            DataConfig(objective="seq2seq", input_template=text)
    with pytest.raises(ConfigError, match="data.objective=seq2seq"):
        DataConfig(input_template="{a}")


def test_an_entrys_field_comes_before_the_sections_template():
    train = ["a", {"path": "b", "input_field": "x"}]
    config = DataConfig(train=train, objective="seq2seq", input_template="{y}{z}")
    sources = config.sources(config.train)
    assert [source.templates["input"].fields for source in sources] == [("y", "z"), ("x",)]


def test_version_1_goes_on_skipping_lists_of_targets(tmp_path):
    path = write_pairs(tmp_path / "a.jsonl", [("a", ["x"]), ("b", "y")])
    batches = open_batches(train=path, objective="seq2seq", skip_bad_records=True, reader_version=1)
    assert set(pairs_in(take(batches, 2))) == {("b", "y")}


def test_a_job_gets_every_line_and_every_column(tmp_path):
    config = DataConfig(objective="seq2seq", input_template="q: {question}")
    pairs = list(read_pairs(write_lines(tmp_path / "a.txt", ["a", "", " ", "b"]), config))
    assert [x.input for x in pairs] == [text_pair(x, "", config).input for x in ("a", "", " ", "b")]
    assert (pairs[0].input, pairs[0].own) == ("q: a", {"input": "a"})
    (pair,) = read_pairs(write_lines(tmp_path / "a.csv", [",id,Question", "0,007,why"]), config)
    assert pair.own == {"column_1": "0", "id": "007", "Question": "why"}


@pytest.mark.parametrize(
    ("unit", "documents"),
    [("line", ["a", "b", "c"]), ("paragraph", ["a\nb", "c"]), ("file", ["\na\nb\n \n\nc"])],
)
def test_documents_of_plain_text(tmp_path, unit, documents):
    (tmp_path / "a.txt").write_bytes(b"\r\na\r\nb\r\n \r\n\r\nc\r\n")
    assert texts(tmp_path / "a.txt", documents=unit) == documents
