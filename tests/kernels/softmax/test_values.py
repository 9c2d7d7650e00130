import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from tests.kernels.softmax.reference import (
    NAMES,
    backward,
    expected_backward,
    expected_forward,
    forward,
)
from tpuframe import kernels
from tpuframe.kernels.softmax import pallas

TOLERANCES = {jnp.float32: 1e-5, jnp.bfloat16: 2**-8, jnp.float16: 2**-10}
both_implementations = pytest.mark.parametrize("implementation", ["pallas", "xla"])


def check_against_definition(kind, shape, dtype, rng, implementation="pallas"):
    x, grads = (rng.normal(0, spread, shape).astype(dtype) for spread in (3, 1))
    mask_shape = [size if rng.random() < 0.6 else 1 for size in shape][rng.integers(2) :]
    mask = rng.choice([0, 0, 1, -3, 256], mask_shape)
    scale = np.float32(rng.choice([-1, 1]) * rng.uniform(0.1, 2))

    @jax.jit
    def run(x, mask, scale, grads):
        y, vjp = jax.vjp(lambda x: forward(kind, x, mask, scale, implementation), x)
        return y, vjp(grads)[0], backward(kind, grads, y, scale, implementation)

    y, *input_grads = jax.device_get(run(x, mask, scale, grads))
    rtol, atol = TOLERANCES[dtype], float(jnp.finfo(dtype).tiny)
    assert y.dtype == dtype
    expected = expected_forward(kind, x, mask, scale)
    np.testing.assert_allclose(y.astype(float), expected, rtol, atol)
    assert not y[expected == 0].any()
    for actual in input_grads:
        assert actual.dtype == dtype
        # The subtraction cancels, so the error is bounded relative to y and not to the result.
        wanted = expected_backward(grads, y, scale)
        bound = rtol * abs(wanted) + 1e-5 * y.astype(float) + atol
        np.testing.assert_array_less(abs(actual.astype(float) - wanted), bound)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("kind", NAMES)
def test_random_shapes_match_the_definition(kind, dtype):
    rng = np.random.default_rng([list(NAMES).index(kind), list(TOLERANCES).index(dtype)])
    queries, keys = rng.integers(1, 200, 2)
    leading = rng.integers(1, 4, rng.integers(4))
    shape = (*leading, queries, queries if kind == "triangular" else keys)
    check_against_definition(kind, shape, dtype, rng)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("plain", (7,)),
        ("masked", (2, 2, 3, 1)),
        ("masked", (2, 11, 114, 114)),
        ("triangular", (1, 1, 1)),
        ("triangular", (2, 129, 129)),
        ("aligned", (700, 192)),
    ],
)
def test_lengths_that_fit_no_block(kind, shape):
    check_against_definition(kind, shape, jnp.float32, np.random.default_rng(0))


@pytest.mark.parametrize("kind", NAMES)
def test_xla_matches_the_definition(kind):
    shape = (2, 3, 9, 9 if kind == "triangular" else 5)
    check_against_definition(kind, shape, jnp.float32, np.random.default_rng(1), "xla")


@pytest.mark.parametrize("kind", ["masked", "aligned"])
def test_rows_longer_than_a_block(kind):
    shape = (2, 9, 2 * pallas.MAX_BLOCK_COLUMNS + 5)
    check_against_definition(kind, shape, jnp.float32, np.random.default_rng(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "shape"), [("masked", (3, 300, 500)), ("aligned", (9, pallas.MAX_BLOCK_COLUMNS + 5))]
)
def test_partial_blocks_use_no_uninitialised_memory(kind, shape):
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(uninitialized_memory="nan")):
        check_against_definition(kind, shape, jnp.float32, np.random.default_rng(3))


@both_implementations
@pytest.mark.parametrize("scale", [2.0, 0.0, -1.0])
def test_hidden_entries_and_their_gradients_are_exactly_zero(implementation, scale):
    inf, nan = np.inf, np.nan
    x = np.array([[-1e30, -1e30, 1e30, nan], [1, 2, 3, 4], [-inf, 7, 7, inf], [-inf] * 4], "f")
    mask = np.array([[0, 0, 1, 1], [1, 1, 1, 1], [0, 0, 0, 1], [0, 0, 0, 0]])
    expected = np.array([[0.5, 0.5, 0, 0], [0] * 4, [0, 0.5, 0.5, 0], [0] * 4])
    grads = np.where(expected == 0, inf, np.arange(4)).astype("f")

    @jax.jit
    def run(x, scale):
        y, vjp = jax.vjp(lambda x, s: forward("masked", x, mask, s, implementation), x, scale)
        return y, *vjp(grads)

    y, x_grad, scale_grad = run(x, scale)
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(x_grad, expected_backward(np.arange(4), expected, scale))
    assert scale_grad == 0


def test_large_scores_lose_no_precision_to_the_scale():
    x = np.random.default_rng(0).normal(1e5, 3, (4, 50)).astype("f")
    expected = expected_forward("plain", x, None, np.float32(0.3))
    np.testing.assert_allclose(forward("plain", x, None, 0.3), expected, rtol=1e-5)


@both_implementations
@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 4, 0)])
def test_empty_scores_give_empty_results(implementation, shape):
    y = forward("aligned", jnp.ones(shape), None, 1.0, implementation)
    assert y.shape == backward("aligned", y, y, 1.0, implementation).shape == shape


X = np.ones((2, 3, 4), "f")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("scaled_upper_triang_masked_softmax", (X, 1), "scaled_aligned_causal_masked_softmax"),
        ("scaled_upper_triang_masked_softmax_backward", (X, X, 1), "square"),
        ("scaled_aligned_causal_masked_softmax", (X[0, 0], 1), "q, k"),
        ("scaled_masked_softmax", (X, np.ones((3, 3)), 1), "does not broadcast"),
        ("scaled_masked_softmax", (X, np.ones((2, 1, 3, 4)), 1), "does not broadcast"),
        ("scaled_softmax", (X, np.ones(4)), "one number"),
        ("scaled_softmax", (X.astype(int), 1), "floating-point"),
        ("scaled_softmax", (X.astype(jnp.float8_e5m2), 1, "pallas"), "float32, bfloat16"),
        ("scaled_softmax", (1.0, 1), "at least one axis"),
        ("scaled_softmax", (X, 1, "cuda"), "implementation must be"),
        ("scaled_softmax_backward", (X[0], X, 1), "differ in shape"),
    ],
)
def test_bad_arguments_are_explained(name, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(kernels, name)(*arguments)


def test_a_scale_in_the_masks_place_is_refused():
    with pytest.raises(ValueError, match=r"\(x, mask, scale\)"):
        kernels.scaled_masked_softmax(np.ones((2, 4), np.float32), 0.125)
