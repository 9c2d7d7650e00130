"""One live run a directory. A dead run's claim lapses by itself."""

import contextlib
import fcntl
import json
import logging
import os
import socket
import threading
import time
import uuid
import weakref
from typing import Any

import tensorstore
from etils import epath

from tpuframe.errors import RunError, UserError
from tpuframe.storage import is_remote

logger = logging.getLogger(__name__)

CLAIM_FILE = ".claim"
LEASE_SECONDS = 30.0

_PASSING_FAULTS = ("ABORTED", "DEADLINE_EXCEEDED", "INTERNAL", "RESOURCE_EXHAUSTED", "UNAVAILABLE")


def claim(run_dir: epath.Path) -> "Lock | Lease":
    """Takes the directory for this process, or raises if a live run holds it."""
    return Lease(run_dir) if is_remote(run_dir) else Lock(run_dir)


def is_claim(file: epath.Path) -> bool:
    """Whether a run could have left this file."""
    return file.is_file() and (not (content := file.read_bytes()) or "pid" in _parse(content))


class Lock:
    """A lock on a local directory, which the kernel drops when its process dies."""

    def __init__(self, run_dir: epath.Path) -> None:
        self._file = open(run_dir / CLAIM_FILE, "a+b", buffering=0)  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with self._file:
                self._file.seek(0)
                raise _in_use(run_dir, _parse(self._file.read())) from None
        _locks.add(self)
        with contextlib.suppress(OSError):  # On a full disk the lock holds without its label.
            self._file.truncate(0)
            self._file.write(json.dumps(_this_process()).encode())

    def check(self) -> None:
        """A lock cannot be lost."""

    def release(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._file.truncate(0)
        self._file.close()


class Lease:
    """An object on Cloud Storage, which has no locks, that its holder keeps rewriting.

    One that stays unchanged for `seconds` is a dead run's, so clocks need not agree. Every write
    names the version that it replaces, so of two contenders only one succeeds.
    """

    def __init__(self, run_dir: epath.Path, seconds: float = LEASE_SECONDS) -> None:
        self._run_dir, self._seconds = run_dir, seconds
        self._holder = _this_process() | {"token": uuid.uuid4().hex}
        self._usurper: dict[str, Any] | None = None
        self._released = threading.Event()
        bucket, _, folder = str(run_dir).removeprefix("gs://").partition("/")
        try:
            spec = {"driver": "gcs", "bucket": bucket, "path": folder and f"{folder}/"}
            self._store = tensorstore.KvStore.open(spec).result()
            self._acquire()
        except UserError:
            raise
        except ValueError as error:
            cause = str(error).partition(" [")[0]
            if cause.startswith(_PASSING_FAULTS):
                raise RunError(f"{run_dir} cannot be reached now; try again. {cause}") from None
            raise UserError(
                f"run_dir: {run_dir} cannot be written; check that the bucket exists and that "
                f"this account may write to it. {cause}"
            ) from None
        self._thread = threading.Thread(target=self._renew, name="tpuframe-claim", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raises if another run took over while this one was cut off or suspended."""
        if self._usurper is not None:
            holder = _describe(self._usurper)
            raise RunError(f"another run ({holder}) has taken {self._run_dir} over.")

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(ValueError):  # It will lapse instead.
            holder, version = self._read()
            if holder == self._holder:
                self._store.write(CLAIM_FILE, None, if_equal=version).result()

    def _acquire(self) -> None:
        holder, version = self._read()
        if holder and not _has_died_here(holder):
            logger.info("waiting to see whether the last run (%s) is alive", _describe(holder))
            deadline = time.monotonic() + self._seconds
            while time.monotonic() < deadline and self._read()[1] == version:
                time.sleep(self._seconds / 30)
            if not (latest := self._read())[0]:
                holder, version = latest
        self._write(version)
        if (holder := self._read()[0]) != self._holder:
            raise _in_use(self._run_dir, holder)

    def _renew(self) -> None:
        while not self._released.wait(self._seconds / 6):
            with contextlib.suppress(ValueError):  # An outage; the next turn tries again.
                holder, version = self._read()
                if holder and holder != self._holder:
                    self._usurper = holder
                    return
                self._write(version)

    def _read(self) -> tuple[dict[str, Any], bytes]:
        found = self._store.read(CLAIM_FILE).result()
        return _parse(found.value), found.stamp.generation

    def _write(self, replacing: bytes) -> None:
        self._store.write(CLAIM_FILE, json.dumps(self._holder), if_equal=replacing).result()


def _this_process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": os.getpid()}


def _parse(content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError):
        return {}


def _describe(holder: dict[str, Any]) -> str:
    return f"process {holder.get('pid', '?')} on {holder.get('host', 'an unknown host')}"


def _has_died_here(holder: dict[str, Any]) -> bool:
    """Spares a restart on the same machine the wait for the lease."""
    with contextlib.suppress(PermissionError):
        try:
            if holder.get("host") == socket.gethostname():
                os.kill(holder["pid"], 0)
        except ProcessLookupError:
            return True
    return False


def _in_use(run_dir: epath.Path, holder: dict[str, Any]) -> UserError:
    return UserError(
        f"run_dir: {run_dir} is in use by another run ({_describe(holder)}); "
        "stop that run, or choose another run_dir."
    )


def _release_locks() -> None:
    for lock in _locks:
        lock._file.close()


# A forked input worker would otherwise hold the lock on after its trainer was killed.
_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_release_locks)
