"""Checksums of sharded arrays, computed where the shards live and equal on every mesh."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

# Odd multipliers from MurmurHash3's finaliser. Stored checkpoints depend on them.
_MIX_1, _MIX_2 = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


def checksums(arrays: Mapping[str, jax.Array]) -> dict[str, int]:
    """A 32-bit sum for each array. Any one changed element changes it."""
    sums = {name: _checksum(array) for name, array in arrays.items()}
    return {name: int(total.addressable_data(0)) for name, total in sums.items()}


@jax.jit
def _checksum(x: jax.Array) -> jax.Array:
    if x.dtype == bool:
        x = x.astype(jnp.uint8)
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag])
    words = jax.lax.bitcast_convert_type(x, f"uint{min(x.dtype.itemsize * 8, 32)}")
    index = jnp.zeros((), jnp.uint32)
    for axis, size in enumerate(words.shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
    # Each operation is one-to-one, and wrapping addition does not care how the array is split.
    mixed = (words.astype(jnp.uint32) + (index + 1) * _MIX_1) * _MIX_2
    mixed = (mixed ^ (mixed >> 15)) * _MIX_1
    return jnp.sum(mixed ^ (mixed >> 13), dtype=jnp.uint32)
