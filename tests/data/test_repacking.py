"""A repacked step holds the examples of the padded one, in few shapes and with little padding."""

import numpy as np
import pytest

from tests.data.support import (
    assert_same_batches,
    open_batches,
    pairs_in,
    segments,
    take,
    write_pairs,
)
from tpuframe.data.packing import Tiling
from tpuframe.data.repacking import RepackedBatches
from tpuframe.data.tokenizers import ByteTokenizer


def positions(lengths):
    inputs, targets = lengths
    return inputs + targets + (inputs**2 + targets**2) / 4000


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(2.2, 0.5, (600, 1)) * rng.uniform(0.7, 1.3, (600, 2))
    pairs = [(f"{i}".ljust(a, "x"), "y" * b) for i, (a, b) in enumerate(sizes.astype(int))]
    path = write_pairs(tmp_path_factory.mktemp("pairs") / "a.jsonl", [*pairs, ("z" * 200, "z")])
    return {"train": path, "objective": "seq2seq", "input_length": 128, "pack": False}


def test_steps_are_full_in_four_shapes(settings):
    batches = take(RepackedBatches(open_batches(16, **settings), Tiling(), positions), 250)
    ids = [batch[key] for batch in batches for key in ("input_segment_ids", "decoder_segment_ids")]
    assert sum(map(np.count_nonzero, ids)) / sum(x.size for x in ids) > 0.75
    assert len({tuple(x.shape for x in batch.values()) for batch in batches}) <= 4


@pytest.mark.parametrize(
    ("size", "devices", "microbatches"), [(1, 1, 1), (16, 8, 1), (24, 2, 3), (512, 8, 2)]
)
def test_each_example_stays_whole_in_its_step_and_microbatch(settings, size, devices, microbatches):
    padded = open_batches(size, **settings)
    packed = RepackedBatches(
        open_batches(size, **settings), Tiling(devices), positions, microbatches
    )
    for before, after in zip(take(padded, 600 // size), packed, strict=False):
        assert len(after["input_ids"]) % (devices * microbatches) == 0
        counts = after["input_segment_ids"].max(1)
        rows = np.repeat(np.arange(len(counts)), counts)
        ids = np.concatenate([x[:n] for x, n in zip(after["example_ids"], counts, strict=True)])
        assert sorted(ids) == list(range(size))
        assert (rows % microbatches == ids % microbatches).all()
        for key in ("target_ids", "decoder_input_ids"):
            old, new = (segments([batch | {"target_ids": batch[key]}]) for batch in (before, after))
            assert new == [old[i] for i in ids]


def test_hosts_take_the_first_shape_that_holds_all(settings):
    def host(index):
        def on_all_hosts(read):
            return [read(), [False] * (len(packed.buckets.shapes) - 1) + [True]]

        batches = open_batches(16, host=(index, 2), **settings)
        packed = RepackedBatches(batches, Tiling(2), positions, 1, on_all_hosts)
        return packed

    first, second = host(0), host(1)
    assert first.buckets == second.buckets and len(first.buckets.shapes) > 1
    batches = [next(first), next(second)]
    assert pairs_in(batches) == pairs_in(take(open_batches(16, **settings), 1))
    assert batches[1]["example_ids"][:, 0].tolist() == list(range(8, 16))


def test_the_position_is_that_of_the_padded_batches(settings):
    padded = open_batches(16, **settings)
    take(padded, 7)
    whole, resumed = (
        RepackedBatches(open_batches(16, **settings), Tiling(), positions) for _ in range(2)
    )
    resumed.set_state(padded.get_state())
    assert_same_batches(take(resumed, 5), take(whole, 12)[7:])


def test_an_epoch_has_each_example_once(settings):
    assert open_batches(16, **settings).steps_per_epoch() == 601 / 16
    packed = open_batches(2, **settings | {"pack": True})
    steps = packed.steps_per_epoch()
    assert len(segments(take(packed, round(10 * steps)))) == pytest.approx(6010, rel=0.05)


class Framed(ByteTokenizer):
    pad_id, eos_id, start_id = 300, 301, 302
    input_start, input_end, target_start = (303,), (304, 305), (306,)


def test_examples_are_framed_by_the_tokenizers_own_ids(tmp_path):
    path = write_pairs(tmp_path / "a.jsonl", [("abcdefghi", "d")])
    settings = {"train": path, "objective": "seq2seq", "input_length": 6, "prefix": "p"}
    padded = open_batches(1, tokenizer=Framed(), pack=False, **settings)
    for batch in (next(padded), next(RepackedBatches(padded, Tiling(), positions))):
        assert batch["input_ids"].tolist() == [[303, 115, 100, 101, 304, 305]]
        assert batch["target_ids"].tolist() == [[306, 103, 301, 300, 300, 300]]
        assert batch["decoder_input_ids"].tolist() == [[302, 306, 103, 300, 300, 300]]


@pytest.mark.parametrize("length", range(20, 30))
def test_a_frame_leaves_spans_room(length):
    batches = open_batches(
        train="builtin:python_docs_eval", tokenizer=Framed(), input_length=length
    )
    for inputs, targets in segments(take(batches, 2)):
        assert (inputs[0], inputs[-2:], targets[0], targets[-1]) == (303, [304, 305], 306, 301)
