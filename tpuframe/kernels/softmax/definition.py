"""The softmax arithmetic in plain JAX, applied to whole arrays by XLA and to blocks by Pallas.

Everything here is float32 and works along the last axis. The steps are separate functions so that
a row too long for one block can take its statistics and its output in two passes.
"""

import jax
import jax.numpy as jnp


def causally_hidden(shape: tuple[int, ...], diagonal: int | jax.Array) -> jax.Array:
    """Whether column - row > diagonal, over the last two axes of `shape`."""
    rows = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 2)
    columns = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    return columns > rows + diagonal


def visible_scores(x: jax.Array, hidden: jax.Array | None, scale: jax.Array) -> jax.Array:
    """`x` times the sign of `scale`, and -inf where hidden. A score of -inf hides at any scale.

    The magnitude of the scale is applied after the row's peak is subtracted, where its rounding
    error is relative to the differences between scores and not to the scores themselves.
    """
    absent = x == -jnp.inf
    if hidden is not None:
        absent |= hidden
    return jnp.where(absent, -jnp.inf, x * jnp.where(scale < 0, -1.0, 1.0).astype(x.dtype))


def weights(scores: jax.Array, peak: jax.Array, scale: jax.Array) -> jax.Array:
    """Unnormalised probabilities, at most 1."""
    return jnp.where(scores == -jnp.inf, 0.0, jnp.exp((scores - peak) * jnp.abs(scale)))


def normalised(scores: jax.Array, row_weights: jax.Array, total: jax.Array) -> jax.Array:
    """Probabilities, exactly 0 where hidden even if the row's total is 0 or NaN."""
    return jnp.where(scores == -jnp.inf, 0.0, row_weights * (1.0 / total))


def probabilities(scores: jax.Array, scale: jax.Array) -> jax.Array:
    """The softmax of whole rows of `visible_scores`."""
    row_weights = weights(scores, scores.max(axis=-1, keepdims=True), scale)
    return normalised(scores, row_weights, row_weights.sum(axis=-1, keepdims=True))


def weighted_grads(grads: jax.Array, y: jax.Array) -> jax.Array:
    """`grads * y`, but 0 at hidden entries, whose cotangent may be infinite (as from `log(y)`)."""
    return jnp.where(y == 0, 0.0, grads * y)


def input_grads(weighted: jax.Array, y: jax.Array, total: jax.Array, scale: jax.Array) -> jax.Array:
    """`scale * y * (grads - total)`, where `total` is the row sum of `weighted_grads`."""
    return scale * (weighted - y * total)


def backward(grads: jax.Array, y: jax.Array, scale: jax.Array) -> jax.Array:
    """The softmax's vector-Jacobian product, from whole rows of its output `y`."""
    weighted = weighted_grads(grads, y)
    return input_grads(weighted, y, weighted.sum(axis=-1, keepdims=True), scale)
