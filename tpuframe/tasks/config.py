"""The sections that every run's config has."""

import abc
import contextlib
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh
from pydantic import Field

from tpuframe.config import Problem, Section
from tpuframe.errors import ConfigError, UserError
from tpuframe.file_jobs.job import FileJob
from tpuframe.generation.lowering import DecodeInputs
from tpuframe.parallel.chips import Chip
from tpuframe.parallel.memory import MemoryConfig, Work, memory_settings
from tpuframe.parallel.mesh import arrange_mesh, one_device_mesh
from tpuframe.parallel.mesh_config import (
    MeshConfig,
    Workload,
    uneven_splits,
)
from tpuframe.parallel.readers import row_reader
from tpuframe.parallel.tpu_config import TPUConfig
from tpuframe.tasks.resolution import Hardware, Reading, least_split_mesh, resolve
from tpuframe.training.config import TrainConfig
from tpuframe.training.job import Job, JobContext
from tpuframe.training.optimizer import OptimizerConfig
from tpuframe.training.task import Task
from tpuframe.training.weights import named_leaves

Seed = Annotated[int, Field(ge=0, lt=2**32, description="a whole number from 0 to 2**32 - 1")]


class StepInputs(NamedTuple):
    """Enough to compile a step."""

    task: Task
    batch: Any
    """A `ShapeDtypeStruct` for each array of a global batch."""
    attention: str | None = None
    tokens_per_step: int | None = None
    flops_per_step: float | None = None


class StepShape(NamedTuple):
    """One of several shapes that the batches of a run take."""

    inputs: StepInputs
    share: float
    """The share of the steps that are expected to take it."""
    description: str


class NamedPath(NamedTuple):
    """A key whose value may name files of this machine: a path, or a list of them."""

    key: str
    value: Any
    is_data: bool = False
    """Otherwise a name that is no file may still mean something, such as a hub model."""
    is_model: bool = False
    """Its weights' headers are checked before a launch, and an adapter's base travels with it."""


def rows_of(batches: Iterable[Any]) -> Iterator[dict[str, np.ndarray]]:
    """Each row of each batch, as its arrays by name. An array of another length comes whole."""
    for batch in batches:
        arrays = {name or "batch": np.asarray(x) for name, x in named_leaves(batch).items()}
        count = statistics.mode(len(x) for x in arrays.values() if x.ndim)
        for row in range(count):
            yield {name: x[row] if x.shape[:1] == (count,) else x for name, x in arrays.items()}


class TrainedModel:
    """What the commands that take a MODEL do with it. A task overrides those that it offers."""

    def evaluate(self, file: str) -> tuple[dict[str, float], str]:
        """The metrics on a data file, and any samples to show."""
        raise self._not_offered("eval")

    def generate(
        self,
        texts: Sequence[str],
        file: str | None,
        n_best: int | None = None,
        *,
        with_ids: bool = False,
        allowed: str | None = None,
    ) -> FileJob:
        """`allowed` names a file whose lines are the only outputs that may be written."""
        raise self._not_offered("generate")

    def score(self, file: str, choices: Sequence[str] = ()) -> FileJob:
        raise self._not_offered("score")

    def embed(self, file: str, pool: str | None = None, prompt: str | None = None) -> FileJob:
        raise self._not_offered("embed")

    def search(
        self, corpus: str, queries: str, candidates: str | None, top: int | None, out: str | None
    ) -> FileJob:
        raise self._not_offered("search")

    def predict(self, file: str, top: int | None = None, *, events: str | None = None) -> FileJob:
        raise self._not_offered("predict")

    def export(self, out_dir: str, *, dtype: str = "float32", adapter: bool = False) -> None:
        raise self._not_offered("export")

    def _not_offered(self, command: str) -> UserError:
        offered = ", ".join(
            "eval" if name == "evaluate" else name
            for name, method in vars(TrainedModel).items()
            if not name.startswith("_") and getattr(type(self), name) is not method
        )
        return UserError(f"`tpuframe {command}` does not apply to this model; it takes {offered}.")


@dataclasses.dataclass(frozen=True)
class RunConfig(Section, abc.ABC):
    """Each kind of task extends this with sections of its own, and says how to build its job."""

    run_dir: str = "runs/default"
    seed: Seed = 0
    task: str = "t5"
    tpu: TPUConfig = dataclasses.field(default_factory=TPUConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    memory: MemoryConfig | None = None
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)

    @abc.abstractmethod
    def job(self, context: JobContext) -> Job:
        """Opens the data and describes the model."""

    def steps_per_epoch(self, context: JobContext) -> float | None:
        """The steps in one pass over the training data, unrounded, for `train.epochs`.

        Every host asks, before `job`, and must get the same. None leaves it to the `Job`.
        """
        return None

    def prepare(self, out_dir: str, on_progress: Callable[[Mapping[str, int]], None]) -> str:
        """Tokenises the training data once, and says how to train on the result."""
        raise ConfigError([("task", f"{self.task} has no text to tokenise.")])

    def preview(self, rows: int) -> Iterator[str]:
        """What `tpuframe data` prints. By default, the arrays of the first rows, as they are."""
        config = resolve(self, Reading.EVERYTHING)
        mesh = one_device_mesh(jax.local_devices(backend="cpu")[0])
        batches = config.job(config.context(mesh, config.preview_batch_size)).batches
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(getattr(batches, "close", lambda: None))
            for number, row in enumerate(itertools.islice(rows_of(batches), rows), start=1):
                lines = (f"    {name}: {x}" for name, x in row.items())
                yield "\n".join([f"\nrow {number}", *lines])

    @property
    def preview_batch_size(self) -> int:
        """The global batch size on the slice that `tpu` names, or else on one core."""
        cores = (self.tpu.cores_per_slice or 1) * self.tpu.num_slices
        return self.train.global_batch_size or self.tpu.batch_size_per_core * cores

    def named_paths(self) -> Iterator[NamedPath]:
        """What `launch` may have to ship."""
        return iter(())

    def corrections(self) -> Iterator[str]:
        """The faults by which an earlier release read other training records than this one does."""
        return iter(())

    def named_modules(self) -> Iterator[tuple[str, str]]:
        """Each key that names Python code, and its module."""
        return self.optimizer.named_modules()

    def named_extras(self) -> Iterator[str]:
        """The extras of tpuframe that the run needs, which `launch` installs on the hosts."""
        return iter(self.train.trackers)

    def check_without_data(self) -> None:
        """Raises what `train` would for the model and the tokenizer. `plan` and `config` ask."""

    def workload(self) -> Workload:
        """What `auto` mesh axes are chosen from. It must not touch the network or a device."""
        return Workload()

    def row_work(self, memory: MemoryConfig, tensor: int, chip: Chip) -> Work | None:
        """What a row costs, if arithmetic can tell. A task that says also obeys `memory.remat`."""
        return None

    def state_advice(self, optimizer_size: str | None, has_tables: bool) -> Iterator[str]:
        """How to shrink the state. The optimizer's size is given if dropping it would matter."""
        if optimizer_size and self.optimizer.name == "adamw" and not has_tables:
            yield f"Set optimizer.name=adafactor, which frees nearly {optimizer_size}."

    def filled_in(self, reading: Reading) -> Self:
        """The task's part of `resolve`: writes out the derived values of its own sections."""
        return self

    def step_inputs(self, context: JobContext) -> StepInputs:
        """By default, this opens the data to see the shape of a batch."""
        job = self.job(context)
        batch = jax.tree.map(np.asarray, next(iter(job.batches)))
        shapes = jax.eval_shape(lambda arrays: arrays, batch)
        return StepInputs(job.task, shapes, flops_per_step=job.flops_per_step)

    def decode_inputs(self, devices: Sequence[jax.Device]) -> DecodeInputs:
        """What `tpuframe generate` would decode with on `devices`, which need not be there."""
        raise ConfigError([("task", f"{self.task} generates no text; drop --generate.")])

    def step_shapes(self, context: JobContext) -> Sequence[StepShape]:
        """Empty if all steps have the shape of `step_inputs`, the largest. It may read the data."""
        return ()

    def context(self, mesh: Mesh, global_batch_size: int) -> JobContext:
        return JobContext(mesh, global_batch_size, self.seed, *row_reader(mesh))

    def placed_on(self, devices: Sequence[jax.Device]) -> tuple[Self, Mesh, int]:
        """The config as resolved for `devices`, its mesh over them, and its global batch size."""
        config = resolve(self, Reading.MODEL, Hardware.of(devices, self.tpu))
        mesh = arrange_mesh(config.tpu, config.mesh, devices)
        return config, mesh, config.train.global_batch_size or 0

    # These four remain for users' programs. tpuframe itself calls `resolve`.

    def resolved(self) -> Self:
        return resolve(self, Reading.NOTHING)

    def with_sources_read(self) -> Self:
        return resolve(self, Reading.MODEL)

    def for_training(self) -> Self:
        return resolve(self, Reading.EVERYTHING)

    def placed(self, devices: int, chip: Chip | None, hbm_bytes: int | None = None) -> Self:
        return resolve(self, Reading.NOTHING, Hardware(devices, chip, hbm_bytes))

    @property
    def memory_settings(self) -> MemoryConfig:
        return memory_settings(self.tpu.memory_optimization, self.memory)

    def checks(self) -> list[Iterator[Problem]]:
        return [
            self.problems(),
            self._run_dir_problems(),
            self._pod_problems(),
            self._memory_problems(),
            self._schedule_problems(),
            self._mesh_problems(),
        ]

    def _run_dir_problems(self) -> Iterator[Problem]:
        if not self.run_dir.strip() or "://" in self.run_dir.removeprefix("gs://"):
            yield "run_dir", f"expected a local folder or a gs:// path, got {self.run_dir!r}."

    def _pod_problems(self) -> Iterator[Problem]:
        tpu = self.tpu
        if tpu.is_multi_host and not (tpu.enable_pod_coordination or tpu.simulate):
            hosts = tpu.hosts_per_slice * tpu.num_slices
            yield "tpu.enable_pod_coordination", f"this run spans {hosts} hosts; set it to true."

    def _memory_problems(self) -> Iterator[Problem]:
        if self.memory is not None and self.tpu.memory_optimization != "custom":
            yield (
                "memory",
                f"tpu.memory_optimization={self.tpu.memory_optimization} chooses these settings; "
                "set it to custom to choose them yourself.",
            )

    def _schedule_problems(self) -> Iterator[Problem]:
        if self.train.steps is None and self.train.epochs is None:
            yield "train.steps", "expected a whole number above 0, got null; or set train.epochs."

    def _mesh_problems(self) -> Iterator[Problem]:
        uneven = uneven_splits(self.mesh, self.workload())
        yield from uneven
        tpu = self.tpu.sized() if self.tpu.simulate else self.tpu
        if not uneven and (hardware := Hardware.named_by(tpu)):
            try:
                least_split_mesh(self, hardware)
            except ConfigError as error:
                yield from error.problems
