"""An optimizer step that no NaN or infinity gets through."""

import functools
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from tpuframe.training.weights import Arrays


class Updated(NamedTuple):
    weights: Arrays
    optimizer_state: Any
    overflowed: jax.Array
    """Whether a finite gradient would have made some weight infinite. That weight is unchanged."""


def guarded_update(
    optimizer: optax.GradientTransformation,
    weights: Arrays,
    optimizer_state: Any,
    gradient_sums: Arrays,
    total_weight: jax.Array,
    is_finite: jax.Array,
    branch: bool,
    may_overflow: bool = True,
) -> Updated:
    """Applies the mean gradient if `is_finite`, and else changes nothing.

    An accelerator fuses the choice into the update for free. XLA's CPU backend would copy the whole
    state for it, so there `branch` compiles one program for each answer. It would also store each
    new weight twice to report an overflow, which `may_overflow=False` spares it.
    """

    def update(allowed: jax.Array | bool) -> Updated:
        gradients = averaged(gradient_sums, total_weight)
        updates, state = optimizer.update(gradients, optimizer_state, weights)
        kept, poison = {}, jnp.zeros(())
        for name, new in optax.apply_updates(weights, updates).items():  # type: ignore[union-attr]
            # Element by element: one flag for the step would keep old and new in memory together.
            is_taken = jnp.isfinite(new) if branch else allowed & jnp.isfinite(new)
            kept[name] = jnp.where(is_taken, new, weights[name])
            if may_overflow:
                poison += jnp.sum(new * 0)  # NaN unless all are finite; it fuses, unlike `all`.
        state = (
            _widened(state, optimizer_state) if branch else choose(allowed, state, optimizer_state)
        )
        return Updated(kept, state, allowed & jnp.isnan(poison))

    if not branch:
        return update(is_finite)
    new_states = []

    def take() -> Updated:
        updated = update(True)
        new_states.append(updated.optimizer_state)
        return updated

    def skip() -> Updated:
        # `cond` has traced `take` by now, which spares tracing the optimizer again for its types.
        return Updated(weights, _widened(optimizer_state, *new_states), jnp.array(False))

    return jax.lax.cond(is_finite, take, skip)


def _widened(state: Any, *others: Any) -> Any:
    def widen(x: Any, *ys: Any) -> Any:
        types = {jnp.result_type(y) for y in (x, *ys)}
        return x if len(types) == 1 else jnp.asarray(x, jnp.result_type(x, *ys))

    return jax.tree.map(widen, state, *others)


def given_loss(
    optimizer: optax.GradientTransformation, loss: jax.typing.ArrayLike
) -> optax.GradientTransformation:
    """Passes the loss as `value` to an optimizer that takes it, as `reduce_on_plateau` does."""
    parameters = inspect.signature(optimizer.update).parameters.values()
    if not any(p.name == "value" or p.kind is p.VAR_KEYWORD for p in parameters):
        return optimizer
    update: Any = optimizer.update
    return optax.GradientTransformation(optimizer.init, functools.partial(update, value=loss))


def averaged(sums: Any, total_weight: jax.Array) -> Any:
    # Unlike a quotient, a product is cheap enough for XLA to repeat in each pass and never store.
    share = 1 / total_weight
    return jax.tree.map(lambda x: (x * share).astype(x.dtype), sums)


def choose(take_new: jax.Array | bool, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(take_new, a, b), new, old)
