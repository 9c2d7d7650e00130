"""Random bits as a hash of a key and some counters, such as an example's number and a feature's.

`jax.random` spends about a hundred operations on each draw, and numbers its draws by their place
in an array. Dropout needs less: here a draw takes about ten, and depends on its counters alone, so
it is the same wherever its element lies in a batch or on a mesh.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tpuframe.kernels.fusion import unfused_on_cpu

# 2**32 over the golden ratio. As in SplitMix, its multiples spread counters over all 32 bits.
_STRIDE = np.uint32(0x9E3779B9)


@jax.jit
def random_bits(key: jax.Array, *counters: ArrayLike) -> jax.Array:
    """A uniform uint32 for each element of the integer `counters`, which broadcast together.

    Give the counter that makes the result large last, since only its round runs at that size.
    """
    bits, *others = (jnp.asarray(counter).astype(jnp.uint32) * _STRIDE for counter in counters)
    for word in jnp.unstack(unfused_on_cpu(jax.random.key_data(key))):
        bits = _mix(bits ^ word)
    for counter in others:
        bits = _mix(bits + counter)
    return bits


@functools.partial(jax.jit, static_argnums=1)
def keep_mask(key: jax.Array, rate: float, *counters: ArrayLike) -> jax.Array:
    """Booleans in the shape of the broadcast `counters`, each false with probability `rate`."""
    # Unfused, all hashes of one shape share one compiled kernel.
    return unfused_on_cpu(random_bits(key, *counters) >= np.uint32(int(rate * 2**32)))


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which each input bit flips half the output's."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
