"""What a model tells the trainer, and what a task tells `tpuframe train`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import jax
    from etils import epath
    from flax import nnx
    from jax.typing import ArrayLike

    from tpuframe.training.trainer import Trainer


class Loss(NamedTuple):
    """Sums over a batch. The trainer divides each by the global `weight`, once."""

    total: ArrayLike
    weight: ArrayLike
    metrics: Mapping[str, ArrayLike] = MappingProxyType({})
    """`loss` here is reported in place of `total`; `tokens` is not divided, and sets throughput."""


class Task(Protocol):
    """A model and its loss. docs/flax.md lists the optional members."""

    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        """Creates the model. It runs under `jit`, so that weights are born sharded."""
        ...

    def loss(self, model: Any, batch: Any, key: jax.Array | None) -> Loss:
        """The loss of a batch. `key` differs at each step, and is None in evaluation."""
        ...


@dataclasses.dataclass(frozen=True)
class JobContext:
    """What a task's factory is told about the run."""

    mesh: jax.sharding.Mesh
    global_batch_size: int
    seed: int
    process_index: int
    process_count: int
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
    """Returns held-out figures, as `lambda trainer: trainer.evaluate(held_out)` does."""
    identity: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Named, JSON-able facts that must not change when the run resumes."""
    flops_per_step: float | None = None
    """Lets the run report MFU on a TPU."""
    save_assets: Callable[[epath.Path], None] | None = None
    """Writes whatever else belongs in the run directory. One host calls it."""
    finish: Callable[[Trainer], None] | None = None
    """Runs on every host after the last step."""
