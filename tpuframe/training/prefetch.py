"""Brings a host's batches to the devices ahead of the steps that need them."""

import collections
import copy
import functools
import hashlib
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.errors import UserError
from tpuframe.parallel.sharding import batch_sharding, batch_shards

logger = logging.getLogger(__name__)


def place_batch(batch: Any, mesh: Mesh) -> Any:
    """Joins the hosts' rows into global arrays. An array already on the mesh stays as it is."""

    def place(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and getattr(leaf.sharding, "mesh", None) == mesh:
            return leaf
        rows = np.asarray(leaf)
        if rows.dtype.kind in "OSU":
            raise UserError(f"a batch holds arrays of numbers, but one holds {rows.dtype} values.")
        sharding = _over_all_devices(mesh) if _hosts_share_rows(mesh) else batch_sharding(mesh)
        if rows.ndim == 0 or not _divides(rows.shape[0] * jax.process_count(), row_multiple(mesh)):
            sharding = NamedSharding(mesh, PartitionSpec())
        return jax.make_array_from_process_local_data(sharding, rows)

    return jax.tree.map(place, batch)


def row_multiple(mesh: Mesh) -> int:
    """What the rows of a global batch must be a multiple of."""
    return mesh.size if _hosts_share_rows(mesh) else batch_shards(mesh)


@functools.cache
def _hosts_share_rows(mesh: Mesh) -> bool:
    """Whether the tensor axis crosses hosts, so that a device needs rows that another host read."""
    groups = mesh.devices.reshape(batch_shards(mesh), -1)
    return any(len({device.process_index for device in group}) > 1 for group in groups)


def _over_all_devices(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def _exchange_rows(batch: Any, mesh: Mesh) -> Any:
    """Completes `place_batch` where hosts share rows. It is a collective, so no thread may."""

    def exchange(leaf: jax.Array) -> jax.Array:
        is_spread = leaf.sharding == _over_all_devices(mesh)
        return jax.device_put(leaf, batch_sharding(mesh)) if is_spread else leaf

    return jax.tree.map(exchange, batch) if _hosts_share_rows(mesh) else batch


@functools.cache  # To warn once.
def _divides(rows: int, shards: int) -> bool:
    if rows % shards == 0 and shards % jax.process_count() == 0:
        return True
    problem = f"a batch of {rows} rows cannot be split {shards} ways"
    if jax.process_count() > 1:
        raise UserError(
            f"{problem} over {jax.process_count()} hosts; make it a multiple of {shards} rows, "
            "with zero-weight rows if need be."
        )
    logger.warning("%s (mesh.data x mesh.fsdp), so every device computes all of it.", problem)
    return False


class _Fetched(NamedTuple):
    batch: Any
    position: Any
    """The iterator's state after this batch."""


class Prefetcher:
    """An iterator's batches, on the mesh, and the position after the last one taken."""

    def __init__(self, batches: Iterable[Any], mesh: Mesh, depth: int) -> None:
        if isinstance(batches, Mapping):
            raise UserError("expected an iterable of batches, but got one batch; pass [batch].")
        self.source = self._iterator = iter(batches)
        self.is_stateful = hasattr(self.source, "get_state") and hasattr(self.source, "set_state")
        self.position: Any = None
        self._mesh, self._depth = mesh, depth
        self._worker = ThreadPoolExecutor(1, "tpuframe-prefetcher")
        self._ahead: collections.deque[Future[_Fetched | None]] = collections.deque()

    def seek(self, positions: Sequence[Any]) -> None:
        """Goes on from where the hosts of an earlier run stood."""
        source: Any = self.source
        if hasattr(source, "merge_states"):
            source.set_state(source.merge_states(list(positions)))
        elif len(positions) == jax.process_count():
            source.set_state(positions[jax.process_index()])
        else:
            raise UserError(
                f"the run was saved on {len(positions)} host(s) and now has {jax.process_count()}; "
                "use as many as before, or give the iterator a `merge_states(states)` method."
            )

    def skip(self, count: int) -> int:
        """Reads past `count` batches, and returns how many there were."""
        return sum(1 for _ in itertools.islice(self._iterator, count))

    def first_digest(self) -> str:
        """Identifies a plain iterable by its first batch, which stays in it."""
        first = list(itertools.islice(self._iterator, 1))
        self._iterator = itertools.chain(first, self._iterator)
        digest = hashlib.sha256()
        for leaf in jax.tree.leaves(first):
            local = leaf.addressable_data(0) if isinstance(leaf, jax.Array) else leaf
            digest.update(np.asarray(local).tobytes())
        return digest.hexdigest()

    def take(self, still_wanted: int | None = None) -> Any | None:
        """The next batch, or None at the end. It reads no further than `still_wanted` batches."""
        fetched = self._peek().result()
        self._ahead.popleft()
        if fetched is None:
            return None
        ahead = self._depth if still_wanted is None else min(self._depth, still_wanted - 1)
        while len(self._ahead) < ahead:
            self._ahead.append(self._worker.submit(self._fetch))
        self.position = fetched.position
        return _exchange_rows(fetched.batch, self._mesh)

    def at_end(self) -> bool:
        """Waits for the next batch, if there is one. An error in reading it is left for `take`."""
        upcoming = self._peek()
        return upcoming.exception() is None and upcoming.result() is None

    def pause(self) -> None:
        """Lets the reads in progress end, so that the iterator may be closed."""
        for future in self._ahead:
            future.exception()

    def _peek(self) -> Future[_Fetched | None]:
        if not self._ahead:
            self._ahead.append(self._worker.submit(self._fetch))
        return self._ahead[0]

    def _fetch(self) -> _Fetched | None:
        batch = next(self._iterator, None)
        if batch is None:
            return None
        source: Any = self.source
        position = copy.deepcopy(source.get_state()) if self.is_stateful else None
        # A copy, since a generator may refill the same array while the device still reads it.
        batch = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)
        return _Fetched(place_batch(batch, self._mesh), position)
