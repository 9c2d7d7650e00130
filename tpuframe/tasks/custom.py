"""`task: package.module:factory`: a user's own model and batches."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from etils import epath
from jax.sharding import Mesh

from tpuframe.config import Problem
from tpuframe.config.imports import import_named, is_import_path
from tpuframe.errors import ConfigError
from tpuframe.tasks.config import NamedPath, RunConfig
from tpuframe.tasks.custom_model import describe_text_model
from tpuframe.training.job import Job, JobContext

_MODEL_FILES = ("config.json", "adapter_config.json", "run.json", "checkpoint")


@dataclasses.dataclass(frozen=True)
class CustomRunConfig(RunConfig):
    task_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Handed to the factory as `context.args`."""

    def problems(self) -> Iterator[Problem]:
        if not is_import_path(self.task):
            yield (
                "task",
                f"expected package.module:factory, with no path or .py, got {self.task!r}.",
            )
        if self.memory is not None:
            for key in ("remat", "scan_layers", "loss_chunks"):
                if getattr(self.memory, key) != getattr(type(self.memory), key):
                    yield (
                        f"memory.{key}",
                        "applies to tpuframe's models only; set it in your own model.",
                    )

    def named_paths(self) -> Iterator[NamedPath]:
        for name, value in self.task_args.items():
            path = os.path.expanduser(value) if isinstance(value, str) else ""
            # Any other folder may be a place for output.
            is_model = any(os.path.isfile(f"{path}/{file}") for file in _MODEL_FILES)
            if path and (is_model or os.path.isfile(path)):
                yield NamedPath(f"task_args.{name}", value, is_model=is_model)

    def named_modules(self) -> Iterator[tuple[str, str]]:
        yield from super().named_modules()
        yield "task", self.task.partition(":")[0]

    def context(self, mesh: Mesh, global_batch_size: int) -> JobContext:
        return dataclasses.replace(super().context(mesh, global_batch_size), args=self.task_args)

    def job(self, context: JobContext) -> Job:
        job = import_named("task", self.task)(context)
        if not isinstance(job, Job):
            message = f"must return tpuframe.Job(task=..., batches=...), not {type(job).__name__}."
            raise ConfigError([("task", f"{self.task} {message}")])

        def save_assets(run_dir: epath.Path) -> None:
            if job.save_assets:
                job.save_assets(run_dir)
            describe_text_model(job, context.mesh, run_dir)

        return dataclasses.replace(job, save_assets=save_assets)
