"""Writes checkpoints in the background.

Orbax writes the arrays. The commit is ours: its manifest holds the checksums of the finished files,
and a write that fails on one host raises on all, where Orbax's barriers would wait for that host.
"""

import asyncio
import contextlib
import dataclasses
import logging
import math
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from tpuframe.checkpoint import reader
from tpuframe.checkpoint.checksum import checksums, file_checksums
from tpuframe.checkpoint.reader import MANIFEST_FILE, STATE_FOLDER, UNFINISHED, Arrays, Manifest
from tpuframe.checkpoint.write_errors import root_cause, silence_echoes, write_failure
from tpuframe.errors import RunError
from tpuframe.parallel import pod
from tpuframe.storage import is_remote, names_in, write_atomically

logger = logging.getLogger(__name__)

FROZEN_FOLDER = "frozen"
_CHUNK_BYTES = 64 << 20
_CHANNEL = "checkpoint"
_ORBAX_COMMIT_FILE = "commit_success.txt"  # Stock Orbax opens nothing on gs:// without it.
_RETRY_PAUSES = (0.1, 1.0)

Files = dict[str, list[int]]


@dataclasses.dataclass
class FrozenWeights:
    """Weights that do not train, which a run stores once for all its checkpoints."""

    candidates: Collection[str] = ()
    """The arrays that are not expected to change."""
    record: dict[str, Any] | None = None
    """The newest manifest's `frozen`: the `folder`, its `files`, and each array's checksum."""

    def unchanged(self, checksums: Mapping[str, int]) -> dict[str, int]:
        """What a checkpoint may leave out. An array that has changed after all is saved in it."""
        if self.record is None:
            return {name: checksums[name] for name in self.candidates}
        return {name: x for name, x in self.record["arrays"].items() if checksums.get(name) == x}


@dataclasses.dataclass(frozen=True)
class _Save:
    slot: "_Slot"
    manifest: Manifest
    copies: dict[epath.Path, Future[Any]]
    """By folder: the checkpoint's, and then that of any frozen weights that are new."""
    is_protected: Callable[[int], bool] | None


class CheckpointWriter:
    """Saves in the background. An old checkpoint goes only once a newer one is complete."""

    def __init__(self, run_dir: epath.Path, keep: int, frozen: FrozenWeights | None = None) -> None:
        self.has_failed = False
        self._run_dir, self._keep = run_dir, keep
        self._frozen = frozen or FrozenWeights()
        self._handler = ocp.PyTreeCheckpointHandler()
        self._background = ThreadPoolExecutor(1, "tpuframe-checkpoint")
        self._saving: Future[None] | None = None
        silence_echoes()
        pod.on_leader(lambda: _tidy(self._discard_unfinished, "an unfinished checkpoint"))

    def save(
        self,
        step: int,
        arrays: Arrays,
        notes: Manifest,
        is_protected: Callable[[int], bool] | None = None,
    ) -> None:
        """Returns once `arrays` are copied off the devices. `notes` join the manifest.

        Older checkpoints are then pruned, but for the steps that are protected.
        """
        self._wait()
        plain = reader.as_plain_data(arrays)
        sums = checksums(plain)
        described = {
            name: {"shape": x.shape, "dtype": x.dtype.name, "checksum": sums[name]}
            for name, x in plain.items()
        }
        slot, frozen = _Slot(self._run_dir, step), self._frozen.unchanged(sums)
        parts = {slot.draft: [name for name in plain if name not in frozen]}
        record = self._frozen.record and self._frozen.record | {"arrays": frozen}
        if frozen and not record:
            # No checkpoint names a new folder, so it needs no commit of its own.
            folder = f"{FROZEN_FOLDER}/{pod.gather(uuid.uuid4().hex[:8])[0]}"
            record = {"folder": folder, "arrays": frozen}
            parts[self._run_dir / folder] = list(frozen)
        pod.on_leader(lambda: slot.open(list(parts)))
        copies = {
            folder: self._copy(folder, {name: plain[name] for name in names if plain[name].size})
            for folder, names in parts.items()
        }
        manifest = {"step": step, "arrays": described, "frozen": record, **notes}
        save = _Save(slot, manifest, copies, is_protected)
        self._saving = self._background.submit(self._finish, save)
        for copy in copies.values():
            copy.exception()

    def check(self) -> None:
        """Raises if a save in the background has failed."""
        if self._saving and self._saving.done():
            self._wait()

    def close(self) -> None:
        """Waits for the last save."""
        with self._background:
            self._wait()

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving and (error := saving.exception()):
            self.has_failed = True
            raise error

    def _copy(self, folder: epath.Path, arrays: Arrays) -> Future[Any]:
        options = {
            name: ocp.SaveArgs(chunk_byte_size=_chunk_bytes(x)) for name, x in arrays.items()
        }
        request = ocp.args.PyTreeSave(arrays, save_args=options)
        copy = self._handler.async_save(folder / STATE_FOLDER, args=request)
        return self._background.submit(asyncio.run, copy)  # A notebook's thread has a loop.

    def _finish(self, save: _Save) -> None:
        try:
            shares = pod.gather(pod.on_each(lambda: _await_writes(save), _CHANNEL), _CHANNEL)
            pod.on_leader(lambda: self._commit(save, shares), _CHANNEL)
        except RunError:
            if pod.is_leader():
                with contextlib.suppress(Exception):  # Gives the space back, if it can.
                    self._discard_unfinished()
                    self._discard_unused_frozen()
            raise
        self._frozen.record = save.manifest["frozen"]
        if pod.is_leader():
            self._prune(save)
        pod.gather(None, _CHANNEL)  # Or a host might exit while the leader is still at work.

    def _commit(self, save: _Save, shares: Sequence[Sequence[Files]]) -> None:
        with save.slot.writing():
            own, *frozen = map(self._finalize, save.copies, zip(*shares, strict=True))
            if frozen:
                save.manifest["frozen"]["files"] = frozen[0]
            text = reader.seal({**save.manifest, "files": own})
            write_atomically(save.slot.draft / MANIFEST_FILE, text)
            save.slot.commit()

    def _finalize(self, folder: epath.Path, shares: Sequence[Files]) -> Files:
        self._handler.finalize(folder / STATE_FOLDER)
        write_atomically(folder / STATE_FOLDER / _ORBAX_COMMIT_FILE, "Committed by tpuframe.\n")
        files = {name: facts for share in shares for name, facts in share.items()}
        return files | file_checksums(folder, lambda name: name not in files)

    def _prune(self, save: _Save) -> None:
        def remove_old() -> None:
            self._discard_unfinished()
            for step in reader.saved_steps(self._run_dir)[: -self._keep]:
                if not (save.is_protected and save.is_protected(step)):
                    _Slot(self._run_dir, step).remove()
            self._discard_unused_frozen()

        _tidy(remove_old, "an old checkpoint")

    def _discard_unfinished(self) -> None:
        for name in names_in(self._run_dir / "checkpoints"):
            if name.endswith(UNFINISHED) and (step := name.removesuffix(UNFINISHED)).isdecimal():
                _Slot(self._run_dir, int(step)).discard()
                logger.info("discarding the unfinished checkpoint of step %s", step)

    def _discard_unused_frozen(self) -> None:
        """Those that a save left when it failed or was killed."""
        if not self._frozen.candidates:
            return
        unused = {f"{FROZEN_FOLDER}/{name}" for name in names_in(self._run_dir / FROZEN_FOLDER)}
        unused -= {self._frozen.record["folder"]} if self._frozen.record else set()
        if not unused or names_in(self._run_dir / reader.DAMAGED_FOLDER):
            return
        for step in reader.saved_steps(self._run_dir):
            if (manifest := reader.manifest_of(self._run_dir, step)) is None:
                return
            unused.discard((manifest.get("frozen") or {}).get("folder", ""))
        for folder in unused:
            (self._run_dir / folder).rmtree()


def _tidy(remove: Callable[[], None], what: str) -> None:
    """What cannot be removed only takes up room, which is no reason to stop a run."""
    for pause in _RETRY_PAUSES:
        with contextlib.suppress(Exception):
            return remove()
        time.sleep(pause)
    try:
        remove()
    except Exception as error:  # The disk and gcsfs each have errors of their own.
        cause = root_cause(error)
        logger.warning("%s could not be removed; the next save tries again: %s", what, cause)


def _chunk_bytes(array: jax.Array) -> int | None:
    """A large shard is stored in up to 32 chunks, so that an export can read one at a time.

    Chunks must divide the shard evenly, and a table's rows are sure to divide only by 32.
    """
    shard_bytes = math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
    return max(_CHUNK_BYTES, shard_bytes // 32) if shard_bytes > _CHUNK_BYTES else None


def _await_writes(save: _Save) -> list[Files]:
    """Waits for this host's files, and returns their checksums for each folder."""
    own, failures = f"{STATE_FOLDER}/ocdbt.process_{jax.process_index()}", []

    def attempt(wait: Callable[[], Any]) -> Any:
        try:
            return wait()
        except Exception as error:  # Let every write end before the folder is discarded.
            failures.append(error)

    with save.slot.writing():
        for copy in save.copies.values():
            for write in attempt(copy.result) or ():
                attempt(write.result)
        if failures:
            raise failures[0]
        found = [file_checksums(folder / own, lambda _: True) for folder in save.copies]
    return [{f"{own}/{name}": facts for name, facts in files.items()} for files in found]


class _Slot:
    """The place of one step's checkpoint, which appears and disappears in a single operation.

    A local one is renamed. Cloud Storage cannot rename a folder, so there an object hides it.
    """

    def __init__(self, run_dir: epath.Path, step: int) -> None:
        self._final = run_dir / "checkpoints" / str(step)
        self._unfinished = self._final.with_name(f"{step}{UNFINISHED}")
        self._is_remote = is_remote(run_dir)
        self.draft = self._final if self._is_remote else self._unfinished

    def open(self, folders: Sequence[epath.Path]) -> None:
        with self.writing():
            if self._unfinished.exists():
                self.discard()
            is_taken = self._final.exists()
        if is_taken:
            raise RunError(f"{self._final} exists already; is another run writing there?")
        with self.writing():
            if self._is_remote:
                write_atomically(self._unfinished, b"")
            else:
                for folder in folders:
                    (folder / STATE_FOLDER).mkdir(parents=True)

    def commit(self) -> None:
        if self._is_remote:
            self._unfinished.unlink(missing_ok=True)  # A retried request finds it gone.
        else:
            self._unfinished.rename(self._final)

    def remove(self) -> None:
        if self._is_remote:
            write_atomically(self._unfinished, b"")
        else:
            self._final.rename(self._unfinished)
        self.discard()

    def discard(self) -> None:
        self.draft.rmtree(missing_ok=True)
        if self._is_remote:
            if names_in(self.draft):  # Without its marker, the rest would pass for a checkpoint.
                raise OSError(f"part of {self.draft} is still there")
            self._unfinished.unlink(missing_ok=True)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax, TensorStore and gcsfs each have errors of their own.
            raise write_failure(f"the checkpoint {self._final}", error) from error
