"""T5's relative position bias: distances to buckets, and the learned table to scores."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


@functools.cache
def bucket_starts(num_buckets: int, bidirectional: bool, max_distance: int) -> tuple[int, ...]:
    """The smallest distance in each bucket of one direction, after bucket 0.

    T5 truncates a float32 logarithm, and devices round that differently at a bucket's edge, so the
    edges are found here on the host.
    """
    buckets = num_buckets // 2 if bidirectional else num_buckets
    exact = buckets // 2
    if exact < 1:
        raise ValueError(
            f"relative_bias needs at least {4 if bidirectional else 2} buckets, got {num_buckets}; "
            "the table is [buckets, heads]"
        )
    if max_distance <= exact:
        raise ValueError(
            f"max_distance must exceed the {exact} distances that have a bucket each, "
            f"got {max_distance}"
        )
    ratio = np.arange(exact, max_distance + 1, dtype=np.float32) / np.float32(exact)
    logarithm = np.log(ratio, dtype=np.float64).astype(np.float32)
    steps = logarithm / np.float32(math.log(max_distance / exact)) * np.float32(buckets - exact)
    wide = exact + np.searchsorted(steps.astype(np.int32), np.arange(1, buckets - exact))
    return (*range(1, exact + 1), *wide.tolist())


def relative_buckets(
    relative_position: ArrayLike, num_buckets: int, bidirectional: bool, max_distance: int
) -> jax.Array:
    """T5's bucket for each key position minus query position."""
    position = jnp.asarray(relative_position)
    starts = np.array(bucket_starts(num_buckets, bidirectional, max_distance), np.int32)
    distance = jnp.abs(position) if bidirectional else -position
    bucket = jnp.sum(distance[..., None] >= starts, axis=-1, dtype=jnp.int32)
    if bidirectional:
        bucket = jnp.where(position > 0, bucket + num_buckets // 2, bucket)
    return bucket


def bias_at(
    table: jax.Array, relative_position: ArrayLike, *, bidirectional: bool, max_distance: int
) -> jax.Array:
    """Look a [buckets, heads] table up at some relative positions: [heads, *positions]."""
    num_buckets = table.shape[0]
    buckets = relative_buckets(relative_position, num_buckets, bidirectional, max_distance)
    # A select and a sum are exact, and unlike a gather their gradient is no scatter.
    chosen = buckets[..., None] == np.arange(num_buckets, dtype=np.int32)
    by_head = jnp.expand_dims(jnp.transpose(table), range(1, buckets.ndim + 1))
    return jnp.where(chosen, by_head, 0).sum(-1)


def dense_bias(
    table: jax.Array,
    q_length: int,
    k_length: int,
    *,
    bidirectional: bool,
    max_distance: int,
    q_offset: ArrayLike | None = None,
) -> jax.Array:
    """The bias of every query and key, [heads, q, k], from a [buckets, heads] table.

    Query i stands at position `i + q_offset`. The offset is a scalar, may be traced, and is 0 when
    left out.
    """
    width = q_length + k_length
    positions = jnp.arange(width) - (q_length - 1) - (0 if q_offset is None else q_offset)
    diagonals = bias_at(table, positions, bidirectional=bidirectional, max_distance=max_distance)
    # Repeating the diagonals and reading them back in rows one shorter shifts each row by one.
    repeated = jnp.tile(diagonals, (1, q_length))[:, q_length - 1 :][:, : q_length * (width - 1)]
    return repeated.reshape(-1, q_length, width - 1)[:, :, :k_length]
