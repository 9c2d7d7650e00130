"""Positions in packed rows, and rotary position embeddings."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from tpuframe.kernels.dispatch import Dims, per_shard
from tpuframe.parallel.mesh_config import CONTEXT
from tpuframe.parallel.sharding import length_shards


def segment_positions(segment_ids: jax.Array | None, length: int) -> jax.Array:
    """Counts from 0 in each segment. Padding inside a segment does not restart it."""
    if segment_ids is None:
        return jnp.arange(length)[None]
    if length_shards() == 1:
        return _positions(segment_ids)
    padded = jnp.pad(segment_ids, ((0, 0), (0, -length % length_shards())))
    dims: Dims = ("batch", "length")
    return per_shard(_positions_in_shard, [padded], [dims], dims, CONTEXT)[:, :length]


def _positions_in_shard(segment_ids: jax.Array) -> jax.Array:
    """For one shard of each row. The shards tell each other only where their last segment began."""
    me, length = jax.lax.axis_index(CONTEXT), segment_ids.shape[1]

    def latest(values: jax.Array, counts: jax.Array) -> jax.Array:
        """[batch, 1]: the last value that counts in each row, or 0 if none does."""
        index = jnp.arange(values.shape[1])
        last = jnp.where(counts, index, -1).max(1, keepdims=True)
        return jnp.where(index == last, values, 0).sum(1, keepdims=True)

    def from_earlier_shards(value: jax.Array) -> jax.Array:
        values = jax.lax.all_gather(value, CONTEXT, axis=1, tiled=True)
        return latest(values, (values != 0) & (jnp.arange(values.shape[1]) < me))

    open_segment = from_earlier_shards(latest(segment_ids, segment_ids != 0))
    own = _positions(jnp.concatenate([open_segment, segment_ids], axis=1))[:, 1:]
    continues, index = own > jnp.arange(length), me * length + jnp.arange(length)
    start = from_earlier_shards(jnp.where(continues, 0, index - own)[:, -1:])
    return jnp.where(continues, index - start, own)


def _positions(segment_ids: jax.Array) -> jax.Array:
    index = jnp.arange(segment_ids.shape[1])[None]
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
