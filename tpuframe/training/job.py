"""What a task tells `tpuframe train`: its model and loss, with their data."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from etils import epath

from tpuframe.training.task import Task
from tpuframe.training.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class JobContext:
    """What a task's factory is told about the run."""

    mesh: jax.sharding.Mesh
    global_batch_size: int
    seed: int
    process_index: int
    process_count: int
    """With `mesh.context`, hosts that hold parts of the same rows count as one, and read alike."""
    args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The config's `task_args`."""

    @property
    def local_batch_size(self) -> int:
        """The rows of each batch that this host supplies."""
        return self.global_batch_size // self.process_count


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """A task with its data."""

    task: Task
    batches: Iterable[Any]
    evaluate: Callable[[Trainer], Mapping[str, float]] | None = None
    """Returns held-out metrics, as `lambda trainer: trainer.evaluate(held_out)` does."""
    identity: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Named, JSON-able facts that must not change when the run resumes."""
    flops_per_step: float | None = None
    """Lets the run report MFU on a TPU."""
    save_assets: Callable[[epath.Path], None] | None = None
    """Writes whatever else belongs in the run directory. One host calls it."""
    finish: Callable[[Trainer], None] | None = None
    """Runs on every host after the last step."""
    test: Callable[[Trainer], Mapping[str, float]] | None = None
    """Like `evaluate`, but called once, after the last step, and logged as `test_*`."""
    steps_per_epoch: float | None = None
    """The batches in one pass over the data, which `train.epochs` needs."""
