"""The training loop. Start reading at `Trainer._loop`.

The loop calls these parts, each of which has a file in this folder:

- `TrainProgram` holds the compiled step, and `EarlyCompile` compiles it while the weights are read.
- `LaterCompiles` compiles it for the run's other batch shapes while training goes on.
- `Prefetcher` reads batches ahead and puts them on the mesh.
- `Checkpoints` restores and saves the state and the run's `Progress`, and writes the log.
- `Evaluation` measures held-out metrics and tracks the best of them.
- `Monitor` watches speed and finiteness, and `Profiler` captures a profile.
- `StopRequest` turns a signal into a last checkpoint.

A batch goes from the caller's iterable through `Prefetcher.take` to `TrainProgram.step`, which
differentiates the task's `loss` on it. For text, that is `TextTask.loss`, which asks the objective.
"""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import jax
import optax
from jax.sharding import Mesh

from tpuframe.checkpoint.reader import Manifest
from tpuframe.checkpoint.run_directory import RunDirectory
from tpuframe.checkpoint.trackers import Outcome, require_trackers
from tpuframe.errors import ConfigError, Preempted, RunError, UserError
from tpuframe.parallel.memory import MemoryConfig, memory_settings
from tpuframe.parallel.mesh import create_mesh, with_standard_axes
from tpuframe.parallel.sharding import AxisRules
from tpuframe.parallel.tpu_config import TPUConfig
from tpuframe.training.checkpoints import Checkpoints, Progress
from tpuframe.training.config import TrainConfig
from tpuframe.training.evaluation import Evaluation
from tpuframe.training.gradients import added, means
from tpuframe.training.monitor import Monitor, Profiler
from tpuframe.training.prefetch import Prefetcher
from tpuframe.training.program import State, TrainProgram
from tpuframe.training.retention import watched
from tpuframe.training.startup import EarlyCompile, LaterCompiles, Stopwatch
from tpuframe.training.stop import StopRequest
from tpuframe.training.task import Loss, Task

logger = logging.getLogger(__name__)

Evaluate = Callable[["Trainer"], Mapping[str, float]]
Metrics = dict[str, Any]
"""Scalars by name: floats on logging steps, and otherwise arrays that are still on the device."""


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
        microbatches, spike_sigmas = self._config.microbatches, self._config.spike_limit
        self._program = TrainProgram(
            task, optimizer, self.mesh, tpu, memory, microbatches, seed, axis_rules, spike_sigmas
        )
        identity = {"seed": seed, **(identity or {})}
        self._checkpoints = Checkpoints(run_dir, self._program, self._config, identity)
        self._compile = EarlyCompile(self._program)
        self._later_compiles = LaterCompiles(self._program)
        self._learning_rate, self._flops_per_step = learning_rate, flops_per_step
        self.stopwatch = Stopwatch()
        """Where the time to the first step went."""
        self._state: State | None = None
        """None until something needs it. `_load` sets it together with `_progress`."""
        self._progress = Progress()
        self._prefetcher: Prefetcher | None = None
        """Kept between calls of `steps`, since it may hold batches that it has read ahead."""

    @property
    def step(self) -> int:
        """Steps taken, those before a resume included."""
        self._current_state()
        return self._progress.step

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
        return self._progress.is_finished(self._config)

    def start(self, claimed: RunDirectory | None = None) -> None:
        """Claims the run directory and restores its newest sound checkpoint, as `steps` would.

        `claimed` hands over a claim on that directory which the caller has made.
        """
        if self._checkpoints.path:
            self._start(None, claimed)

    def close(self) -> None:
        """Waits for the last checkpoint and frees the run directory. `steps` calls it."""
        if self._prefetcher:
            self._prefetcher.pause()
        self._compile.abandon()  # Both may yet write to the compilation cache.
        self._later_compiles.abandon()
        self._checkpoints.close()

    def steps(
        self, batches: Iterable[Any], evaluate: Evaluate | None = None, test: Evaluate | None = None
    ) -> Generator[Metrics, None, None]:
        """Takes a step for each batch, and yields its metrics.

        They are floats on logging steps, and otherwise device scalars that may not be ready yet.
        `evaluate` adds its metrics, as `eval_*`, every `eval_every` steps and after the last.
        `test` adds its own, as `test_*`, after the last only.
        """
        checkpoints = self._checkpoints
        evaluation = Evaluation(
            self._config,
            functools.partial(evaluate, self) if evaluate else None,
            functools.partial(test, self) if test else None,
            checkpoints.log,
        )
        with StopRequest(enabled=checkpoints.path is not None) as stop, contextlib.closing(self):
            if self._prefetcher is None or self._prefetcher.source is not batches:
                self._prefetcher = Prefetcher(batches, self.mesh, self._program.tpu.prefetch_depth)
            self._start(self._prefetcher)
            checkpoints.set_outcome("failed")  # Until it ends in some other way.
            monitor = Monitor(self.mesh, self._flops_per_step, self._config.max_nonfinite_steps)
            try:
                yield from self._loop(self._prefetcher, monitor, evaluation, stop)
            except BaseException as cause:
                self._end_early(cause, monitor)
                raise
            self._save()
            checkpoints.set_outcome("finished")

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

    def _loop(
        self, prefetcher: Prefetcher, monitor: Monitor, evaluation: Evaluation, stop: StopRequest
    ) -> Iterator[Metrics]:
        """The host runs ahead of the devices. It waits for them only to log, evaluate or save."""
        config = self._config
        with contextlib.closing(Profiler(config.profile_steps, self._checkpoints.path)) as profiler:
            for batch in self._remaining_batches(prefetcher, monitor):
                step = self._progress.step + 1
                profiler.before_step(step)
                metrics = self._take_step(batch, prefetcher)
                profiler.after_step(step, metrics)
                is_spike = metrics.pop("is_spike", False)
                monitor.record(step, metrics.pop("tokens"), metrics.pop("streak"), is_spike)
                self.stopwatch.stop_when_ready(metrics)

                # Looks ahead, since the last step is always logged, evaluated and saved.
                self._progress.position.has_ended = step != config.steps and prefetcher.at_end()
                monitor.waited_for_input(prefetcher.seconds_waited())

                metrics = self._log_if_due(metrics, monitor, evaluation)
                metrics |= self._evaluate_and_save_if_due(monitor, evaluation)
                if not self._progress.is_at_last_step(config) and stop.is_due(step):
                    self._stop_with_checkpoint()
                yield {"step": step, **metrics}

    def _remaining_batches(self, prefetcher: Prefetcher, monitor: Monitor) -> Iterator[Any]:
        """Until the run is finished or the batches end. No file changes unless there is one."""
        config, is_first = self._config, True
        while not self._progress.is_finished(config):
            steps_left = config.steps and config.steps - self._progress.step
            batch = prefetcher.take(steps_left)
            if batch is None:
                return
            monitor.waited_for_input(prefetcher.seconds_waited())
            if is_first:
                self._before_first_step()
            self._later_compiles.wait_for(batch)
            yield batch
            if is_first:  # Not sooner, or these would slow the first step down.
                shapes = prefetcher.later_shapes(self._progress.step, config.steps)
                self._later_compiles.start(shapes)
                is_first = False

    def _take_step(self, batch: Any, prefetcher: Prefetcher) -> Metrics:
        self._checkpoints.share_clock()
        self._state, metrics = self._program.step(self._current_state(), batch)
        self._progress.step += 1
        if self._checkpoints.path:
            self._progress.position.advance(prefetcher, self._progress.step)
        return metrics

    def _log_if_due(self, metrics: Metrics, monitor: Monitor, evaluation: Evaluation) -> Metrics:
        """On a logging step, the metrics as floats, with the throughput and the learning rate."""
        config, progress, step = self._config, self._progress, self._progress.step
        skipped = metrics.pop("skipped")
        may_be_last = progress.is_at_last_step(config) or evaluation.may_end_run(progress)
        if not (may_be_last or step == 1 or step % config.log_every == 0):
            return metrics
        metrics = {name: float(value) for name, value in jax.device_get(metrics).items()}
        metrics |= monitor.throughput()
        if self._learning_rate:
            rate: Any = self._learning_rate(max(step - 1 - int(skipped), 0))
            metrics["learning_rate"] = float(rate)
        self._checkpoints.log(step, metrics)
        monitor.check_finite()
        return metrics

    def _evaluate_and_save_if_due(self, monitor: Monitor, evaluation: Evaluation) -> Metrics:
        progress = self._progress
        saves = self._checkpoints.is_due(progress.step)
        if not (saves or evaluation.is_due(progress) or progress.is_at_last_step(self._config)):
            return {}
        # In a streak of bad steps, new checkpoints would only push good ones out.
        saves = monitor.check_finite() and saves
        with monitor.paused():
            metrics = evaluation.run_if_due(progress)
            if saves or progress.retention.is_best(progress.step):
                self._save()
        return metrics

    def _save(self) -> None:
        self._checkpoints.save(self._current_state(), self._progress)

    def _end_early(self, cause: BaseException, monitor: Monitor) -> None:
        """Saves the run if it is sound. If it has diverged, raises with advice instead."""
        checkpoints = self._checkpoints
        checkpoints.set_outcome(self._outcome_of(cause))
        if monitor.has_diverged:
            self.close()
            raise RunError(f"{cause}\n{checkpoints.advice_after_divergence()}".strip()) from None
        if isinstance(cause, Exception | GeneratorExit):
            checkpoints.save_despite(cause, self._current_state(), self._progress)

    def _outcome_of(self, cause: BaseException) -> Outcome:
        if isinstance(cause, GeneratorExit):  # The caller has left its loop.
            is_done = self._config.steps is None or self._progress.is_at_last_step(self._config)
            return "finished" if is_done else "killed"
        return "failed" if isinstance(cause, Exception) else "killed"

    def _stop_with_checkpoint(self) -> NoReturn:
        self._save()
        self._checkpoints.set_outcome("killed")
        self.close()
        message = f"stopped at step {self.step} with a checkpoint in {self._checkpoints.path}"
        raise Preempted(f"{message}; run the same command to resume")

    def _start(self, prefetcher: Prefetcher | None, claimed: RunDirectory | None = None) -> None:
        """Claims the run directory, and brings the state and the batches to where the run is."""
        self._checkpoints.claim(claimed)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            if self._checkpoints.changed_before_claim() or self._state is None:
                self._load(prefetcher)
            self._read_ahead(prefetcher)
            on_failure.pop_all()

    def _current_state(self) -> State:
        return self._load(None) if self._state is None else self._state

    def _load(self, prefetcher: Prefetcher | None) -> State:
        """Restores or creates the state. Meanwhile the first batch is read, and its step built."""

        def on_manifest(manifest: Manifest) -> None:
            self._progress = Progress.from_manifest(manifest)
            # This checkpoint may yet prove corrupt, so the batches move only if they can move back.
            if prefetcher and self._progress.position.can_seek(prefetcher):
                self._read_ahead(prefetcher)

        self._state, self._progress = None, Progress()  # Frees the devices' memory first.
        with self.stopwatch.phase("weights"):
            state, manifest = self._checkpoints.restore(on_manifest) or (None, {})
            self._checkpoints.frozen.record = manifest.get("frozen")
            if state is None:
                self._read_ahead(prefetcher)
                state = self._program.initial_state()
        self._state = state
        return state

    def _read_ahead(self, prefetcher: Prefetcher | None) -> None:
        """Skips the batches already trained on, and starts to compile the step for the next."""
        if prefetcher is None or self._progress.is_finished(self._config):
            return
        if self._checkpoints.path:
            self._progress.position.align(prefetcher)
        self._compile.start(prefetcher, self.stopwatch)

    def _before_first_step(self) -> None:
        """Runs once in each call of `steps`, when its first batch has arrived."""
        is_first_call = not self._compile.is_finished
        self._compile.finish(self.stopwatch)
        with self.stopwatch.phase("logs"):
            self._checkpoints.begin(self._progress.step)
        if is_first_call and (best := watched(self._config)):
            metric, mode = best
            word = "lowest" if mode == "min" else "highest"
            logger.info("the best step has the %s %s (train.keep_best_mode)", word, metric)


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
