"""Lets hosts share a few integers at every step, over the links between their devices.

A round trip through the coordinator costs it work for every pair of hosts, which is too slow for
each step of a large pod. A vote is one small all-gather that queues among the training steps.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def cast_vote(values: Sequence[int], mesh: Mesh) -> Callable[[], np.ndarray]:
    """Starts to share this host's unsigned 32-bit `values`, and does not wait.

    It is a collective, so all hosts must call it at the same point, on the thread that runs the
    steps. Any thread may call the result, which waits for the [devices, values] array of all votes.
    """
    own = np.array([values], np.uint32)
    a_row_each = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    votes = jax.make_array_from_callback((mesh.size, len(values)), a_row_each, lambda _: own)
    with jax.set_mesh(mesh):
        shared = _all_gather(mesh)(votes)
    return lambda: np.asarray(shared.addressable_data(0))


@functools.cache
def _all_gather(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    def share_votes(votes: jax.Array) -> jax.Array:
        return votes

    return jax.jit(share_votes, out_shardings=NamedSharding(mesh, PartitionSpec()))
