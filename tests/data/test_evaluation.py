import pytest

from tests.data.support import (
    BYTES,
    assert_same_batches,
    numbered_lines,
    numbered_pairs,
    pairs_in,
    segments,
    texts_in,
    write_lines,
    write_pairs,
)
from tpuframe.data import DataConfig, EvalBatches
from tpuframe.data.packing import Tiling
from tpuframe.errors import DataError


def open_eval(path, batch_size=4, host=(0, 1), **settings):
    config = DataConfig(**{"eval": path, "objective": "seq2seq", "input_length": 32} | settings)
    return EvalBatches(
        config, BYTES, batch_size=batch_size, process_index=host[0], process_count=host[1]
    )


@pytest.mark.parametrize("batch_size", [1, 4, 13, 16])
def test_13_examples_count_as_13_at_any_batch_size(tmp_path, batch_size):
    batches = open_eval(write_pairs(tmp_path / "a.jsonl", numbered_pairs(13)), batch_size)
    assert pairs_in(batches) == numbered_pairs(13)
    assert batches.num_examples == 13
    assert [batch["input_segment_ids"].max() for batch in batches] == [1] * len(batches)


@pytest.mark.parametrize("count", [1, 5])
def test_all_hosts_take_equal_steps(tmp_path, count):
    path = write_pairs(tmp_path / "a.jsonl", numbered_pairs(count))
    hosts = [list(open_eval(path, host=(index, 2))) for index in (0, 1)]
    steps = list(zip(*hosts, strict=True))
    assert pairs_in(batch for step in steps for batch in step) == numbered_pairs(count)
    assert all(len(array) == 2 and not array.any() for array in hosts[1][-1].values())


def test_noise_is_fixed_and_no_text_is_lost(tmp_path):
    path = write_lines(tmp_path / "a.txt", numbered_lines(20))
    small, large = (open_eval(path, size, objective="span_corruption") for size in (3, 8))
    assert_same_batches(list(small), list(small))
    assert segments(small) == segments(large)
    assert "".join(texts_in(small)) == "".join(numbered_lines(20))
    examples = small.examples()
    assert [(e.input_ids.tolist(), e.target_ids.tolist()) for e in examples] == segments(small)
    assert examples[0].target_text.startswith("<extra_id_0>")


def test_truncation_is_counted_or_refused_and_the_texts_stay_whole(tmp_path, caplog):
    path = write_pairs(tmp_path / "a.jsonl", [("a", "b"), ("c", "d" * 40)])
    batches = open_eval(path, prefix="p: ")
    assert pairs_in(batches) == [("p: a", "b"), ("p: c", "d" * 31)]
    assert batches.num_truncated == 1 and "1 of 2 eval examples" in caplog.text
    assert [(e.input_text, e.target_text) for e in batches.examples()][1] == ("c", "d" * 40)
    with pytest.raises(DataError, match="line 2"):
        open_eval(path, overlong="error")


def test_a_list_of_sources_is_read_once_each(tmp_path):
    text = write_lines(tmp_path / "a.txt", ["some text"])
    pairs = write_pairs(tmp_path / "b.jsonl", numbered_pairs(2))
    batches = open_eval([{"path": text, "objective": "prefix_lm", "weight": 9}, pairs])
    first, *rest = [(e.input_text, e.target_text) for e in batches.examples()]
    assert ("".join(first), rest) == ("some text", numbered_pairs(2))


def test_references_come_from_lists_and_from_repeated_inputs(tmp_path):
    rows = [("a", ["x", "y"]), ("b", "x"), ("c", "z"), ("b", "y"), ("c", "z")]
    batches = open_eval(write_pairs(tmp_path / "a.jsonl", rows))
    assert [target for _, target in pairs_in(batches)] == list("xxzyz")
    found = [("".join(e.references), e.is_repeat) for e in batches.examples()]
    assert found == [("xy", False), ("xy", False), ("z", False), ("yx", True), ("z", False)]


def test_each_entry_is_a_set(tmp_path):
    a, b = (write_pairs(tmp_path / f"{n}.jsonl", numbered_pairs(n)) for n in (2, 3))
    assert [(s.name, s.num_examples) for s in open_eval([a, b]).sets] == [(None, 2), (None, 3)]
    named, _ = open_eval([{"path": [a, b], "name": "both"}, b]).sets
    assert [e.set_name for e in named.examples()] == ["both"] * 5 == ["both"] * len(pairs_in(named))


@pytest.mark.parametrize("count", [1, 70])
def test_packed_sets_share_a_shape_and_hold_each_example_once(tmp_path, count):
    pairs = numbered_pairs(count)
    paths = [write_pairs(tmp_path / "a.jsonl", pairs), write_pairs(tmp_path / "b.jsonl", pairs[:1])]
    config = DataConfig(eval=paths, objective="seq2seq", input_length=128)
    hosts = [
        EvalBatches(config, BYTES, batch_size=4, process_index=i, process_count=2, tiling=Tiling(2))
        for i in (0, 1)
    ]
    first, second = ([batch for host in hosts for batch in host.sets[i]] for i in (0, 1))
    assert (sorted(pairs_in(first)), pairs_in(second)) == (sorted(pairs), pairs[:1])
    assert len({(x["input_ids"].shape, x["target_ids"].shape) for x in first + second}) == 1
    assert len(first) <= 4
