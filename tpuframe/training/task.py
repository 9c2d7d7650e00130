"""What a model tells the trainer."""

from __future__ import annotations

from collections.abc import Mapping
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


class Task(Protocol):
    """A model and its loss. docs/trainer.md lists the optional members."""

    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        """Creates the model. It runs under `jit`, so that weights are born sharded."""
        ...

    def loss(self, model: Any, batch: Any, key: jax.Array | None) -> Loss:
        """The loss of a batch. `key` differs at each step, and is None in evaluation."""
        ...
