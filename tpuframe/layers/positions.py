"""Positions in packed rows, and rotary position embeddings."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np


def segment_positions(segment_ids: jax.Array | None, length: int) -> jax.Array:
    """Counts from 0 in each segment. Padding inside a segment does not restart it."""
    index = jnp.arange(length)[None]
    if segment_ids is None:
        return index
    is_real = segment_ids != 0
    last_real = jax.lax.cummax(jnp.where(is_real, index, 0), axis=1)
    before = jnp.take_along_axis(segment_ids, jnp.pad(last_real[:, :-1], ((0, 0), (1, 0))), axis=1)
    starts = jnp.where(is_real & (segment_ids != before), index, 0)
    return index - jax.lax.cummax(starts, axis=1)


@dataclasses.dataclass(frozen=True)
class RoPE:
    """Rotates feature i of a head with feature i + head_dim / 2, as Llama and Gemma do."""

    theta: float = 10_000.0
    factor: float = 1.0
    """Divides the positions: linear scaling."""

    def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """x is [batch, length, heads, head_dim], and `positions` broadcast to [batch, length]."""
        size = x.shape[-1]
        if size % 2:
            raise ValueError(f"RoPE rotates pairs of features, so d_kv must be even; got {size}.")
        frequencies = self.theta ** (np.arange(0, size, 2) / -size) / self.factor
        angles = positions[..., None, None] * frequencies.astype(np.float32)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        rotated = [first * cos - second * sin, second * cos + first * sin]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)
