"""The loader, the packer and prepared corpora, with fields and features that they do not know."""

import json
import pathlib

import numpy as np
import pytest

from tests.data.support import BYTES, assert_same_batches, open_batches, take, text_of, write_lines
from tpuframe.data import DataConfig, EvalBatches
from tpuframe.data.corpus.prepared import prepare
from tpuframe.data.packing import Tiling
from tpuframe.data.repacking import RepackedBatches
from tpuframe.errors import ConfigError, DataError, UserError

MODULE = "tests.objectives.weighted"
WEIGHTED = {"objective": f"{MODULE}:Weighted"}
RECORDS = [
    {"input": f"in{i}" + "x" * (i % 7), "target": f"o{i}" + "y" * (i % 5), "weight": (i - 9) / 4}
    for i in range(24)
]
SAMPLE = pathlib.Path(__file__).parents[1] / "formats/v2_corpus"


@pytest.fixture
def file(tmp_path):
    return write_lines(tmp_path / "data.jsonl", map(json.dumps, RECORDS))


def records_in(batches):
    for batch in batches:
        assert batch["weights"].dtype == np.float32
        assert not batch["weights"][batch["decoder_segment_ids"] == 0].any()
        for row, input_segments in enumerate(batch["input_segment_ids"]):
            for segment in range(1, input_segments.max() + 1):
                own = batch["decoder_segment_ids"][row] == segment
                (weight,) = set(batch["weights"][row][own].tolist())
                assert set(batch["sizes"][row][own].tolist()) == {own.sum()}
                yield {
                    "input": text_of(batch["input_ids"][row][input_segments == segment]),
                    "target": text_of(batch["target_ids"][row][own]),
                    "weight": weight,
                }


@pytest.mark.parametrize("layout", ["packed", "unpacked", "repacked"])
def test_each_example_keeps_its_features_together(file, layout):
    batches = open_batches(8, train=file, pack=layout == "packed", **WEIGHTED)
    if layout == "repacked":
        batches = RepackedBatches(batches, Tiling(), sum)
    found = list(records_in(take(batches, 3)))
    assert all(record in RECORDS for record in found)
    assert len(found) > 24 if layout == "packed" else all(x in found for x in RECORDS)


def test_held_out_batches_have_each_record_once(file):
    held_out = EvalBatches(DataConfig(eval=file, **WEIGHTED), BYTES, batch_size=4, tiling=Tiling())
    assert sorted(records_in(held_out), key=lambda record: record["weight"]) == RECORDS
    assert [x.target_text for x in held_out.examples()] == [x["target"] for x in RECORDS]


def test_a_prepared_corpus_and_its_frozen_sample_give_the_batches_of_the_file(file, tmp_path):
    prepare(DataConfig(train=file, **WEIGHTED), BYTES, str(tmp_path / "corpus"))
    expected = take(open_batches(train=file, **WEIGHTED), 4)
    for folder in (tmp_path / "corpus", SAMPLE):
        assert_same_batches(take(open_batches(train=str(folder), **WEIGHTED), 4), expected)
    with pytest.raises(
        DataError, match="holds input, target, weight, but the objective reads pairs"
    ):
        open_batches(train=str(SAMPLE), objective="seq2seq")


@pytest.mark.parametrize("weight", ["1,5", "nan", "heavy"])
def test_a_number_that_is_none_is_refused_with_its_line(tmp_path, weight):
    records = [RECORDS[0], RECORDS[1] | {"weight": weight}]
    file = write_lines(tmp_path / "data.jsonl", map(json.dumps, records))
    with pytest.raises(DataError, match="data.jsonl, line 2: 'weight' is .* finite number"):
        open_batches(train=file, **WEIGHTED)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Forgetful", "feature_groups declares"),
        ("Uneven", "weights and target_ids are in one group"),
        ("Overlong", "99 positions, where 1 to 32 fit"),
        ("Untyped", r"must list Field\(name, role\)"),
        ("np", "must be a subclass"),
        ("Wieghted", "Did you mean 'Weighted'"),
    ],
)
def test_a_mistake_in_an_objective_is_named(file, name, message):
    with pytest.raises(UserError, match=message):
        next(open_batches(train=file, objective=f"{MODULE}:{name}"))


def test_objectives_with_other_features_do_not_mix(file):
    sources = [{"path": file}, {"path": file, "objective": "seq2seq"}]
    with pytest.raises(ConfigError, match="different batches or losses"):
        DataConfig.from_mapping({"train": sources, **WEIGHTED})
