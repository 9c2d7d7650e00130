import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpuframe.func import average_metrics, fused_softmax, global_norm, transpose


def test_average_metrics_reduces_every_leaf_to_its_mean():
    metrics = [{"loss": 1.0, "by": [jnp.array([1, 3])]}, {"loss": 4, "by": [jnp.array([5, 7])]}]
    assert average_metrics(iter(metrics)) == {"loss": 2.5, "by": [4.0]}


def test_weighted_average_ignores_sets_of_weight_zero():
    metrics = [{"loss": 1.0}, {"loss": float("nan")}, {"loss": 5.0}]
    assert average_metrics(metrics, weights=[3, 0, 1]) == {"loss": 2.0}
    assert jax.jit(average_metrics)(metrics, [3, 0, 1]) == {"loss": 2.0}


@pytest.mark.parametrize(
    ("metrics", "weights", "message"),
    [
        ([], None, "at least one"),
        ([1.0, 2.0], [1], "2 numbers"),
        ([1.0, 2.0], [0, 0], "not all zero"),
        ([1.0, 2.0], [2, -1], "non-negative"),
    ],
)
def test_average_metrics_refuses_what_has_no_mean(metrics, weights, message):
    with pytest.raises(ValueError, match=message):
        average_metrics(metrics, weights)


@pytest.mark.parametrize("axis", [0, 1, -1, (0, 2)])
def test_fused_softmax_on_any_axis(axis):
    x = np.random.default_rng(0).normal(1000, 3, (3, 4, 5)).astype(np.float32)
    expected = np.exp(x.astype(np.float64) - 1000)
    expected /= expected.sum(axis, keepdims=True)
    np.testing.assert_allclose(jax.jit(fused_softmax, static_argnums=1)(x, axis), expected, 1e-5)


def test_fused_softmax_keeps_floats_and_promotes_integers():
    assert fused_softmax(jnp.ones(4, jnp.bfloat16)).dtype == jnp.bfloat16
    assert fused_softmax(jnp.ones(4, jnp.int32)).tolist() == [0.25] * 4


def test_global_norm_accumulates_in_float32():
    tree = {"a": jnp.full(3600, 500, jnp.float16), "b": [jnp.full(6400, 500, jnp.bfloat16), None]}
    norm = global_norm(tree)
    assert norm.dtype == jnp.float32
    np.testing.assert_allclose(norm, 50_000, rtol=1e-5)
    assert global_norm([jnp.array(3 + 4j)]) == 5
    assert global_norm({}) == 0


def test_transpose_swaps_any_two_axes():
    x = np.arange(24).reshape(2, 3, 4)
    for dims in itertools.product(range(-3, 3), repeat=2):
        np.testing.assert_array_equal(transpose(x, *dims), x.swapaxes(*dims))
    with pytest.raises(ValueError, match="out of bounds"):
        transpose(x, 0, 3)
