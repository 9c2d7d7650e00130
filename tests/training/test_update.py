"""The guarded update, in its form for a CPU and in its form for an accelerator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tpuframe.training.update import guarded_update

WEIGHTS = {"a": np.float32([1, 2, 3]), "b": np.float32([[4, 5]])}
SUMS = {"a": np.float32([8, -4, 0]), "b": np.float32([[2, 6]])}


@pytest.fixture(params=[True, False], ids=["branch", "select"])
def apply(request):
    def apply(optimizer, sums, is_finite):
        update = jax.jit(functools.partial(guarded_update, optimizer, branch=request.param))
        return update(WEIGHTS, optimizer.init(WEIGHTS), sums, jnp.float32(4), jnp.array(is_finite))

    return apply


def test_a_finite_step_applies_the_mean_gradient(apply):
    weights, (momentum, _), overflowed = apply(optax.sgd(0.5, momentum=0.9), SUMS, True)
    np.testing.assert_equal(jax.device_get(weights), {"a": [0, 2.5, 3], "b": [[3.75, 4.25]]})
    np.testing.assert_array_equal(momentum.trace["a"], [2, -1, 0])
    assert not overflowed


def test_any_other_step_changes_nothing(apply):
    optimizer = optax.adam(0.5)
    updated = apply(optimizer, SUMS | {"b": np.float32([[np.nan, 1]])}, False)
    expected = WEIGHTS, optimizer.init(WEIGHTS), False
    jax.tree.map(np.testing.assert_array_equal, tuple(updated), expected)


def test_an_element_that_would_overflow_is_kept_and_reported(apply):
    weights, _, overflowed = apply(optax.sgd(16), SUMS | {"b": np.float32([[3e38, 1]])}, True)
    np.testing.assert_array_equal(weights["b"], [[4, 1]])
    assert overflowed


@pytest.mark.parametrize(("is_finite", "total"), [(True, 1), (False, 0)])
def test_an_optimizer_may_widen_the_type_of_its_state(apply, is_finite, total):
    summing = optax.GradientTransformation(
        lambda weights: jnp.zeros((), jnp.int32),
        lambda updates, state, weights: (updates, state + updates["a"].sum()),
    )
    assert apply(summing, SUMS, is_finite).optimizer_state == total
