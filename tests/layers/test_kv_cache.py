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
    step = 2 * LENGTH + 1  # The second and third inputs wrap around the ring.
    beam_indices = rng.integers(0, beams, (BATCH, beams, LENGTH))
    beam_indices[..., -1] = np.arange(beams)

    @jax.jit
    def cached():
        cursor = Cursor(positions, np.int32(step), beam_indices if beams > 1 else None)
        written = kv_cache.write(KeyValues(*cache), k, v, cursor)
        seen = np.arange(MEMORY) < lengths[:, None]
        sources = {"memory": KeyValues(*memory), "memory_segment_ids": seen, "relative_bias": table}
        return kv_cache.attend(q, written, cursor, **sources, **options)

    buckets = np.asarray(jax.jit(lambda: relative_buckets(-np.arange(64), 8, False, 128))())
    expected = np.zeros(q.shape)
    for b, beam, head in np.ndindex(q.shape[:3]):
        at, group = positions[b], head * kv_heads // HEADS
        rows = b * beams + beam_indices[b, beam, ::-1]
        past = [cache[:, rows[age], group, (step - age) % LENGTH] for age in range(at, 0, -1)]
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

    beam_indices = np.array([[[0, 0], [1, 1]], [[1, 0], [1, 1]]])
    x, totals = kv_cache.input_by_input(
        count,
        np.zeros((2, 2, 1)),
        np.array([10, 20]),
        np.array([1, 2, 3, 4]),
        Cursor(np.array([0, 1]), np.int32(7), beam_indices),
    )
    assert x.ravel().tolist() == [0, 0, 1, 1] and totals.tolist() == [10, 10, 24, 24]


@pytest.mark.parametrize("length", [3, 4, 6, 16])
def test_a_resized_ring_keeps_its_newest_columns_and_other_caches_their_first(length):
    ring = kv_cache.empty(1, 1, 4, 1, np.float32)
    for step in range(11):
        token = np.full((1, 1, 1, 1), step, np.float32)
        ring = kv_cache.write(ring, token, token, kv_cache.as_cursor(step, 1))
    wanted = kv_cache.empty(1, 1, length, 1, np.float32)
    new, own = kv_cache.resized(
        [ring, kv_cache.ByPosition(ring)], [wanted, kv_cache.ByPosition(wanted)], np.int32(11)
    )
    assert [new.values[0, 0, step % length, 0] for step in (9, 10)] == [9, 10]
    assert own.cache.keys.ravel().tolist() == [8, 9, 10, 7, *[0] * 12][:length]


def test_a_core_with_its_own_decode_gets_keys_in_the_order_of_their_positions():
    def first_value(q, k, v, bias, visible):
        assert visible[:, 0, 0].tolist() == [[True, False, False, False], [True, True, True, False]]
        return v[:, None, :, 0]

    columns = np.tile(np.arange(4.0).reshape(1, 1, 4, 1), (2, 1, 1, 1))
    cursor = Cursor(np.array([0, 2]), np.int32(5))
    q, cache = np.zeros((2, 1, 1, 1)), KeyValues(columns, columns)
    assert kv_cache.attend(q, cache, cursor, core=first_value).ravel().tolist() == [1, 3]


def test_a_beam_step_on_a_cpu_does_not_copy_the_cache():
    def decode(cache, q, beam_indices):
        def step(index, carried):
            cache, q = carried
            cursor = Cursor(jax.numpy.full(BATCH, index), index, beam_indices)
            cache = kv_cache.write(cache, q, 2 * q, cursor)
            return cache, kv_cache.attend(q, cache, cursor)

        return jax.lax.fori_loop(0, LENGTH, step, (cache, q))

    ring = jax.ShapeDtypeStruct((BATCH * 4, HEADS, LENGTH, 64), np.float32)
    q, beam_indices = np.ones((BATCH, 4, HEADS, 64), "f"), np.zeros((BATCH, 4, LENGTH), "i")
    program = jax.jit(decode, donate_argnums=0).lower(KeyValues(ring, ring), q, beam_indices)
    assert program.compile().memory_analysis().temp_size_in_bytes < 4 * ring.size
