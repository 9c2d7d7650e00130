"""Attention over the KV cache against a float64 definition, hypothesis by hypothesis."""

import functools

import jax
import numpy as np
import pytest

from tpuframe.kernels.relative_bias import relative_buckets
from tpuframe.layers import AttentionCore, kv_cache
from tpuframe.layers.kv_cache import Cursor, KeyValues

BATCH, HEADS, LENGTH, MEMORY, DIM = 3, 4, 40, 5, 8


@pytest.mark.parametrize(
    ("beams", "kv_heads", "options"),
    [
        (1, 4, {}),
        (3, 2, {"window": 4, "soft_cap": 2.0, "scale": 0.5}),
        (2, 1, {"window": 4, "memory_is_prompt": True}),
        (3, 2, {"window": 4, "core": functools.partial(AttentionCore.decode, None)}),
    ],
)
def test_written_keys_and_a_memory_share_one_softmax(beams, kv_heads, options):
    rng = np.random.default_rng(0)
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    q, (k, v) = normal((BATCH, beams, HEADS, DIM)), normal((2, BATCH, beams, kv_heads, DIM))
    cache = normal((2, BATCH * beams, kv_heads, LENGTH, DIM))
    memory, table = normal((2, BATCH, kv_heads, MEMORY, DIM)), normal((8, HEADS))
    positions, lengths = np.array([0, 2, 37]), np.array([5, 3, 1])
    lineage = rng.integers(0, beams, (BATCH, beams, LENGTH))
    lineage[np.arange(BATCH), :, positions] = np.arange(beams)

    @jax.jit
    def cached():
        cursor = Cursor(positions, lineage if beams > 1 else None)
        written = kv_cache.write(KeyValues(*cache), k, v, cursor)
        seen = np.arange(MEMORY) < lengths[:, None]
        sources = {"memory": KeyValues(*memory), "memory_segment_ids": seen, "relative_bias": table}
        return kv_cache.attend(q, written, cursor, **sources, **options)

    buckets = np.asarray(jax.jit(lambda: relative_buckets(-np.arange(64), 8, False, 128))())
    expected = np.zeros(q.shape)
    for b, beam, head in np.ndindex(q.shape[:3]):
        at, group = positions[b], head * kv_heads // HEADS
        past = [cache[:, b * beams + lineage[b, beam, t], group, t] for t in range(at)]
        past = [*memory[:, b, group, : lengths[b]].swapaxes(0, 1), *past]
        keys, values = np.float64([*past, (k[b, beam, group], v[b, beam, group])]).swapaxes(0, 1)
        distance = np.arange(len(keys))[::-1]
        is_placed = (distance <= at) | options.get("memory_is_prompt", False)
        scores = keys @ q[b, beam, head] * options.get("scale", 1)
        scores += is_placed * table[buckets[distance], head]
        if cap := options.get("soft_cap"):
            scores = cap * np.tanh(scores / cap)
        weights = np.exp(scores) * ~(is_placed & (distance > options.get("window", LENGTH)))
        expected[b, beam, head] = weights @ values / weights.sum()
    np.testing.assert_allclose(cached(), expected, atol=1e-5)


def test_a_part_that_knows_one_position_follows_its_parent_and_starts_from_zeros():
    def count(x, step, total, position):
        assert position.shape == () and x.shape == (1, 2, 1)
        return x + position, total + step

    lineage = np.array([[[0, 0], [1, 1]], [[1, 0], [1, 1]]])
    x, totals = kv_cache.input_by_input(
        count,
        np.zeros((2, 2, 1)),
        np.array([10, 20]),
        np.array([1, 2, 3, 4]),
        Cursor(np.array([0, 1]), lineage),
    )
    assert x.ravel().tolist() == [0, 0, 1, 1] and totals.tolist() == [10, 10, 24, 24]
