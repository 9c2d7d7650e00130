"""What a model tells the trainer."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import jax
    from flax import nnx
    from jax.typing import ArrayLike


class Loss(NamedTuple):
    """Sums over a batch. The trainer divides each by the global `weight`, once."""

    total: ArrayLike
    weight: ArrayLike
    metrics: Mapping[str, ArrayLike] = MappingProxyType({})
    """`loss` here is reported in place of `total`; `tokens` is not divided, and sets throughput."""


class Rollout(abc.ABC):
    """As a task's `rollout`, it makes each step's batch from samples of the current model."""

    @abc.abstractmethod
    def sample(self, model: Any, batch: Any, key: jax.Array) -> Any:
        """A batch for the step, at its largest. It is traced, and `key` differs at each step."""

    @abc.abstractmethod
    def step_batch(self, step: int, batch: Any, sample: Callable[[Any], Any]) -> Any:
        """Runs on every host before a step. `sample(batch)` runs the compiled `self.sample`."""


class Task(Protocol):
    """A model and its loss. docs/trainer.md lists the optional members."""

    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        """Creates the model. It runs under `jit`, so that weights are born sharded."""
        ...

    def loss(self, model: Any, batch: Any, key: jax.Array | None) -> Loss:
        """The loss of a batch. `key` differs at each step, and is None in evaluation."""
        ...
