"""Brings a host's batches to the devices ahead of the steps that need them."""

import collections
import copy
import dataclasses
import functools
import hashlib
import itertools
import logging
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.checkpoint.reader import as_plain_data
from tpuframe.data.repacking import RepackedBatches
from tpuframe.errors import UserError
from tpuframe.parallel import pod
from tpuframe.parallel.mesh_config import CONTEXT
from tpuframe.parallel.readers import place_shares, row_reader
from tpuframe.parallel.sharding import batch_sharding, batch_shards
from tpuframe.parallel.votes import cast_vote
from tpuframe.training.agreement import Offer, agreed_shape, channel_of, describe_shapes, vote_on

logger = logging.getLogger(__name__)


def place_batch(batch: Any, mesh: Mesh) -> Any:
    """Joins the hosts' rows into global arrays. An array already on the mesh stays as it is."""

    def place(path: Any, leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and getattr(leaf.sharding, "mesh", None) == mesh:
            return leaf
        rows = np.asarray(leaf)
        if rows.dtype.kind in "OSU":
            raise UserError(f"a batch holds arrays of numbers, but one holds {rows.dtype} values.")
        _refuse_overflow(path, rows)
        sharding = _over_all_devices(mesh) if _hosts_share_rows(mesh) else batch_sharding(mesh)
        readers = row_reader(mesh).parts
        if rows.ndim == 0 or not _divides(len(rows) * readers, row_multiple(mesh), readers):
            sharding = NamedSharding(mesh, PartitionSpec())
        elif CONTEXT in mesh.shape:
            return place_shares(rows, mesh)
        return jax.make_array_from_process_local_data(sharding, rows)

    return jax.tree.map_with_path(place, batch)


def row_multiple(mesh: Mesh) -> int:
    """What the rows of a global batch must be a multiple of."""
    return mesh.size if _hosts_share_rows(mesh) else batch_shards(mesh)


@functools.cache
def _hosts_share_rows(mesh: Mesh) -> bool:
    """Whether the tensor axis crosses hosts, so that a device needs rows that another host read."""
    if CONTEXT in mesh.shape:  # Each host then reads all the rows that its devices need.
        return False
    groups = mesh.devices.reshape(batch_shards(mesh), -1)
    return any(len({device.process_index for device in group}) > 1 for group in groups)


def _over_all_devices(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def _exchange_rows(batch: Any, mesh: Mesh) -> Any:
    """Completes `place_batch` where hosts share rows. It is a collective, so no thread may."""
    if not _hosts_share_rows(mesh):
        return batch
    return jax.tree.map(lambda leaf: jax.device_put(leaf, _final_sharding(leaf, mesh)), batch)


def _final_sharding(leaf: jax.Array, mesh: Mesh) -> jax.sharding.Sharding:
    is_spread = _hosts_share_rows(mesh) and leaf.sharding == _over_all_devices(mesh)
    return batch_sharding(mesh) if is_spread else leaf.sharding


@functools.cache  # To warn once.
def _divides(rows: int, shards: int, readers: int) -> bool:
    if rows % shards == 0 and shards % readers == 0:
        return True
    problem = f"a batch of {rows} rows cannot be split {shards} ways"
    if jax.process_count() > 1:
        raise UserError(
            f"{problem} over {jax.process_count()} hosts; make it a multiple of {shards} rows, "
            "with zero-weight rows if need be."
        )
    logger.warning("%s (mesh.data x mesh.fsdp), so every device computes all of it.", problem)
    return False


def _refuse_overflow(path: Any, rows: np.ndarray) -> None:
    """JAX narrows 64-bit integers without a word, which would turn one id into another."""
    narrow = jax.dtypes.canonicalize_dtype(rows.dtype)
    if rows.dtype.kind in "iu" and narrow != rows.dtype and rows.size:
        limits = np.iinfo(narrow)
        for value in (int(rows.min()), int(rows.max())):
            if not limits.min <= value <= limits.max:
                raise UserError(
                    f"batch{jax.tree_util.keystr(path)} holds {value}, which does not fit the "
                    f"{narrow} that JAX computes with; renumber or hash such values, or turn "
                    "jax_enable_x64 on."
                )


class _Fetched(NamedTuple):
    batch: Any
    position: Any
    """The iterator's state after this batch."""


@dataclasses.dataclass
class _Upcoming:
    """A batch on its way: this host reads it, and then all hosts vote on it."""

    read: Future[Offer | None]
    agreed: Future[_Fetched | None] | None = None
    """None until this host has voted."""


class Prefetcher:
    """An iterator's batches, on the mesh, and the position after the last one taken.

    Hosts vote on each batch, so all meet the end of the batches, or an error, at once. Every host
    must therefore make the same calls, on the thread that runs the steps.
    """

    def __init__(
        self, batches: Iterable[Any], mesh: Mesh, depth: int, is_eval: bool = False
    ) -> None:
        if isinstance(batches, Mapping):
            raise UserError("expected an iterable of batches, but got one batch; pass [batch].")
        self.source = self._iterator = iter(batches)
        self.is_stateful = hasattr(self.source, "get_state") and hasattr(self.source, "set_state")
        self.position: Any = None
        self._mesh, self._depth, self._is_eval = mesh, depth, is_eval
        self._reader = ThreadPoolExecutor(1, "tpuframe-prefetcher")
        self._teller = ThreadPoolExecutor(1, "tpuframe-votes")
        self._ahead: collections.deque[_Upcoming] = collections.deque()
        self._digest: str | None = None
        self._first: list[Any] = []
        """The batch that `first_digest` has read, until its turn comes."""
        self._is_over = self._has_voted = False
        self._seconds_waited = 0.0

    def seek(self, positions: Sequence[Any]) -> None:
        """Goes on from where the hosts of an earlier run stood."""
        self._forget_ahead()
        source: Any = self.source
        self._iterator, self._first = source, []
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
        first, self._first = self._first[:count], self._first[count:]
        return len(first) + sum(1 for _ in itertools.islice(self._iterator, count - len(first)))

    def end(self) -> None:
        """Leaves the rest of the batches unread."""
        self._iterator, self._first = iter(()), []

    def first_digest(self) -> str:
        """Identifies the batches by their first, which stays among them."""
        if self._digest is None:
            self._first = list(itertools.islice(self._iterator, 1))
            digest = hashlib.sha256()
            for leaf in jax.tree.leaves(self._first):
                if isinstance(leaf, jax.Array):
                    leaf = as_plain_data({"": leaf})[""].addressable_data(0)
                digest.update(np.asarray(leaf).tobytes())
            self._digest = digest.hexdigest()
        return self._digest

    def take(self, still_wanted: int | None = None) -> Any | None:
        """The next batch, or None at the end. It reads no further than `still_wanted` batches."""
        upcoming = self._peek()
        if upcoming.exception() or upcoming.result() is None:
            self._forget_ahead()
        if (fetched := upcoming.result()) is None:
            return None
        self._ahead.popleft()
        ahead = self._depth if still_wanted is None else min(self._depth, still_wanted - 1)
        while len(self._ahead) < ahead:
            self._start_read()
        if self._ahead and jax.process_count() > 1:
            # The next vote queues before this batch's step, so the devices never idle for it.
            self._peek()
        self.position = fetched.position
        return _exchange_rows(fetched.batch, self._mesh)

    def at_end(self) -> bool:
        """Waits for the next batch, if there is one. An error in reading it is left for `take`."""
        upcoming = self._peek()
        return upcoming.exception() is None and upcoming.result() is None

    def next_shapes(self) -> Callable[[], Any]:
        """Starts on the next batch. Any thread may then wait for its shapes, or None."""
        upcoming = self._peek(wait=False)

        def wait() -> Any:
            fetched = None if upcoming.exception() else upcoming.result()
            return fetched and jax.tree.map(self._shape_of, fetched.batch)

        return wait

    def later_shapes(self, steps_done: int, last_step: int | None) -> list[Any]:
        """The shapes that the batches are expected to take, if they know them in advance."""
        if not isinstance(self.source, RepackedBatches):
            return []
        batches = self.source.expected_batches(steps_done, last_step)
        return jax.tree.map(self._shape_of, place_batch(batches, self._mesh))

    def seconds_waited(self) -> float:
        """How long the caller has waited for this host's iterator since it last asked."""
        seconds, self._seconds_waited = self._seconds_waited, 0.0
        return seconds

    def pause(self) -> None:
        """Lets the reads in progress end, so that the iterator may be closed."""
        for upcoming in self._ahead:
            (upcoming.agreed or upcoming.read).exception()

    def _shape_of(self, leaf: jax.Array) -> jax.ShapeDtypeStruct:
        sharding = _final_sharding(leaf, self._mesh)
        return jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type
        )

    def _forget_ahead(self) -> None:
        self.pause()
        self._ahead.clear()
        self._is_over = self._has_voted = False

    def _start_read(self) -> None:
        self._ahead.append(_Upcoming(self._reader.submit(self._read)))

    def _peek(self, wait: bool = True) -> Future[_Fetched | None]:
        """Votes on the next batch, if that is still to do. `wait` waits for this host's read."""
        if not self._ahead:
            self._start_read()
        upcoming = self._ahead[0]
        if wait:
            began = time.monotonic()
            upcoming.read.exception()
            self._seconds_waited += time.monotonic() - began
        if upcoming.agreed is None:
            votes = self._vote(upcoming.read)
            upcoming.agreed = self._teller.submit(self._fetch, upcoming.read, votes)
        return upcoming.agreed

    def _vote(self, read: Future[Offer | None]) -> Callable[[], np.ndarray]:
        """Returns a function that waits for the votes of all hosts."""
        if self._has_voted and jax.process_count() > 1:
            return cast_vote(vote_on(read), self._mesh)
        # The first vote goes through the coordinator, which needs neither the caller's thread nor
        # the devices. So the weights can be read meanwhile, however long a host opens its data.
        self._has_voted = True
        return lambda: np.array(pod.gather(vote_on(read), channel_of(self._is_eval)))

    def _fetch(
        self, read: Future[Offer | None], votes: Callable[[], np.ndarray]
    ) -> _Fetched | None:
        shape = agreed_shape(read, votes(), self._is_eval)
        offer = read.result()
        if offer is None or shape is None:
            return None
        return _Fetched(offer.batch_in(shape), offer.position)

    def _read(self) -> Offer | None:
        if self._is_over:
            return None
        self._is_over = True  # Unless all goes well.
        if not self._is_eval:
            self.first_digest()
        offer = self._next_offer()
        self._is_over = offer is None
        return offer

    def _next_offer(self) -> Offer | None:
        is_pod = jax.process_count() > 1
        if is_pod and isinstance(self._iterator, RepackedBatches) and not self._first:
            fits, pack = self._iterator.next_unpacked()
            return Offer(fits, lambda i: place_batch(pack(i), self._mesh), "", self._source_state())
        batch = self._first.pop() if self._first else next(self._iterator, None)
        if batch is None:
            return None
        position = self._source_state()
        # A copy, since a generator may refill the same array while the device still reads it.
        batch = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)
        placed = place_batch(batch, self._mesh)
        return Offer(
            [True], lambda _: placed, describe_shapes(placed), position, self._shared_rows(batch)
        )

    def _shared_rows(self, batch: Any) -> tuple[int, int]:
        """Which part of the batch this host reads and a checksum of it, if others read it too."""
        reader, checksum = row_reader(self._mesh), 0
        if reader.parts == jax.process_count():
            return 0, 0
        for leaf in jax.tree.leaves(batch):
            if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable:
                checksum = zlib.crc32(np.asarray(leaf).tobytes(), checksum)
        return reader.number, checksum

    def _source_state(self) -> Any:
        source: Any = self.source
        return copy.deepcopy(source.get_state()) if self.is_stateful else None
