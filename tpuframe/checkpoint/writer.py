"""Writes checkpoints in the background.

Orbax writes the arrays. The commit is ours: its manifest holds the checksums of the finished files,
and a write that fails on one host raises on all, where Orbax's barriers would wait for that host.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from tpuframe.checkpoint import reader
from tpuframe.checkpoint.checksum import checksums, file_checksums
from tpuframe.checkpoint.reader import MANIFEST_FILE, STATE_FOLDER, UNFINISHED, Arrays, Manifest
from tpuframe.checkpoint.write_errors import silence_echoes, write_failure
from tpuframe.errors import RunError
from tpuframe.parallel import pod
from tpuframe.storage import is_remote, names_in, write_atomically

logger = logging.getLogger(__name__)

_CHANNEL = "checkpoint"


class CheckpointWriter:
    """Saves in the background. An old checkpoint goes only once a newer one is complete."""

    def __init__(self, run_dir: epath.Path, keep: int) -> None:
        self._run_dir, self._keep = run_dir, keep
        self._handler = ocp.PyTreeCheckpointHandler()
        self._background = ThreadPoolExecutor(1, "tpuframe-checkpoint")
        self._saving: Future[None] | None = None
        silence_echoes()
        pod.on_leader(self._discard_unfinished)

    def save(self, step: int, arrays: Arrays, notes: Manifest, best_step: int | None) -> None:
        """Returns once `arrays` are copied off the devices. `notes` join the manifest."""
        self._wait()
        plain = reader.as_plain_data(arrays)
        sums = checksums(plain)
        described = {
            name: {"shape": x.shape, "dtype": x.dtype.name, "checksum": sums[name]}
            for name, x in plain.items()
        }
        manifest = {"step": step, "arrays": described, **notes}
        slot = _Slot(self._run_dir, step)
        pod.on_leader(slot.open)
        request = ocp.args.PyTreeSave({name: x for name, x in plain.items() if x.size})
        copy = self._handler.async_save(slot.draft / STATE_FOLDER, args=request)
        copied = self._background.submit(asyncio.run, copy)  # A notebook's thread has a loop.
        self._saving = self._background.submit(self._finish, slot, copied, manifest, best_step)
        copied.exception()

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
        if saving:
            saving.result()

    def _finish(
        self, slot: "_Slot", copied: Future[Any], manifest: Manifest, best_step: int | None
    ) -> None:
        try:
            own_files = pod.on_each(lambda: _await_writes(slot, copied), _CHANNEL)
            shares = pod.gather(own_files, _CHANNEL)
            pod.on_leader(lambda: self._commit(slot, manifest, shares, best_step), _CHANNEL)
        except RunError:
            if pod.is_leader():
                with contextlib.suppress(OSError):  # Gives the space back, if it can.
                    self._discard_unfinished()
            raise

    def _commit(
        self, slot: "_Slot", manifest: Manifest, shares: Sequence[Manifest], best_step: int | None
    ) -> None:
        files = {name: facts for share in shares for name, facts in share.items()}
        with slot.writing():
            self._handler.finalize(slot.draft / STATE_FOLDER)
            files |= file_checksums(slot.draft, lambda name: name not in files)
            write_atomically(slot.draft / MANIFEST_FILE, reader.seal({**manifest, "files": files}))
            slot.commit()
        for step in reader.saved_steps(self._run_dir)[: -self._keep]:
            if step != best_step:
                _Slot(self._run_dir, step).remove()

    def _discard_unfinished(self) -> None:
        for name in names_in(self._run_dir / "checkpoints"):
            if name.endswith(UNFINISHED) and (step := name.removesuffix(UNFINISHED)).isdecimal():
                logger.info("discarding the unfinished checkpoint of step %s", step)
                _Slot(self._run_dir, int(step)).discard()


def _await_writes(slot: "_Slot", copied: Future[Any]) -> dict[str, list[int]]:
    """Waits for this host's files, and returns their checksums."""
    failures = []
    with slot.writing():
        for write in copied.result() or ():
            try:
                write.result()
            except Exception as error:  # Let every write end before the folder is discarded.
                failures.append(error)
        if failures:
            raise failures[0]
        own = f"{STATE_FOLDER}/ocdbt.process_{jax.process_index()}"
        found = file_checksums(slot.draft / own, lambda _: True)
    return {f"{own}/{name}": facts for name, facts in found.items()}


class _Slot:
    """The place of one step's checkpoint, which appears and disappears in a single operation.

    A local one is renamed. Cloud Storage cannot rename a folder, so there an object hides it.
    """

    def __init__(self, run_dir: epath.Path, step: int) -> None:
        self._final = run_dir / "checkpoints" / str(step)
        self._unfinished = self._final.with_name(f"{step}{UNFINISHED}")
        self._is_remote = is_remote(run_dir)
        self.draft = self._final if self._is_remote else self._unfinished

    def open(self) -> None:
        if self._final.exists():
            raise RunError(f"{self._final} exists already; is another run writing there?")
        with self.writing():
            if self._is_remote:
                write_atomically(self._unfinished, b"")
            else:
                (self.draft / STATE_FOLDER).mkdir(parents=True)

    def commit(self) -> None:
        if self._is_remote:
            self._unfinished.unlink()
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
            self._unfinished.unlink()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax, TensorStore and gcsfs each have errors of their own.
            raise write_failure(f"the checkpoint {self._final}", error) from error
