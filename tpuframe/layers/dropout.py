"""Dropout from an explicit key, so that it survives scan, remat and a change of mesh."""

import jax
import jax.numpy as jnp

from tpuframe.layers.context import AttentionContext
from tpuframe.layers.positions import segment_positions
from tpuframe.parallel.stacks import unstack


def dropout(
    x: jax.Array, rate: float, key: jax.Array | None, context: AttentionContext | None = None
) -> jax.Array:
    """Drops features of [batch, length, features]. As in T5, a row's positions share one mask.

    If the context numbers its examples, each has its own mask, whichever row it is packed in.
    """
    if key is None or rate == 0:
        return x
    if context is None or context.example_ids is None or context.segment_ids is None:
        keep = jax.random.bernoulli(key, 1 - rate, (x.shape[0], 1, x.shape[2]))
    else:

        def draw(example: jax.Array) -> jax.Array:
            return jax.random.bernoulli(jax.random.fold_in(key, example), 1 - rate, x.shape[2:])

        masks = jax.vmap(jax.vmap(draw))(context.example_ids)
        keep = jnp.take_along_axis(masks, jnp.maximum(context.segment_ids - 1, 0)[..., None], 1)
    return jnp.where(keep, x / (1 - rate), 0)


def drop_values(
    v: jax.Array, rate: float, key: jax.Array, segment_ids: jax.Array, example_ids: jax.Array
) -> jax.Array:
    """Attention dropout whose mask follows each example, whichever row it is packed in."""

    def draw(example: jax.Array, position: jax.Array) -> jax.Array:
        own = jax.random.fold_in(jax.random.fold_in(key, example), position)
        return jax.random.bernoulli(own, 1 - rate, (v.shape[2], 1))

    examples = jnp.take_along_axis(example_ids, jnp.maximum(segment_ids - 1, 0), 1)
    keep = jax.vmap(jax.vmap(draw))(examples, segment_positions(segment_ids, v.shape[1]))
    return jnp.where(keep, v.astype(jnp.float32) / (1 - rate), 0).astype(v.dtype)


def split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    """`count` independent keys, or as many Nones when dropout is off."""
    return [None] * count if key is None else [*unstack(jax.random.split(key, count))]
