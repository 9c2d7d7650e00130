"""The trainer's side of a run directory: restoring from it, logging to it and saving in it."""

import dataclasses
import logging
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from flax import nnx

from tpuframe.checkpoint import reader
from tpuframe.checkpoint.fitting import MODEL_PREFIX, Wanted, restore_fitted, with_model_prefix
from tpuframe.checkpoint.reader import Arrays, Manifest, Restored
from tpuframe.checkpoint.rollback import advice_after_divergence
from tpuframe.checkpoint.run_directory import RunDirectory, refuse_changes
from tpuframe.checkpoint.trackers import Outcome
from tpuframe.checkpoint.write_errors import root_cause
from tpuframe.checkpoint.writer import FrozenWeights
from tpuframe.parallel import pod
from tpuframe.parallel.votes import cast_vote
from tpuframe.storage import to_path
from tpuframe.training.config import TrainConfig
from tpuframe.training.position import DataPosition
from tpuframe.training.program import State, TrainProgram
from tpuframe.training.retention import Retention
from tpuframe.training.spikes import SPIKES
from tpuframe.training.weights import named_leaves

logger = logging.getLogger(__name__)

# How long a host that meets an error waits to learn whether all have, so that they can save.
_STOP_TOGETHER_SECONDS = 15
_MISFITS_SHOWN = 5


@dataclasses.dataclass
class Progress:
    """How far a run has come. With the arrays, this is all that a checkpoint holds."""

    step: int = 0
    position: DataPosition = dataclasses.field(default_factory=DataPosition)
    retention: Retention = dataclasses.field(default_factory=Retention)

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "Progress":
        step = manifest["step"]
        return cls(step, DataPosition(manifest["data"], step), Retention.from_manifest(manifest))

    def is_finished(self, config: TrainConfig) -> bool:
        """Whether the run has reached `train.steps`, or has run out of `train.patience`."""
        return self.retention.ends_run(config, self.step)

    def is_at_last_step(self, config: TrainConfig) -> bool:
        """Whether no step follows, because the run is finished or the batches have ended."""
        return self.position.has_ended or self.is_finished(config)


def newest_checkpoint(run_dir: epath.Path) -> Manifest | None:
    """The newest sound manifest as host 0 sees it, without its long lists. All hosts must ask."""
    manifest = pod.on_each(lambda: reader.newest_manifest(run_dir) if pod.is_leader() else None)
    if manifest:
        # The sum tells this checkpoint from another of the same step.
        checksum = sum(facts["checksum"] for facts in manifest["arrays"].values())
        retention = Retention.from_manifest(manifest).to_manifest()
        manifest = {"step": manifest["step"], "checksum": checksum, **retention}
    return pod.gather(manifest)[0]


class Checkpoints:
    """Restores a run's state, decides when to save it, and writes checkpoints and the log.

    The folder may be read at any time. Writing takes `claim`, which keeps other runs out, and then
    `begin`. On a pod, every host must make the same calls. Without a `run_dir`, there is nothing to
    restore, no save is due, and nothing is written.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None,
        program: TrainProgram,
        config: TrainConfig,
        identity: Mapping[str, Any],
    ) -> None:
        self.path = None if run_dir is None else to_path(run_dir)
        self.frozen = FrozenWeights(_frozen_names(program))
        self._program, self._config, self._identity = program, config, identity
        self._directory = run_dir if isinstance(run_dir, RunDirectory) else None
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._corrupt_steps: list[int] = []
        """Checkpoints newer than the restored one, which `begin` moves out of the way."""
        self._seen_without_claim: list[Manifest | None] = []
        """The newest checkpoint at the last `restore`, if another run was free to add one."""
        self._clock_votes: Callable[[], np.ndarray] | None = None

    def claim(self, directory: RunDirectory | None = None) -> None:
        """Claims the folder, or takes over the caller's claim on it."""
        if self.path:
            self._directory = self._directory or directory or RunDirectory(self.path)

    def changed_before_claim(self) -> bool:
        """Whether another run has saved between `restore` and a `claim` that came after it."""
        seen, self._seen_without_claim = self._seen_without_claim, []
        return bool(self.path and seen and seen != [newest_checkpoint(self.path)])

    def restore(self, on_manifest: Callable[[Manifest], None]) -> tuple[State, Manifest] | None:
        """The newest sound state, on the program's mesh, and its manifest.

        `on_manifest` is called before a checkpoint's arrays are read, so that the caller can read
        its data meanwhile. It is called again with an older manifest if the arrays are corrupt.
        """
        if self.path is None:
            return None
        self._seen_without_claim = [] if self._directory else [newest_checkpoint(self.path)]
        self._saved_step, self._corrupt_steps = 0, []
        abstract_state = self._program.abstract_state
        targets = named_leaves(abstract_state)
        if (restored := self._read(self.path, targets, on_manifest)) is None:
            return None
        self._saved_step, self._corrupt_steps = restored.step, restored.corrupt_steps
        logger.info("resuming from the checkpoint of step %d in %s", restored.step, self.path)
        arrays = restored.arrays
        for name in sorted(targets.keys() - arrays.keys()):  # `train.skip_spikes` is new here.
            target = targets[name]
            arrays[name] = jax.numpy.zeros(target.shape, target.dtype, device=target.sharding)
        leaves = [arrays[name] for name in targets]
        return jax.tree.unflatten(jax.tree.structure(abstract_state), leaves), restored.manifest

    def begin(self, step: int) -> None:
        """Readies the folder for the steps after `step`. Until now, it is as it was found."""
        if self._directory:
            keep, trackers = self._config.keep_checkpoints, self._config.trackers
            self._directory.begin(step, self._corrupt_steps, keep, self.frozen, trackers)
        self._corrupt_steps, self._saved_at = [], time.monotonic()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._directory:
            self._directory.log(step, metrics)

    def share_clock(self) -> None:
        """Sends host 0's answer on `train.checkpoint_seconds` to the pod, so all save together.

        Call it before a step: the answer then queues ahead of that step, and need not wait for it.
        """
        if self._config.checkpoint_seconds and jax.process_count() > 1:
            is_time = pod.is_leader() and self._is_time_to_save()
            self._clock_votes = cast_vote([is_time], self._program.mesh)

    def is_due(self, step: int) -> bool:
        config = self._config
        if self._directory is None:
            return False
        if any(
            step % every == 0 for every in (config.checkpoint_every, config.keep_every) if every
        ):
            return True
        return bool(self._clock_votes().any()) if self._clock_votes else self._is_time_to_save()

    def save(self, state: State, progress: Progress) -> None:
        """Starts to write a checkpoint, unless this step has one. `close` waits for it."""
        if self._directory is None or self._saved_step == progress.step:
            return
        retention = progress.retention = progress.retention.at_save(self._config, progress.step)
        notes = {"identity": self._identity, "data": progress.position.to_manifest()}
        notes |= retention.to_manifest()
        self._directory.save(progress.step, self._arrays(state), notes, retention.protects)
        self._saved_step, self._saved_at = progress.step, time.monotonic()

    def save_despite(self, cause: BaseException, state: State, progress: Progress) -> None:
        """Saves after an error, if all hosts are stopping at this step.

        A failure to save is only logged, since raising it would hide the cause.
        """
        step = progress.step
        if not (self._directory and self._directory.can_save) or self._saved_step == step:
            return
        if not pod.all_reach(f"stop/{step}", _STOP_TOGETHER_SECONDS):
            return
        try:
            self.save(state, progress)
            self.close()
        except Exception as error:
            if isinstance(cause, GeneratorExit):  # The caller left its loop, which is no error.
                raise
            logger.warning("step %d could not be saved: %s", step, root_cause(error))
        else:
            logger.info("saved step %d in %s before stopping", step, self.path)

    def set_outcome(self, outcome: Outcome) -> None:
        """What the trackers will be told when the folder is closed."""
        if self._directory:
            self._directory.outcome = outcome

    def advice_after_divergence(self) -> str:
        """Names the checkpoint to go back to. Call it after `close`, on all hosts."""
        if (path := self.path) is None:
            return ""
        advice = pod.on_each(lambda: advice_after_divergence(path) if pod.is_leader() else None)
        return pod.gather(advice)[0]

    def close(self) -> None:
        """Waits for the last checkpoint, then gives the claim up."""
        directory, self._directory = self._directory, None
        if directory:
            directory.close()

    def _read(
        self, path: epath.Path, targets: reader.Targets, on_manifest: Callable[[Manifest], None]
    ) -> Restored | None:
        variables = with_model_prefix(self._program.layout.variables)

        def choose(manifest: Manifest) -> Wanted:
            refuse_changes(path, manifest["identity"], self._identity)
            # `train.skip_spikes` may change on a resume, so either side may lack its history.
            held = manifest["arrays"]
            needed = {n: x for n, x in targets.items() if n in held or not _is_spike_history(n)}
            wanted = Wanted(needed, variables)
            left_over = [x for x in wanted.left_over(manifest) if not _is_spike_history(x.name)]
            misfits = (left_over + wanted.misfits(manifest))[:_MISFITS_SHOWN]
            saved = {misfit.name: _shown(misfit.saved) for misfit in misfits}
            refuse_changes(path, saved, {misfit.name: _shown(misfit.wanted) for misfit in misfits})
            on_manifest(manifest)
            return wanted

        return restore_fitted(
            path, choose, create_frozen=lambda: self._arrays(self._program.initial_state())
        )

    def _arrays(self, state: State) -> Arrays:
        return named_leaves(self._program.per_layer(state))

    def _is_time_to_save(self) -> bool:
        seconds = self._config.checkpoint_seconds
        return seconds is not None and time.monotonic() - self._saved_at >= seconds


def _is_spike_history(name: str) -> bool:
    return name.startswith(f"{SPIKES}.")


def _shown(shape: tuple[int, ...] | None) -> str:
    return "absent" if shape is None else str(shape)


def _frozen_names(program: TrainProgram) -> list[str]:
    """The weights that no optimizer updates, by their names in a checkpoint."""
    trainable = set(program.trainable)
    return [
        MODEL_PREFIX + name
        for name, variable in program.layout.variables.items()
        if name not in trainable
        and not getattr(variable, "sparse", False)
        and (shape := program.layout.shapes[name]).size
        and (isinstance(variable, nnx.Param) or shape.ndim > 1)
        and not isinstance(variable, nnx.RngState)
    ]
