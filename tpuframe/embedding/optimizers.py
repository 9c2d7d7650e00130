"""Optimizers that update only the rows a batch touches."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tpuframe.errors import ConfigError

Arrays = tuple[jax.Array, ...]


class Slot(NamedTuple):
    """Optimizer state that is stored beside the table, a row for each row."""

    name: str
    width: int
    initial_value: float


@dataclass(frozen=True)
class RowOptimizer(abc.ABC):
    """A rule for new rows, written once and run by every backend.

    Attributes:
        learning_rate: A number, or a schedule from the count of updates done to a number.
    """

    learning_rate: float | Callable[[jax.Array], ArrayLike]

    def __post_init__(self) -> None:
        if not callable(self.learning_rate):
            self._require_non_negative("learning_rate")

    def slots(self, dim: int) -> tuple[Slot, ...]:
        """Describes the state kept for a table whose rows have `dim` values."""
        return ()

    def coefficients(self, step: jax.Array) -> Arrays:
        """Returns the scalars of `update` that depend on the count of updates done."""
        rate = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
        return (jnp.asarray(rate, jnp.float32),)

    @abc.abstractmethod
    def update(self, gradient: jax.Array, state: Arrays, coefficients: Arrays) -> Arrays:
        """Maps `state`, which is some rows followed by their slots, to its next value."""

    def _require_non_negative(self, *names: str) -> None:
        for name in names:
            self._require(name, 0 <= getattr(self, name) < math.inf, "finite and at least 0")

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            value = getattr(self, name)
            raise ConfigError(f"{type(self).__name__}: {name} must be {rule}, not {value!r}")


def _divide(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """Gives 0 for 0 / 0, which arises while a value has seen only zero gradients."""
    return numerator / jnp.where(denominator > 0, denominator, 1)


@dataclass(frozen=True)
class SGD(RowOptimizer):
    """Plain gradient descent."""

    def update(self, gradient: jax.Array, state: Arrays, coefficients: Arrays) -> Arrays:
        (rows,), (rate,) = state, coefficients
        return (rows - rate * gradient,)


@dataclass(frozen=True)
class Adagrad(RowOptimizer):
    """Divides each step by the root of that value's summed squared gradients."""

    initial_accumulator_value: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_non_negative("initial_accumulator_value")

    def slots(self, dim: int) -> tuple[Slot, ...]:
        return (Slot("accumulator", dim, self.initial_accumulator_value),)

    def update(self, gradient: jax.Array, state: Arrays, coefficients: Arrays) -> Arrays:
        (rows, accumulator), (rate,) = state, coefficients
        accumulator = accumulator + self._increment(gradient)
        return rows - _divide(rate * gradient, jnp.sqrt(accumulator)), accumulator

    def _increment(self, gradient: jax.Array) -> jax.Array:
        return gradient * gradient


@dataclass(frozen=True)
class RowWiseAdagrad(Adagrad):
    """Adagrad with one accumulator a row, fed by the mean of the row's squared gradients."""

    def slots(self, dim: int) -> tuple[Slot, ...]:
        return super().slots(1)

    def _increment(self, gradient: jax.Array) -> jax.Array:
        return jnp.mean(gradient * gradient, axis=-1, keepdims=True)


@dataclass(frozen=True)
class Adam(RowOptimizer):
    """Lazy Adam: the moments of untouched rows do not decay.

    Bias correction follows the layer's count of updates, not the row's.
    """

    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_non_negative("eps")
        for name in ("b1", "b2"):
            self._require(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")

    def slots(self, dim: int) -> tuple[Slot, ...]:
        return Slot("first_moment", dim, 0.0), Slot("second_moment", dim, 0.0)

    def coefficients(self, step: jax.Array) -> Arrays:
        count = (step + 1).astype(jnp.float32)
        # 1 - b**count would lose four digits to cancellation in float32.
        corrections = (
            -jnp.expm1(count * (math.log(decay) if decay else -math.inf))
            for decay in (self.b1, self.b2)
        )
        return *super().coefficients(step), *corrections

    def update(self, gradient: jax.Array, state: Arrays, coefficients: Arrays) -> Arrays:
        (rows, first, second), (rate, first_correction, second_correction) = state, coefficients
        first = self.b1 * first + (1 - self.b1) * gradient
        second = self.b2 * second + (1 - self.b2) * gradient * gradient
        spread = jnp.sqrt(second / second_correction) + self.eps
        return rows - _divide(rate * first / first_correction, spread), first, second


@dataclass(frozen=True)
class FTRL(RowOptimizer):
    """FTRL-Proximal (McMahan et al., 2013), whose `l1` penalty sets values to exactly zero.

    The linear term is stored times the learning rate. At a constant rate that is the published
    algorithm; under a schedule it scales each step, not the whole row, and allows a rate of 0.
    """

    l1: float = 0.0
    l2: float = 0.0
    beta: float = 0.0
    initial_accumulator_value: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_non_negative("l1", "l2", "beta", "initial_accumulator_value")

    def slots(self, dim: int) -> tuple[Slot, ...]:
        return Slot("accumulator", dim, self.initial_accumulator_value), Slot("linear", dim, 0.0)

    def update(self, gradient: jax.Array, state: Arrays, coefficients: Arrays) -> Arrays:
        (rows, accumulator, linear), (rate,) = state, coefficients
        old_root = jnp.sqrt(accumulator)
        accumulator = accumulator + gradient * gradient
        root = jnp.sqrt(accumulator)
        linear = linear + rate * gradient - (root - old_root) * rows
        shrunk = jnp.clip(linear, -rate * self.l1, rate * self.l1) - linear
        return _divide(shrunk, root + self.beta + 2 * rate * self.l2), accumulator, linear
