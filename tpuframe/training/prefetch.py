"""Brings a host's batches to the devices ahead of the steps that need them."""

import collections
import copy
import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.checkpoint.reader import as_plain_data
from tpuframe.errors import UserError
from tpuframe.parallel import pod
from tpuframe.parallel.sharding import batch_sharding, batch_shards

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
        if rows.ndim == 0 or not _divides(rows.shape[0] * jax.process_count(), row_multiple(mesh)):
            sharding = NamedSharding(mesh, PartitionSpec())
        return jax.make_array_from_process_local_data(sharding, rows)

    return jax.tree.map_with_path(place, batch)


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
    if not _hosts_share_rows(mesh):
        return batch
    return jax.tree.map(lambda leaf: jax.device_put(leaf, _final_sharding(leaf, mesh)), batch)


def _final_sharding(leaf: jax.Array, mesh: Mesh) -> jax.sharding.Sharding:
    is_spread = _hosts_share_rows(mesh) and leaf.sharding == _over_all_devices(mesh)
    return batch_sharding(mesh) if is_spread else leaf.sharding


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


class Prefetcher:
    """An iterator's batches, on the mesh, and the position after the last one taken.

    Hosts compare notes on each batch, so all meet the end of the batches, or an error, at once.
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
        self._worker = ThreadPoolExecutor(1, "tpuframe-prefetcher")
        self._ahead: collections.deque[Future[_Fetched | None]] = collections.deque()
        self._digest: str | None = None
        self._shapes = ""
        self._is_over = False

    def seek(self, positions: Sequence[Any]) -> None:
        """Goes on from where the hosts of an earlier run stood."""
        self._forget_ahead()
        source: Any = self.source
        self._iterator = source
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

    def end(self) -> None:
        """Leaves the rest of the batches unread."""
        self._iterator = iter(())

    def first_digest(self) -> str:
        """Identifies the batches by their first, which stays among them."""
        if self._digest is None:
            first = list(itertools.islice(self._iterator, 1))
            self._iterator = itertools.chain(first, self._iterator)
            digest = hashlib.sha256()
            for leaf in jax.tree.leaves(first):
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
            self._ahead.append(self._worker.submit(self._fetch))
        self.position = fetched.position
        return _exchange_rows(fetched.batch, self._mesh)

    def at_end(self) -> bool:
        """Waits for the next batch, if there is one. An error in reading it is left for `take`."""
        upcoming = self._peek()
        return upcoming.exception() is None and upcoming.result() is None

    def next_shapes(self) -> Callable[[], Any]:
        """Starts on the next batch. Any thread may then wait for its shapes, or None."""
        upcoming = self._peek()

        def shape(leaf: jax.Array) -> jax.ShapeDtypeStruct:
            sharding = _final_sharding(leaf, self._mesh)
            return jax.ShapeDtypeStruct(
                leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type
            )

        def wait() -> Any:
            fetched = None if upcoming.exception() else upcoming.result()
            return fetched and jax.tree.map(shape, fetched.batch)

        return wait

    def pause(self) -> None:
        """Lets the reads in progress end, so that the iterator may be closed."""
        for future in self._ahead:
            future.exception()

    def _forget_ahead(self) -> None:
        self.pause()
        self._ahead.clear()
        self._is_over, self._shapes = False, ""

    def _peek(self) -> Future[_Fetched | None]:
        if not self._ahead:
            self._ahead.append(self._worker.submit(self._fetch))
        return self._ahead[0]

    def _fetch(self) -> _Fetched | None:
        if self._is_over:
            return None
        self._is_over = True  # Unless all goes well.
        channel = "eval batches" if self._is_eval else "batches"
        fetched = pod.on_each(self._read, channel)
        if jax.process_count() > 1 and not self._hosts_agree(fetched, channel):
            return None
        self._is_over = fetched is None
        return fetched

    def _read(self) -> _Fetched | None:
        if not self._is_eval:
            self.first_digest()
        batch = next(self._iterator, None)
        if batch is None:
            return None
        source: Any = self.source
        position = copy.deepcopy(source.get_state()) if self.is_stateful else None
        # A copy, since a generator may refill the same array while the device still reads it.
        batch = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)
        return _Fetched(place_batch(batch, self._mesh), position)

    def _hosts_agree(self, fetched: _Fetched | None, channel: str) -> bool:
        """Whether all hosts have a batch, or none. A step that one took alone would hang."""
        leaves = jax.tree.leaves(fetched.batch) if fetched else ()
        own = " ".join(f"{x.dtype}{list(x.shape)}" for x in leaves) if fetched else "ended"
        news = pod.gather(None if own == self._shapes else own, channel)  # Silence is cheaper.
        shapes, self._shapes = [self._shapes if x is None else x for x in news], own
        if len(set(shapes)) == 1:
            return True
        if "ended" not in shapes:
            other = next(host for host, x in enumerate(shapes) if x != shapes[0])
            raise UserError(
                f"hosts have {channel} of unequal shapes, which make {shapes[0]} on host 0 and "
                f"{shapes[other]} on host {other}; pad them alike, with zero weights."
            )
        ended = ", ".join(str(host) for host, x in enumerate(shapes) if x == "ended")
        problem = f"hosts have unequal numbers of {channel}: those of host {ended} ended first"
        if self._is_eval:
            raise UserError(f"{problem}; pad with zero weights.")
        logger.warning("%s, so all stop there", problem)
        return False
