"""The plain-JAX definition of attention, and the relative bias."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.attention_reference import Case, t5_buckets
from tpuframe.kernels.attention import drop_values, visible, xla_attention
from tpuframe.kernels.relative_bias import bucket_starts, dense_bias, relative_buckets


def test_published_t5_bucket_edges():
    assert bucket_starts(32, True, 128)[7:] == (8, 12, 16, 23, 32, 46, 64, 91)
    assert bucket_starts(32, False, 128)[15:] == (
        *(16, 19, 21, 24, 27, 31, 35, 40),
        *(46, 52, 59, 67, 77, 87, 99, 113),
    )


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize(("buckets", "max_distance"), [(32, 128), (64, 1024), (9, 20), (32, 17)])
def test_buckets_follow_the_formula_at_every_distance(buckets, bidirectional, max_distance):
    positions = np.arange(-3000, 3000)
    np.testing.assert_array_equal(
        relative_buckets(positions, buckets, bidirectional, max_distance),
        t5_buckets(positions, buckets, bidirectional, max_distance),
    )


@pytest.mark.parametrize(("q_length", "k_length", "offset"), [(1, 1, 0), (1, 200, 170), (9, 4, -5)])
def test_dense_bias_with_a_traced_offset(q_length, k_length, offset):
    table = np.random.default_rng(0).normal(size=(32, 3)).astype(np.float32)

    @jax.jit
    def bias(offset):
        return dense_bias(
            table, q_length, k_length, bidirectional=False, max_distance=128, q_offset=offset
        )

    positions = np.arange(k_length) - np.arange(q_length)[:, None] - offset
    expected = table[t5_buckets(positions, 32, False, 128)].transpose(2, 0, 1)
    np.testing.assert_array_equal(bias(offset), expected)


@pytest.mark.parametrize("seed", range(4))
def test_matches_float64(seed):
    case = Case.random(seed, longest=150)
    case.check(case.run(xla_attention))


def test_nothing_hidden_needs_no_mask():
    assert visible(3, 5) is None


def test_dropout_drops_whole_values_and_keeps_their_mean():
    dropped = np.asarray(drop_values(jnp.ones((4, 500, 4, 2)), 0.25, jax.random.key(0)))
    np.testing.assert_allclose(np.unique(dropped), [0, 4 / 3])
    np.testing.assert_array_equal(dropped[..., 0], dropped[..., 1])
    assert dropped.mean() == pytest.approx(1, abs=0.02)
