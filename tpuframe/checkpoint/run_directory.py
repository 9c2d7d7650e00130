"""A run directory, held by one live run."""

import contextlib
import itertools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from etils import epath

from tpuframe.checkpoint import reader
from tpuframe.checkpoint.claim import CLAIM_FILE, Lease, Lock, claim, is_claim
from tpuframe.checkpoint.metrics_log import METRICS_FILE, MetricsLog
from tpuframe.checkpoint.sharing import require_shared
from tpuframe.checkpoint.trackers import TRACKERS_FOLDER, Outcome
from tpuframe.checkpoint.writer import FROZEN_FOLDER, CheckpointWriter, FrozenWeights
from tpuframe.errors import ConfigError, UserError
from tpuframe.parallel import pod
from tpuframe.storage import is_remote, names_in, write_atomically

FORMAT_VERSION = 1
MARKER_FILE = "run.json"
CONFIG_FILE = "config.yaml"
HISTORY_FOLDER = "config_history"

_MARKER = json.dumps({"format_version": FORMAT_VERSION})
_CACHE_FOLDER = "compilation_cache"

TRAINER_NAMES = (
    *(CLAIM_FILE, METRICS_FILE, "tensorboard", TRACKERS_FOLDER),
    *("checkpoints", FROZEN_FOLDER, reader.DAMAGED_FOLDER),
)
"""What any `Trainer` writes or removes."""
RUN_NAMES = (*TRAINER_NAMES, CONFIG_FILE, HISTORY_FOLDER, _CACHE_FOLDER, "tokenizer", "samples")
"""What `tpuframe train` writes or removes."""


def is_run_directory(path: epath.Path) -> bool:
    """Whether tpuframe made this folder. Raises if a later release did, or its marker is lost."""
    marker = path / MARKER_FILE
    if not marker.exists():
        if reader.newest_manifest(path):
            raise UserError(
                f"{path} holds a run's checkpoints, but {MARKER_FILE} is missing. To mend it, "
                f"create {marker} with the one line {_MARKER}"
            )
        return False
    content = marker.read_bytes()
    try:
        version = int(json.loads(content)["format_version"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{marker} is corrupt or not tpuframe's; ours holds {_MARKER}.") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; upgrade tpuframe to read it.")
    return True


def refuse_foreign(run_dir: epath.Path, names: Collection[str] = RUN_NAMES) -> None:
    """Raises if the folder is no run, yet holds any of the names that one writes. It only reads."""
    if not is_run_directory(run_dir):
        refuse_taken(run_dir, names, names_in(run_dir))


def refuse_taken(run_dir: epath.Path, names: Collection[str], held: Collection[str]) -> None:
    wanted = {name.casefold() for name in names}  # As a Mac's disk compares them.
    taken = sorted(name for name in held if name.casefold() in wanted)
    if CLAIM_FILE in taken and is_claim(run_dir / CLAIM_FILE):  # Of a run killed as it began.
        taken.remove(CLAIM_FILE)
    if taken:
        message = (
            f"{run_dir} is no run, as it has no {MARKER_FILE}, and a run would overwrite its "
            f"{', '.join(taken)}; choose an empty or new folder."
        )
        raise ConfigError([("run_dir", message)])


class Corrected(str):
    """A fact that may differ from the saved one, because tpuframe has corrected a fault."""


def refuse_changes(run_dir: epath.Path, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Raises if a value differs. A name that only one side has, such as a new key, is ignored."""
    now = json.loads(json.dumps({k: x for k, x in now.items() if not isinstance(x, Corrected)}))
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
    """Claims the folder. All hosts save checkpoints; the leader does all other writing.

    Nothing that it holds changes before `begin`, and a new one that never begins is removed.
    """

    def __init__(self, path: epath.Path, names: Collection[str] = TRAINER_NAMES) -> None:
        self.path, self._names = path, names
        self.foreign_names: list[str] = []
        """On the leader, what the folder held if it was no run."""
        self.config: Mapping[str, Any] = {}
        """What the trackers are told of the run."""
        self.outcome: Outcome = "finished"
        """What they are told when it is closed."""
        self.on_begin: Callable[[int], None] = lambda step: None
        """Lets the leader write more, before the step after `step`."""
        self._resources = contextlib.ExitStack()
        self._log: MetricsLog | None = None
        self._claim: Lock | Lease | None = None
        self._writer: CheckpointWriter | None = None
        self._is_unused = False
        with self._resources:
            pod.on_leader(self._open)
            require_shared(path)
            self._resources = self._resources.pop_all()

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def can_save(self) -> bool:
        return self._writer is not None and not self._writer.has_failed

    def begin(
        self,
        step: int,
        corrupt_steps: list[int],
        keep_checkpoints: int,
        frozen: FrozenWeights,
        trackers: Sequence[str],
    ) -> None:
        """Makes the folder ready for the steps after `step`. A second call does nothing."""

        def tidy() -> None:
            self._is_unused = False
            for corrupt in corrupt_steps:
                reader.set_aside(self.path, corrupt)
            self.on_begin(step)
            self._log = MetricsLog(self.path, step, trackers, self.config)
            self._resources.callback(self._close_log, self._log)

        if self._writer is None:
            pod.on_leader(tidy)
            self._writer = CheckpointWriter(self.path, keep_checkpoints, frozen)
            self._resources.callback(self._writer.close)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._check()
        if self._log:
            self._log.write(step, metrics)

    def save(
        self,
        step: int,
        arrays: dict[str, Any],
        notes: dict[str, Any],
        is_protected: Callable[[int], bool],
    ) -> None:
        assert self._writer is not None
        self._check()
        if self._log:
            self._log.flush()
        self._writer.save(step, arrays, notes, is_protected)

    def close(self) -> None:
        """Waits for the last checkpoint, then gives the claim up."""
        self._resources.close()

    def _close_log(self, log: MetricsLog) -> None:
        """The writer is closed by now, so the fate of the last checkpoint is known."""
        log.close(self.outcome if self.can_save else "failed")

    def _check(self) -> None:
        if self._writer:
            self._writer.check()
        if self._claim:
            self._claim.check()

    def _open(self) -> None:
        is_new = not is_run_directory(self.path)
        made: list[epath.Path] = []
        if is_new:
            self.foreign_names = names_in(self.path)
            refuse_taken(self.path, self._names, self.foreign_names)
        try:
            if not is_remote(self.path):
                folders = (self.path, *self.path.parents)
                made = list(itertools.takewhile(lambda folder: not folder.exists(), folders))
                self.path.mkdir(parents=True, exist_ok=True)
            self._resources.callback(self._remove_if_unused, made)
            self._claim = claim(self.path)
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise UserError(f"run_dir: {self.path} cannot be made a folder: {error}") from None
        self._resources.callback(self._claim.release)
        if is_new and not is_run_directory(self.path):
            self._is_unused = True
            write_atomically(self.path / MARKER_FILE, _MARKER)

    def _remove_if_unused(self, made: Sequence[epath.Path]) -> None:
        if self._is_unused:
            with contextlib.suppress(OSError):
                if _CACHE_FOLDER in self._names:
                    (self.path / _CACHE_FOLDER).rmtree(missing_ok=True)
                for name in (CLAIM_FILE, MARKER_FILE):
                    (self.path / name).unlink(missing_ok=True)
                for folder in made:
                    folder.rmdir()
