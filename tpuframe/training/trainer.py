"""The training loop."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from tpuframe.checkpoint.frozen import FrozenWeights
from tpuframe.checkpoint.reader import Manifest
from tpuframe.checkpoint.run_directory import RunDirectory
from tpuframe.checkpoint.trackers import require_trackers
from tpuframe.checkpoint.write_errors import root_cause
from tpuframe.errors import ConfigError, Preempted, UserError
from tpuframe.parallel import pod
from tpuframe.parallel.memory import MemoryConfig, memory_settings
from tpuframe.parallel.mesh import create_mesh, with_standard_axes
from tpuframe.parallel.sharding import AxisRules
from tpuframe.parallel.tpu_config import TPUConfig
from tpuframe.parallel.votes import cast_vote
from tpuframe.storage import to_path
from tpuframe.training.config import TrainConfig
from tpuframe.training.gradients import added, means
from tpuframe.training.monitor import Monitor
from tpuframe.training.position import DataPosition
from tpuframe.training.prefetch import Prefetcher
from tpuframe.training.program import State, TrainProgram
from tpuframe.training.resume import frozen_names, restore_state
from tpuframe.training.retention import Retention, watched
from tpuframe.training.startup import EarlyCompile, Stopwatch
from tpuframe.training.stop import StopRequest
from tpuframe.training.task import Loss, Task
from tpuframe.training.weights import named_leaves

logger = logging.getLogger(__name__)

Evaluate = Callable[["Trainer"], Mapping[str, float]]

# How long a host that meets an error waits to learn whether all have, so that they can save.
_STOP_TOGETHER_SECONDS = 15


class Trainer:
    """Trains a task's model on a mesh. With a `run_dir` it logs, saves and resumes.

    Without `train`, it runs until the batches end. `memory` is for `memory_optimization="custom"`.
    `learning_rate` is the optimizer's schedule, for the log. See `Job` for `identity` and
    `flops_per_step`. `axis_rules` maps logical axes of the model's own onto the mesh.
    """

    def __init__(
        self,
        task: Task,
        optimizer: optax.GradientTransformation,
        tpu: TPUConfig | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        train: TrainConfig | None = None,
        mesh: Mesh | None = None,
        memory: MemoryConfig | None = None,
        seed: int = 0,
        learning_rate: optax.Schedule | None = None,
        identity: Mapping[str, Any] | None = None,
        flops_per_step: float | None = None,
        axis_rules: AxisRules | None = None,
    ) -> None:
        tpu = tpu or TPUConfig()
        self._config = train or TrainConfig(steps=None)
        if memory is not None and tpu.memory_optimization != "custom":
            raise ConfigError([("memory", "needs tpu.memory_optimization=custom.")])
        _check(self._config, has_run_dir=run_dir is not None)
        self.mesh = create_mesh(tpu) if mesh is None else with_standard_axes(mesh)
        memory = memory_settings(tpu.memory_optimization, memory)
        microbatches = self._config.microbatches
        self._program = TrainProgram(
            task, optimizer, self.mesh, tpu, memory, microbatches, seed, axis_rules=axis_rules
        )
        self._path = None if run_dir is None else to_path(run_dir)
        self._learning_rate, self._flops_per_step = learning_rate, flops_per_step
        self._identity = {"seed": seed, **(identity or {})}

        self.stopwatch = Stopwatch()
        """Where the time to the first step went."""
        self._state: State | None = None
        self._step = self._saved_step = 0
        self._saved_at = time.monotonic()
        self._has_started = False
        self._corrupt_steps: list[int] = []
        self._position = DataPosition()
        self._retention = Retention()
        self._frozen = FrozenWeights(frozen_names(self._program))
        self._directory = run_dir if isinstance(run_dir, RunDirectory) else None
        self._prefetcher: Prefetcher | None = None
        self._is_aligned = self._has_stepped = False
        self._compile: EarlyCompile | None = None
        self._clock_votes: Callable[[], np.ndarray] | None = None

    @property
    def step(self) -> int:
        """Steps taken, those before a resume included."""
        self._current_state()
        return self._step

    @property
    def model(self) -> Any:
        """The model with its current weights. The next step reuses their memory, so ask again."""
        return self._program.layout.merge(self._program.per_layer(self._current_state())["model"])

    @property
    def optimizer_state(self) -> optax.OptState:
        """optax's state, over a dict of the trainable weights by name. Ask again after a step."""
        return self._program.per_layer(self._current_state())["optimizer"]

    @property
    def is_finished(self) -> bool:
        """Whether the run has reached `train.steps`, or has run out of `train.patience`."""
        self._current_state()
        return self._is_finished()

    def start(self) -> None:
        """Claims the run directory and restores its newest sound checkpoint. `steps` calls it."""
        self._start(None)

    def _continue_in(self, directory: RunDirectory) -> None:
        """Takes up the claim on a folder that has not changed since the state was read from it."""
        self._directory, self._has_started = directory, True

    def close(self) -> None:
        """Waits for the last checkpoint and frees the run directory. `steps` calls it."""
        directory, self._directory = self._directory, None
        if self._prefetcher:
            self._prefetcher.pause()
        if self._compile:
            self._compile.wait()  # It may yet write to the compilation cache.
            self._compile = None
        if directory:
            directory.close()

    def steps(
        self, batches: Iterable[Any], evaluate: Evaluate | None = None, test: Evaluate | None = None
    ) -> Generator[dict[str, Any], None, None]:
        """Takes a step for each batch, and yields its metrics.

        They are floats on logging steps, and otherwise device scalars that may not be ready yet.
        `evaluate` adds its metrics, as `eval_*`, every `eval_every` steps and after the last.
        `test` adds its own, as `test_*`, after the last only.
        """
        if self._config.watched_metric and evaluate is None:
            raise ConfigError([(self._config.watching_key, "needs evaluation; set data.eval.")])
        with StopRequest(enabled=self._path is not None) as stop, contextlib.closing(self):
            prefetcher = self._prefetcher
            if prefetcher is None or prefetcher.source is not batches:
                prefetcher = Prefetcher(batches, self.mesh, self._program.tpu.prefetch_depth)
                self._prefetcher, self._is_aligned = prefetcher, False
            self._start(prefetcher)
            self._align(prefetcher)
            self._current_state()
            monitor = Monitor(self.mesh, self._flops_per_step, self._config.max_nonfinite_steps)
            try:
                yield from self._loop(prefetcher, monitor, stop, evaluate, test)
            except (Exception, GeneratorExit) as cause:
                if not monitor.has_diverged:
                    self._save_despite(cause)
                raise
            self._save()

    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        """The loss and metrics over all of `batches`, each divided once by their total weight."""
        return means(self.loss_sums(batches))

    def loss_sums(self, batches: Iterable[Any]) -> Loss:
        """The task's `Loss` without dropout, added up over all of `batches`."""
        state, losses = self._current_state(), []
        prefetcher = Prefetcher(batches, self.mesh, self._program.tpu.prefetch_depth, is_eval=True)
        try:
            while (batch := prefetcher.take()) is not None:
                losses.append(jax.device_get(self._program.evaluate(state, batch)))
        finally:
            prefetcher.pause()
        if not sum(loss.weight for loss in losses):
            raise UserError("there is nothing to evaluate: the batches are empty or used up.")
        return added(losses)

    def _is_finished(self) -> bool:
        return self._retention.ends_run(self._config, self._step)

    def _start(self, prefetcher: Prefetcher | None) -> None:
        if self._path is None:
            return
        self._directory = self._directory or RunDirectory(self._path)
        if not self._has_started:
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self.close)
                self._load(prefetcher)
                on_failure.pop_all()
        self._has_started = True

    def _current_state(self) -> State:
        return self._load(None) if self._state is None else self._state

    def _load(self, prefetcher: Prefetcher | None) -> State:
        """Restores or creates the state. Meanwhile the first batch is read, and its step built."""

        def adopt(manifest: Manifest) -> None:
            self._step = self._saved_step = manifest["step"]
            self._position = DataPosition(manifest["data"], self._step)
            self._retention, self._is_aligned = Retention.from_manifest(manifest), False
            if prefetcher and self._position.is_certainly_in(prefetcher):
                self._align(prefetcher)

        self._state = None  # Frees the devices' memory first.
        with self.stopwatch.phase("weights"):
            found = self._path and restore_state(self._program, self._path, self._identity, adopt)
            if found:
                self._state, restored = found
                self._corrupt_steps = restored.corrupt_steps
                self._frozen.record = restored.manifest.get("frozen")
                logger.info("resuming from the checkpoint of step %d in %s", self._step, self._path)
                return self._state
            if prefetcher:
                self._align(prefetcher)
            self._state = self._program.initial_state()
            return self._state

    def _align(self, prefetcher: Prefetcher) -> None:
        if self._is_aligned or self._is_finished():
            return
        if self._path:
            self._position.align(prefetcher)
        self._is_aligned = True
        if not (self._has_stepped or self._compile):
            self._compile = EarlyCompile(self._program, prefetcher.next_shapes(), self.stopwatch)

    def _before_first_step(self) -> None:
        """Of each call of `steps`. Until here, the run directory is as it was found."""
        config = self._config
        if self._compile:
            self._compile.finish()
        if self._directory:
            corrupt_steps, keep = self._corrupt_steps, config.keep_checkpoints
            with self.stopwatch.phase("logs"):
                self._directory.begin(
                    self._step, corrupt_steps, keep, self._frozen, config.trackers
                )
        if not self._has_stepped and (best := watched(config)):
            word = {"min": "lowest", "max": "highest"}[best[1]]
            logger.info("the best step has the %s %s (train.keep_best_mode)", word, best[0])
        self._corrupt_steps, self._has_stepped, self._saved_at = [], True, time.monotonic()

    def _loop(
        self,
        prefetcher: Prefetcher,
        monitor: Monitor,
        stop: StopRequest,
        evaluate: Evaluate | None,
        test: Evaluate | None,
    ) -> Iterator[dict[str, Any]]:
        config, first_step = self._config, self._step
        with contextlib.ExitStack() as profile:
            while not self._is_finished():
                batch = prefetcher.take(config.steps and config.steps - self._step)
                if batch is None:
                    return
                monitor.waited_for_input(prefetcher.seconds_waited())
                if self._step == first_step:
                    self._before_first_step()
                if self._path and config.profile_steps[:1] == (self._step + 1,):
                    profile.enter_context(jax.profiler.trace(str(self._path / "tensorboard")))
                self._vote_on_clock()
                self._state, metrics = self._program.step(self._current_state(), batch)
                self._step += 1
                if self._path:
                    self._position.advance(prefetcher, self._step)
                if config.profile_steps[1:] == (self._step,):
                    jax.block_until_ready(metrics)
                    profile.close()
                monitor.record(self._step, metrics.pop("tokens"), metrics.pop("streak"))
                if self._step == first_step + 1 and self.stopwatch.is_running:
                    jax.block_until_ready(metrics)
                    self.stopwatch.stop()

                self._position.has_ended = self._step != config.steps and prefetcher.at_end()
                monitor.waited_for_input(prefetcher.seconds_waited())
                metrics = self._after_step(metrics, monitor, evaluate, test)
                if not self._is_last_step() and stop.is_due(self._step):
                    self._save()
                    self.close()
                    message = f"stopped at step {self._step} with a checkpoint in {self._path}"
                    raise Preempted(f"{message}; run the same command to resume")
                yield {"step": self._step, **metrics}

    def _is_last_step(self) -> bool:
        return self._position.has_ended or self._is_finished()

    def _after_step(
        self,
        metrics: dict[str, Any],
        monitor: Monitor,
        evaluate: Evaluate | None,
        test: Evaluate | None,
    ) -> dict[str, Any]:
        """Logs, evaluates and saves as they fall due. Only these wait for the device."""
        config, step, is_last = self._config, self._step, self._is_last_step()
        evaluates = evaluate is not None and (is_last or step % config.eval_every == 0)
        skipped = metrics.pop("skipped")
        may_be_last = is_last or (evaluates and config.patience)
        if may_be_last or step == 1 or step % config.log_every == 0:
            metrics = {name: float(value) for name, value in jax.device_get(metrics).items()}
            metrics |= monitor.throughput()
            if self._learning_rate:
                rate: Any = self._learning_rate(max(step - 1 - int(skipped), 0))
                metrics["learning_rate"] = float(rate)
            self._log(metrics)
            monitor.check_finite()

        saves = self._directory is not None and self._is_save_due()
        if not (evaluates or saves or is_last):
            return metrics
        # In a streak of bad steps, new checkpoints would only push good ones out.
        saves = monitor.check_finite() and saves
        began = time.monotonic()
        if evaluate and evaluates:
            metrics |= (held_out := self._held_out("eval_", evaluate))
            if config.watched_metric:
                agreed = pod.gather(held_out)[0]  # Or hosts might differ on whether to save.
                self._retention = self._retention.after_evaluation(config, step, agreed)
        if self._retention.is_out_of_patience(config):
            best = f"; the best is step {b.step}" if (b := self._retention.best) else ""
            logger.info("stopping early: no new best in %d evaluation(s)%s", config.patience, best)
        if test and self._is_last_step():
            metrics |= self._held_out("test_", test)
        if saves or self._retention.is_best(step):
            self._save()
        monitor.exclude(time.monotonic() - began)
        return metrics

    def _held_out(self, prefix: str, evaluate: Evaluate) -> dict[str, float]:
        metrics = {prefix + key.removeprefix(prefix): float(x) for key, x in evaluate(self).items()}
        self._log(metrics)
        return metrics

    def _is_save_due(self) -> bool:
        config = self._config
        if any(self._step % n == 0 for n in (config.checkpoint_every, config.keep_every) if n):
            return True
        return bool(self._clock_votes().any()) if self._clock_votes else self._is_time_to_save()

    def _is_time_to_save(self) -> bool:
        seconds = self._config.checkpoint_seconds
        return seconds is not None and time.monotonic() - self._saved_at >= seconds

    def _vote_on_clock(self) -> None:
        """A pod goes by host 0's clock. The vote queues before the step, so it need not wait."""
        if self._config.checkpoint_seconds and jax.process_count() > 1:
            self._clock_votes = cast_vote([pod.is_leader() and self._is_time_to_save()], self.mesh)

    def _log(self, metrics: Mapping[str, float]) -> None:
        if self._directory:
            self._directory.log(self._step, metrics)

    def _save(self) -> None:
        if self._directory is None or self._saved_step == self._step:
            return
        kept = self._retention = self._retention.at_save(self._config, self._step)
        notes = {"identity": self._identity, "data": self._position.to_manifest()}
        arrays = named_leaves(self._program.per_layer(self._current_state()))
        self._directory.save(self._step, arrays, notes | kept.to_manifest(), kept.protects)
        self._saved_step, self._saved_at = self._step, time.monotonic()

    def _save_despite(self, cause: BaseException) -> None:
        """Saves if all hosts are stopping at this step. A failure to must not hide the cause."""
        if not (self._directory and self._directory.can_save) or self._saved_step == self._step:
            return
        if not pod.all_reach(f"stop/{self._step}", _STOP_TOGETHER_SECONDS):
            return
        try:
            self._save()
            self.close()
        except Exception as error:
            if isinstance(cause, GeneratorExit):
                raise
            logger.warning("step %d could not be saved: %s", self._step, root_cause(error))
        else:
            logger.info("saved step %d in %s before stopping", self._step, self._path)


def _check(config: TrainConfig, has_run_dir: bool) -> None:
    problems = [
        (f"train.{key}", "needs a run_dir to write to.")
        for key in ("profile_steps", "trackers", "checkpoint_seconds", "keep_every")
        if getattr(config, key) and not has_run_dir
    ]
    if config.epochs:
        problems.append(("train.epochs", "is for `tpuframe train`; here, call steps for each."))
    if problems:
        raise ConfigError(problems)
    require_trackers(config.trackers)
