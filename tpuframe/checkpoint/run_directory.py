"""A run directory, held by one live run."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from etils import epath

from tpuframe.checkpoint import reader
from tpuframe.checkpoint.claim import Lease, Lock, claim
from tpuframe.checkpoint.metrics_log import MetricsLog
from tpuframe.checkpoint.writer import CheckpointWriter
from tpuframe.errors import UserError
from tpuframe.parallel import pod
from tpuframe.storage import is_remote, write_atomically

FORMAT_VERSION = 1
MARKER_FILE = "run.json"
CONFIG_FILE = "config.yaml"


def is_run_directory(path: epath.Path) -> bool:
    """Whether tpuframe made this folder. Raises if a later release did."""
    marker = path / MARKER_FILE
    if not marker.exists():
        return False
    try:
        version = int(json.loads(marker.read_bytes())["format_version"])
    except (ValueError, KeyError, TypeError):
        expected = json.dumps({"format_version": FORMAT_VERSION})
        raise UserError(f"{marker} is corrupt or not tpuframe's; ours holds {expected}.") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; upgrade tpuframe to read it.")
    return True


def refuse_changes(run_dir: epath.Path, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Raises if a fact that both name differs. A fact new to a release binds no older run."""
    now = json.loads(json.dumps(now))
    changes = [
        f"\n  {name} was {saved[name]}, and is now {now[name]}"
        for name in saved
        if name in now and saved[name] != now[name]
    ]
    if changes:
        raise UserError(
            f"{run_dir} holds a run that differs from this one:{''.join(changes)}\n"
            "Undo the change to resume it, or set run_dir to a new folder."
        )


class RunDirectory:
    """Claims the folder. All hosts save checkpoints; the leader does all other writing."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        self._resources = contextlib.ExitStack()
        self._log: MetricsLog | None = None
        self._claim: Lock | Lease | None = None
        with self._resources:
            pod.on_leader(self._open)
            self._resources = self._resources.pop_all()

    def begin(self, step: int, corrupt_steps: list[int], keep_checkpoints: int) -> None:
        """Makes the folder ready for the steps after `step`."""

        def tidy() -> None:
            for corrupt in corrupt_steps:
                reader.set_aside(self.path, corrupt)
            self._log = MetricsLog(self.path, step)
            self._resources.callback(self._log.close)

        pod.on_leader(tidy)
        self._writer = CheckpointWriter(self.path, keep_checkpoints)
        self._resources.callback(self._writer.close)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._check()
        if self._log:
            self._log.write(step, metrics)

    def save(
        self, step: int, arrays: dict[str, Any], notes: dict[str, Any], best: int | None
    ) -> None:
        self._check()
        if self._log:
            self._log.flush()
        self._writer.save(step, arrays, notes, best)

    def close(self) -> None:
        """Waits for the last checkpoint, then gives the claim up."""
        self._resources.close()

    def _check(self) -> None:
        self._writer.check()
        if self._claim:
            self._claim.check()

    def _open(self) -> None:
        try:
            if not is_remote(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise UserError(f"run_dir: {self.path} cannot be made a folder: {error}") from None
        is_ours = is_run_directory(self.path)
        self._claim = claim(self.path)
        self._resources.callback(self._claim.release)
        if not is_ours:
            write_atomically(
                self.path / MARKER_FILE, json.dumps({"format_version": FORMAT_VERSION})
            )
