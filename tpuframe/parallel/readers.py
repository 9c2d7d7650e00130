"""Which hosts read which rows of a batch.

Usually each host reads rows of its own. When `mesh.context` spreads a row over several hosts, there
may be fewer rows than hosts. The hosts that hold parts of the same rows then all read those rows,
and each places only its devices' share of them.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from tpuframe.parallel.mesh_config import CONTEXT
from tpuframe.parallel.sharding import batch_sharding, batch_shards


class Reader(NamedTuple):
    """A host reads part `number` of the `parts` equal parts of each global batch."""

    number: int
    parts: int


def row_reader(mesh: Mesh) -> Reader:
    """This host's part. Without a `context` axis, it is the process's index and the host count."""
    if CONTEXT not in mesh.shape:
        return Reader(jax.process_index(), jax.process_count())
    groups, own = _reader_groups(mesh, jax.process_index())
    return Reader(own, len(groups))


def place_shares(rows: np.ndarray, mesh: Mesh) -> jax.Array:
    """A global array from this host's rows. A device gets only its part of their length."""
    groups, own = _reader_groups(mesh, jax.process_index())
    shape = (len(rows) * len(groups), *rows.shape[1:])
    size = shape[0] // batch_shards(mesh)

    def share(index: tuple[slice, ...] | None) -> np.ndarray:
        assert index is not None
        first = groups[own].index((index[0].start or 0) // size) * size
        return rows[(slice(first, first + size), *index[1:])]

    return jax.make_array_from_callback(shape, batch_sharding(mesh, shape), share)


@functools.cache
def _reader_groups(mesh: Mesh, process: int) -> tuple[list[tuple[int, ...]], int]:
    """The batch shards that each group of hosts fills, and the group of one host."""
    shards_of: dict[int, set[int]] = {}
    for shard, devices in enumerate(mesh.devices.reshape(batch_shards(mesh), -1)):
        for device in devices:
            shards_of.setdefault(device.process_index, set()).add(shard)
    by_host = {host: tuple(sorted(shards_of[host])) for host in sorted(shards_of)}
    groups = list(dict.fromkeys(by_host.values()))
    if any(len(group) * len(groups) != batch_shards(mesh) for group in groups):
        return [tuple(range(batch_shards(mesh)))], 0  # They overlap, so every host reads all.
    return groups, groups.index(by_host[process])
