"""Dropout from an explicit key, so that it survives scan, remat and a change of mesh."""

import jax
import jax.numpy as jnp


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    """Drops features of [batch, length, features]. As in T5, a row's positions share one mask."""
    if key is None or rate == 0:
        return x
    keep = jax.random.bernoulli(key, 1 - rate, (x.shape[0], 1, x.shape[2]))
    return jnp.where(keep, x / (1 - rate), 0)


def split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    """`count` independent keys, or as many Nones when dropout is off."""
    return [None] * count if key is None else list(jax.random.split(key, count))
