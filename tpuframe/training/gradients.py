"""The loss and gradient sums of a global batch, over microbatches and replicas."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from tpuframe.errors import UserError
from tpuframe.parallel.sharding import constrain
from tpuframe.training.task import Loss
from tpuframe.training.weights import Arrays

SumFunction = Callable[[Arrays, Any, jax.Array], tuple["Sums", Arrays]]
"""(buffers, batch, key) to the batch's sums and the buffers after it.

Buffers are the model's arrays that the optimizer leaves alone, such as frozen weights.
"""


class Sums(NamedTuple):
    loss: Loss
    gradients: Any


def checked_loss(loss: Loss) -> Loss:
    """A task's result as float32 scalars."""
    if not isinstance(loss, Loss):
        kind = type(loss).__name__
        raise UserError(f"Task.loss must return tpuframe.Loss(total, weight, metrics), not {kind}.")

    def scalar(name: str, value: Any) -> jax.Array:
        if jnp.shape(value):
            raise UserError(f"Loss {name} must be a sum over the batch, got {jnp.shape(value)}.")
        return jnp.asarray(value, jnp.float32)

    metrics = {name: scalar(name, value) for name, value in (loss.metrics or {}).items()}
    return Loss(scalar("total", loss.total), scalar("weight", loss.weight), metrics)


def added(losses: Sequence[Loss]) -> Loss:
    """The sum of several batches' losses, in Python floats."""
    return jax.tree.map(lambda *sums: sum(map(float, sums)), *losses)


def means(loss: Any) -> dict[str, float]:
    """The total and the metrics of an `added` loss, each divided once by its weight."""
    metrics = {"loss": loss.total, **loss.metrics}
    return {name: x if name == "tokens" else x / loss.weight for name, x in metrics.items()}


@dataclasses.dataclass(frozen=True)
class Microbatches:
    """A step's microbatches, for a loss that must see them all before any gradient is taken."""

    count: int
    batch: Any
    #: The step's dropout key. None in evaluation.
    key: jax.Array | None
    #: Calls a function with the model, and with the given microbatch and its key.
    call: Callable[[Callable[..., Any], Any, jax.Array | None], Any]

    def map(self, function: Callable[..., Any]) -> Any:
        """The rows that `function` gives for each microbatch in turn, in the batch's order.

        It gets the keys that the gradient's pass will get, so both have the same dropout.
        """
        keys = None if self.key is None else jax.random.split(self.key, self.count)
        parts = self.split(self.batch), keys
        return self.join(jax.lax.map(lambda part: self.call(function, *part), parts))

    def split(self, arrays: Any) -> Any:
        """[rows, ...] arrays as [microbatches, the rows of one, ...]."""
        return jax.tree.map(lambda x: _microbatches_of(x, self.count), arrays)

    def join(self, parts: Any) -> Any:
        return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), parts)


def _microbatches_of(x: jax.Array, count: int) -> jax.Array:
    _check_rows(x, count, "train.microbatches")
    # Every count-th row goes to a part, so that no row has to change device.
    parts = x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1)
    return constrain(parts, *[None, "batch", "length", *[None] * x.ndim][: parts.ndim])


def in_microbatches(sums_of: SumFunction, count: int) -> SumFunction:
    """Adds up `count` parts of the batch in turn."""
    split = functools.partial(_microbatches_of, count=count)

    def accumulate(buffers: Arrays, batch: Any, key: jax.Array) -> tuple[Sums, Arrays]:
        def add(carry: tuple[Sums, Arrays], part: Any) -> tuple[tuple[Sums, Arrays], None]:
            sums, buffers = sums_of(carry[1], *part)
            return (jax.tree.map(jnp.add, carry[0], sums), buffers), None

        parts = jax.tree.map(split, batch), jax.random.split(key, count)
        shapes = jax.eval_shape(sums_of, buffers, *jax.tree.map(lambda x: x[0], parts))[0]
        zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
        return jax.lax.scan(add, (zeros, buffers), parts)[0]

    return accumulate


def compressed(sums_of: SumFunction, replicas: int) -> SumFunction:
    """Differentiates each replica's rows apart, so that their gradients can meet in bfloat16."""

    def by_replica(x: jax.Array) -> jax.Array:
        rest = [PartitionSpec.UNCONSTRAINED] * (x.ndim - 1)
        return jax.lax.with_sharding_constraint(x, PartitionSpec("data", *rest))

    def split(x: jax.Array) -> jax.Array:
        _check_rows(x, replicas, "mesh.data")
        return by_replica(x.reshape(replicas, -1, *x.shape[1:]))

    def add_gradient(x: jax.Array) -> jax.Array:
        rounded = by_replica(x).astype(jnp.bfloat16)
        return jax.lax.reduce_sum(rounded, (0,)).astype(x.dtype)

    def agree(x: jax.Array) -> jax.Array:
        return x.mean(0) if jnp.issubdtype(x.dtype, jnp.floating) else x[0]

    def add_up(buffers: Arrays, batch: Any, key: jax.Array) -> tuple[Sums, Arrays]:
        parts = jax.tree.map(split, batch), jax.random.split(key, replicas)
        sums, buffers = jax.vmap(sums_of, (None, 0, 0))(buffers, *parts)
        total = Sums(jax.tree.map(jnp.sum, sums.loss), jax.tree.map(add_gradient, sums.gradients))
        return total, jax.tree.map(agree, buffers)

    return add_up


def _check_rows(x: jax.Array, parts: int, key: str) -> None:
    if x.ndim == 0 or x.shape[0] % parts:
        raise UserError(
            f"{key}={parts} splits each array of the batch by rows, but one has shape {x.shape}; "
            f"use a batch size that is a multiple of {parts}."
        )
