"""From records with lists of texts to packed rows, and the errors on the way."""

import itertools
import json

import numpy as np
import pytest

from tests.data.support import BYTES, open_batches, write_lines
from tests.embedders.support import RECORDS, write_records
from tpuframe.data import DataConfig, EvalBatches
from tpuframe.data.corpus.prepared import prepare
from tpuframe.data.packing import Tiling
from tpuframe.data.ragged import Ragged
from tpuframe.data.repacking import RepackedBatches
from tpuframe.data.text_lists import TextLists, decode_lists, encode_lists
from tpuframe.data.text_rows import TextRows
from tpuframe.errors import ConfigError, DataError
from tpuframe.run import load_config

SETTINGS = {"objective": "contrastive", "negative_field": "negatives", "input_length": 48}


def examples_in(batch, microbatches=1):
    """The texts of each example, read back from a global batch by their places."""
    found = {}
    for row, segments in enumerate(batch["input_segment_ids"]):
        for number in set(segments) - {0}:
            (place,) = set(batch["places"][row, segments == number])
            example, text = divmod(place, batch["text_keys"].shape[1])
            key = example * microbatches + row % microbatches, text
            found[key] = BYTES.decode(batch["input_ids"][row, segments == number])
    assert sorted(found) == list(zip(*np.nonzero(batch["text_segment_ids"]), strict=True))
    groups = itertools.groupby(sorted(found), key=lambda key: key[0])
    return [[found[key] for key in keys] for _, keys in groups]


def joined(of_hosts):
    return {name: np.concatenate([x[name] for x in of_hosts]) for name in of_hosts[0]}


def texts_of(record, prefixes=("", "")):
    negatives = (
        [record["negatives"]] if isinstance(record["negatives"], str) else record["negatives"]
    )
    return [
        prefixes[0] + record["input"],
        *(prefixes[1] + x for x in (record["target"], *negatives)),
    ]


@pytest.mark.parametrize("eos_id", [0, 1, 255, 300])
def test_stored_lists_come_back_and_never_hold_eos(eos_id):
    rng = np.random.default_rng(eos_id)
    counts = np.array([0, 300, *rng.integers(0, 4, 20)])
    lengths = rng.choice([0, 1, 2, 255, 256, 300], counts.sum())
    lists = TextLists.of(
        Ragged.from_lengths(rng.integers(400, 500, lengths.sum()), lengths), counts
    )
    stored = encode_lists(lists, eos_id)
    assert eos_id not in stored.values
    back = decode_lists(Ragged(stored.values.astype(np.uint16), stored.offsets), eos_id)
    np.testing.assert_equal((back.counts, list(back.texts)), (counts, list(lists.texts)))


@pytest.mark.parametrize(("hosts", "microbatches"), [(1, 1), (1, 4), (2, 2)])
def test_every_text_reaches_its_example_in_training_and_evaluation(hosts, microbatches, tmp_path):
    file = write_records(tmp_path / "records.jsonl")
    settings = SETTINGS | {"train": file, "eval": file, "prefix": "q: ", "document_prefix": "d: "}
    expected = [texts_of(record, ("q: ", "d: ")) for record in RECORDS]

    def rows(host):
        return TextRows(open_batches(8, host=(host, hosts), **settings), microbatches)

    spread = examples_in(joined([next(rows(host)) for host in range(hosts)]), microbatches)
    assert sorted(spread) == sorted(expected)
    packed = [next(RepackedBatches(rows(0), Tiling(), sum, microbatches))] if hosts == 1 else []
    for batch in packed:
        assert examples_in(batch, microbatches) == spread
        assert len(batch["input_ids"]) < 8 * 9 / 2

    options = {"batch_size": 12, "process_count": hosts, "microbatches": microbatches}
    held_out = [
        EvalBatches(DataConfig(**settings), BYTES, process_index=host, **options)
        for host in range(hosts)
    ]
    (batch,) = map(joined, zip(*held_out, strict=True))
    assert examples_in(batch, microbatches) == expected


def test_each_positive_is_an_example_and_each_epoch_draws_other_negatives(tmp_path):
    record = {"input": "q", "target": ["a", "b"], "negatives": list("stuvwxyz")}
    file = write_records(tmp_path / "records.jsonl", [record])
    batches = TextRows(open_batches(64, train=file, max_negatives=3, **SETTINGS), 1)
    examples = examples_in(next(batches))
    assert {tuple(texts[:2]) for texts in examples} == {("q", "a"), ("q", "b")}
    assert {len(set(texts[2:])) for texts in examples} == {3}
    assert {text for texts in examples for text in texts[2:]} == set(record["negatives"])


def test_an_empty_cell_is_no_negative(tmp_path):
    file = write_lines(tmp_path / "a.csv", ["input,target,negatives", "q,p,", "r,s,n"])
    batches = TextRows(open_batches(2, train=file, document_prefix="d", **SETTINGS), 1)
    assert sorted(examples_in(next(batches))) == [["q", "dp"], ["r", "ds", "dn"]]


def test_a_rerankers_input_loses_the_end_of_its_document_and_keeps_its_closing(tmp_path):
    records = [{"input": "short", "target": "d" * 99, "negatives": ["n"]}]
    records += [{"input": "q" * 99, "target": "d" * 99, "negatives": ["n"]}]
    settings = SETTINGS | {
        "objective": "rerank",
        "train": write_records(tmp_path / "a.jsonl", records),
    }
    assert sorted(examples_in(next(TextRows(open_batches(2, **settings), 1)))) == [
        [
            f"Query: {'q' * 12} Document: {'d' * 7} Relevant:",
            f"Query: {'q' * 18} Document: n Relevant:",
        ],
        [f"Query: short Document: {'d' * 14} Relevant:", "Query: short Document: n Relevant:"],
    ]


@pytest.mark.parametrize(("objective", "key"), [("contrastive", "target"), ("rerank", "input")])
def test_an_overlong_negative_can_be_an_error(objective, key, tmp_path):
    records = [RECORDS[7], RECORDS[7] | {"negatives": ["z", "z" * 48]}]
    settings = SETTINGS | {"objective": objective, "overlong": "error"}
    with pytest.raises(DataError, match=rf"a.jsonl, line 2: .* data.{key}_length"):
        open_batches(train=write_records(tmp_path / "a.jsonl", records), **settings)


def test_a_prepared_corpus_gives_the_same_batches_and_keeps_its_prefixes(tmp_path):
    file, folder = write_records(tmp_path / "a.jsonl"), str(tmp_path / "prepared")
    settings = SETTINGS | {"prefix": "q: "}
    prepare(DataConfig(train=file, **settings), BYTES, folder)
    np.testing.assert_equal(*(next(open_batches(train=x, **settings)) for x in (file, folder)))
    with pytest.raises(DataError, match="'q: ' before each input, but this run has ''"):
        open_batches(train=folder, **SETTINGS)


def test_the_summary_gives_the_share_of_records_that_are_cut(tmp_path):
    records = [{"input": "q" * n, "target": ["a", "b", "c"], "negatives": []} for n in (1, 99)]
    file = write_records(tmp_path / "a.jsonl", records)
    assert "truncated  1 (50.00%)" in open_batches(train=file, **SETTINGS).summary()


def test_a_misspelt_field_of_negatives_is_an_error(tmp_path):
    file = write_lines(
        tmp_path / "a.jsonl", [json.dumps({"input": "q", "target": "p", "negs": []})]
    )
    with pytest.raises(DataError, match=r"no field 'negatives'.*data.negative_field"):
        open_batches(train=file, **SETTINGS)


@pytest.mark.parametrize(
    ("config", "words", "key"),
    [
        ("reranker", ["data.negative_field=null"], "data.negative_field"),
        ("finetune", ["data.negative_field=n"], "data.negative_field"),
        ("finetune", ["data.document_prefix=d"], "data.document_prefix"),
        ("finetune", ["contrastive.temperature=1"], "contrastive"),
    ],
)
def test_a_key_that_is_missing_or_would_do_nothing_is_named(config, words, key):
    with pytest.raises(ConfigError) as error:
        load_config(config, ["model.preset=tiny", "data.train=a.jsonl", *words])
    assert [problem[0] for problem in error.value.problems] == [key]
