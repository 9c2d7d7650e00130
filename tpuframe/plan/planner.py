"""Compiles the step of a run for a TPU slice, and finds whether it fits and what it costs."""

import dataclasses
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tpuframe.errors import RunError
from tpuframe.parallel.chips import Chip, chip_for_device_kind
from tpuframe.parallel.sharding import bytes_per_device
from tpuframe.plan.cost import Estimate, estimate
from tpuframe.plan.counts import Counts
from tpuframe.run import RunConfig, lower_train_step
from tpuframe.run.lowering import Step
from tpuframe.tasks.config import StepShape

logger = logging.getLogger(__name__)

_SIZE = r"([\d.]+)([KMGT]?)(?:i?B)?"
# The ways in which the compiler reports a program's need and then the chip's capacity.
_OUT_OF_HBM = (
    re.compile(rf"Used {_SIZE} of {_SIZE} hbm"),
    re.compile(rf"\({_SIZE}\) exceeds available HBM \({_SIZE}\)"),
    re.compile(
        r"Allocation \(size=(\d+)()\) would exceed memory \(size=(\d+)()\)(?!.*space=[sv]mem)"
    ),
)


@dataclasses.dataclass(frozen=True)
class Memory:
    """HBM on one device, in bytes."""

    peak: int
    capacity: int
    weights: int
    optimizer: int
    is_lower_bound: bool = False
    """The whole step was never counted: a part was already too large, or arithmetic cannot."""
    evenly_split_state: int = 0
    """The weights and optimizer state if no device repeated another's: the least on any mesh."""

    @property
    def state_fits(self) -> bool:
        return self.weights + self.optimizer <= self.capacity

    @property
    def activations(self) -> int:
        """All the rest: activations, gradients, the batch and temporary copies of weights."""
        return max(0, self.peak - self.weights - self.optimizer)

    @property
    def shortfall(self) -> int:
        return max(0, self.peak - self.capacity)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A run's step on a slice. Only one that fits is given an estimate."""

    step: Step
    chip: Chip
    memory: Memory
    compiled: jax.stages.Compiled | None = None
    estimate: Estimate | None = None
    is_rough: bool = False
    lower: Callable[[], jax.stages.Lowered] | None = None
    """Lowers the step of a rough plan, which does so only if a time or a dump needs it."""
    counts: Counts | None = None
    """What the estimate of a rough plan was made from."""
    shapes: tuple[StepShape, ...] = ()
    """The shapes of the run's batches, if it has several."""
    warnings: tuple[str, ...] = ()

    @property
    def fits(self) -> bool:
        return not self.memory.shortfall


def make_plan(config: RunConfig, devices: Sequence[jax.Device]) -> Plan:
    """Plans the very step that `train` would run on `devices`, which need not be there."""
    chip = chip_for_device_kind(devices[0].device_kind)
    if chip is None:
        raise ValueError(f"a plan needs TPU devices, got {devices[0].device_kind}")
    step = lower_train_step(config, devices)
    memory = state_memory(step, chip)
    if memory.shortfall:
        return Plan(step, chip, memory)

    logger.info(
        "compiling the step for %d x %s; a large one takes minutes", len(devices), chip.name
    )
    try:
        compiled = step.lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        return Plan(step, chip, _memory_from_refusal(str(error), memory))
    analysis: Any = compiled.memory_analysis()
    memory = dataclasses.replace(memory, peak=analysis.peak_memory_in_bytes, is_lower_bound=False)
    if memory.shortfall:
        return Plan(step, chip, memory)
    return Plan(step, chip, memory, compiled, estimate(compiled, chip, step.compiler_options))


def state_memory(step: Step, chip: Chip) -> Memory:
    weights, optimizer = bytes_per_device(step.weights), bytes_per_device(step.optimizer_state)
    whole = sum(x.size * x.dtype.itemsize for x in step.weights + step.optimizer_state)
    capacity = chip.hbm_bytes_per_device
    return Memory(weights + optimizer, capacity, weights, optimizer, True, whole // step.mesh.size)


def _memory_from_refusal(message: str, state: Memory) -> Memory:
    for pattern in _OUT_OF_HBM:
        if match := pattern.search(message):
            need, capacity = (_to_bytes(*match.group(i, i + 1)) for i in (1, 3))
            # Sizes are rounded in the message, and may come out equal.
            peak = max(need, capacity + 1)
            is_one_array = match[0].startswith("Allocation")
            return dataclasses.replace(
                state, peak=peak, capacity=capacity, is_lower_bound=is_one_array
            )
    raise RunError(f"the TPU compiler refused the step: {message[:2000]}")


def _to_bytes(number: str, prefix: str) -> int:
    return round(float(number) * 1024 ** " KMGT".index(prefix or " "))
