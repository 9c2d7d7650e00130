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
