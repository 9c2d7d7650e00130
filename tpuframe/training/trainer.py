"""The training loop."""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from tpuframe.checkpoint.run_directory import RunDirectory
from tpuframe.errors import ConfigError, Preempted, UserError
from tpuframe.parallel import pod
from tpuframe.parallel.memory import MemoryConfig, memory_settings
from tpuframe.parallel.mesh import create_mesh, with_standard_axes
from tpuframe.parallel.tpu_config import TPUConfig
from tpuframe.storage import to_path
from tpuframe.training.config import TrainConfig
from tpuframe.training.monitor import Monitor
from tpuframe.training.prefetch import Prefetcher
from tpuframe.training.program import State, TrainProgram
from tpuframe.training.resume import Best, DataPosition, best_after, restore_state
from tpuframe.training.stop import StopRequest
from tpuframe.training.task import Task
from tpuframe.training.weights import named_leaves

logger = logging.getLogger(__name__)

Evaluate = Callable[["Trainer"], Mapping[str, float]]


class Trainer:
    """Trains a task's model on a mesh. With a `run_dir` it logs, saves and resumes.

    Without `train`, it runs until the batches end. `memory` is for `memory_optimization="custom"`.
    `learning_rate` is the optimizer's schedule, for the log. See `Job` for the last two.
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
    ) -> None:
        tpu = tpu or TPUConfig()
        self._config = train or TrainConfig(steps=None)
        if memory is not None and tpu.memory_optimization != "custom":
            raise ConfigError([("memory", "needs tpu.memory_optimization=custom.")])
        if self._config.profile_steps and run_dir is None:
            raise ConfigError([("train.profile_steps", "needs a run_dir to write the profile to.")])
        self.mesh = create_mesh(tpu) if mesh is None else with_standard_axes(mesh)
        memory = memory_settings(tpu.memory_optimization, memory)
        microbatches = self._config.microbatches
        self._program = TrainProgram(task, optimizer, self.mesh, tpu, memory, microbatches, seed)
        self._path = None if run_dir is None else to_path(run_dir)
        self._learning_rate, self._flops_per_step = learning_rate, flops_per_step
        self._identity = {"seed": seed, **(identity or {})}

        self._state: State | None = None
        self._step = self._saved_step = 0
        self._has_started = False
        self._corrupt_steps: list[int] = []
        self._position = DataPosition()
        self._best: Best | None = None
        self._directory: RunDirectory | None = None
        self._prefetcher: Prefetcher | None = None

    @property
    def step(self) -> int:
        """Steps taken, those before a resume included."""
        self._current_state()
        return self._step

    @property
    def model(self) -> Any:
        """The model with its current weights. The next step reuses their memory, so ask again."""
        return self._program.layout.merge(self._program.per_layer(self._current_state())["model"])

    def start(self) -> None:
        """Claims the run directory and restores its newest sound checkpoint. `steps` calls it."""
        if self._path is None or self._directory is not None:
            return
        with contextlib.ExitStack() as on_failure:
            directory = RunDirectory(self._path)
            on_failure.callback(directory.close)
            if not self._has_started:
                self._load()
            directory.begin(self._step, self._corrupt_steps, self._config.keep_checkpoints)
            on_failure.pop_all()
        self._directory, self._corrupt_steps, self._has_started = directory, [], True

    def close(self) -> None:
        """Waits for the last checkpoint and frees the run directory. `steps` calls it."""
        directory, self._directory = self._directory, None
        if self._prefetcher:
            self._prefetcher.pause()
        if directory:
            directory.close()

    def steps(
        self, batches: Iterable[Any], evaluate: Evaluate | None = None
    ) -> Iterator[dict[str, Any]]:
        """Takes a step for each batch, and yields its metrics.

        They are floats on logging steps, and otherwise device scalars that may not be ready yet.
        `evaluate` adds its metrics, as `eval_*`, every `eval_every` steps and after the last.
        """
        if self._config.keep_best and evaluate is None:
            raise ConfigError([("train.keep_best", "needs evaluation; set data.eval.")])
        with StopRequest(enabled=self._path is not None) as stop, contextlib.closing(self):
            self.start()
            self._current_state()
            if self._prefetcher is None or self._prefetcher.source is not batches:
                self._prefetcher = Prefetcher(batches, self.mesh, self._program.tpu.prefetch_depth)
                if self._path:
                    self._position.align(self._prefetcher)
            try:
                yield from self._loop(self._prefetcher, evaluate, stop)
            except (GeneratorExit, UserError):
                if jax.process_count() == 1:  # On a pod, the other hosts may not be stopping.
                    self._save()
                raise
            self._save()

    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        """The loss and metrics over all of `batches`, each divided once by their total weight."""
        state, losses = self._current_state(), []
        prefetcher = Prefetcher(batches, self.mesh, self._program.tpu.prefetch_depth)
        while not all(ended := pod.gather(prefetcher.at_end())):
            if any(ended):
                raise UserError(
                    "hosts have unequal numbers of eval batches; pad with zero weights."
                )
            losses.append(jax.device_get(self._program.evaluate(state, prefetcher.take())))
        if not sum(loss.weight for loss in losses):
            raise UserError("there is nothing to evaluate: the batches are empty or used up.")
        total, weight, metrics = jax.tree.map(lambda *sums: sum(map(float, sums)), *losses)
        means = {name: x if name == "tokens" else x / weight for name, x in metrics.items()}
        return {"loss": total / weight, **means}

    def _current_state(self) -> State:
        return self._load() if self._state is None else self._state

    def _load(self) -> State:
        self._state = None  # Frees the devices' memory first.
        found = restore_state(self._program, self._path, self._identity) if self._path else None
        if found is None:
            self._state = self._program.initial_state()
            return self._state
        self._state, (step, manifest, _, self._corrupt_steps) = found
        self._step = self._saved_step = step
        self._position = DataPosition(manifest["data"], step)
        self._best = (
            Best(**manifest["best"]) if manifest["best"] and self._config.keep_best else None
        )
        logger.info("resuming from the checkpoint of step %d in %s", step, self._path)
        return self._state

    def _loop(
        self, prefetcher: Prefetcher, evaluate: Evaluate | None, stop: StopRequest
    ) -> Iterator[dict[str, Any]]:
        config = self._config
        monitor = Monitor(self.mesh, self._flops_per_step, config.max_nonfinite_steps)
        with contextlib.ExitStack() as profile:
            while config.steps is None or self._step < config.steps:
                began = time.monotonic()
                batch = prefetcher.take(config.steps and config.steps - self._step)
                if batch is None:
                    return
                monitor.waited_for_input(time.monotonic() - began)
                if self._path and config.profile_steps[:1] == (self._step + 1,):
                    profile.enter_context(jax.profiler.trace(str(self._path / "tensorboard")))
                self._state, metrics = self._program.step(self._current_state(), batch)
                self._step += 1
                if config.profile_steps[1:] == (self._step,):
                    jax.block_until_ready(metrics)
                    profile.close()
                monitor.record(self._step, metrics.pop("tokens"), metrics.pop("streak"))

                began = time.monotonic()
                is_last = self._step == config.steps or prefetcher.at_end()
                monitor.waited_for_input(time.monotonic() - began)
                metrics = self._after_step(metrics, monitor, evaluate, is_last)
                if not is_last and stop.is_due(self._step):
                    self._save()
                    self.close()
                    message = f"stopped at step {self._step} with a checkpoint in {self._path}"
                    raise Preempted(f"{message}; run the same command to resume")
                yield {"step": self._step, **metrics}

    def _after_step(
        self, metrics: dict[str, Any], monitor: Monitor, evaluate: Evaluate | None, is_last: bool
    ) -> dict[str, Any]:
        """Logs, evaluates and saves as they fall due. Only these wait for the device."""
        config, step = self._config, self._step
        skipped = metrics.pop("skipped")
        if is_last or step == 1 or step % config.log_every == 0:
            metrics = {name: float(value) for name, value in jax.device_get(metrics).items()}
            metrics |= monitor.throughput()
            if self._learning_rate:
                metrics["learning_rate"] = float(
                    self._learning_rate(max(step - 1 - int(skipped), 0))
                )  # type: ignore[arg-type]
            self._log(metrics)
            monitor.check_finite()

        evaluates = evaluate is not None and (is_last or step % config.eval_every == 0)
        saves = self._directory is not None and step % config.checkpoint_every == 0
        if not (evaluates or saves):
            return metrics
        # In a streak of bad steps, new checkpoints would only push good ones out.
        saves = monitor.check_finite() and saves
        began = time.monotonic()
        if evaluate and evaluates:
            found = evaluate(self)
            held_out = {f"eval_{name.removeprefix('eval_')}": float(found[name]) for name in found}
            self._log(held_out)
            metrics |= held_out
            if config.keep_best:
                self._best = best_after(self._best, config.keep_best, step, held_out)
        if saves or (self._best and self._best.step == step):
            self._save()
        monitor.exclude(time.monotonic() - began)
        return metrics

    def _log(self, metrics: Mapping[str, float]) -> None:
        if self._directory:
            self._directory.log(self._step, metrics)

    def _save(self) -> None:
        if self._directory is None or self._prefetcher is None or self._saved_step == self._step:
            return
        notes = {
            "identity": self._identity,
            "data": self._position.to_manifest(self._prefetcher),
            "best": self._best and dataclasses.asdict(self._best),
        }
        arrays = named_leaves(self._program.per_layer(self._current_state()))
        self._directory.save(self._step, arrays, notes, self._best.step if self._best else None)
        self._saved_step = self._step
