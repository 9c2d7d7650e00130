"""The estimated cost of one run of a program that was compiled for a TPU."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import jax

from tpuframe.parallel.chips import Chip
from tpuframe.parallel.rates import Rates
from tpuframe.plan import collectives, hlo, mosaic
from tpuframe.plan.collectives import Collective
from tpuframe.plan.counts import totals
from tpuframe.plan.loops import trip_count
from tpuframe.plan.mosaic import KernelCall
from tpuframe.plan.parts import part_of
from tpuframe.plan.schedules import Schedule, read_schedules

Category = Literal["xla", "kernels", "unestimated"]
CATEGORIES: tuple[Category, ...] = ("xla", "kernels", "unestimated")

# Opcodes and custom-call targets that name or order buffers and move no data.
_FREE = {"add-dependency", "after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier"}
_FREE |= {"parameter", "partition-id", "replica-id", "tuple"}
_FREE |= {"AllocateBuffer", "ConcatBitcast", "SliceId"}
# Transfers between HBM and VMEM that the DMA engines carry out behind the compute.
_BACKGROUND_COPIES = ("copy-done", "slice-done", "dynamic-slice-done")
# The compiler marks a cost that it does not know with the largest integer.
_UNKNOWN_CYCLES = 2**62
_UNESTIMATED_MATMUL = (
    "the compiler gave no estimate for some matmuls; their cost, from bytes alone, is a lower bound"
)


@dataclasses.dataclass(frozen=True)
class KernelCost:
    """One run of a Pallas call."""

    call: KernelCall
    schedule: Schedule | None
    steps: int
    compute_cycles: int
    hbm_cycles: int
    source: Literal["schedule", "cost_estimate", "hbm_traffic"]
    """Where `compute_cycles` comes from; with "hbm_traffic" nothing is known and it is 0."""

    @property
    def cycles(self) -> int:
        return max(self.compute_cycles, self.hbm_cycles)


@dataclasses.dataclass(frozen=True)
class Operation:
    """An instruction that the program executes `runs` times. The costs are those of one run."""

    instruction: hlo.Instruction
    part: str
    runs: int
    category: Category = "unestimated"
    cycles: int = 0
    hbm_bytes: int = 0
    """Its operands and results that lie in HBM, each once."""
    background_bytes: int = 0
    collectives: tuple[Collective, ...] = ()
    kernel: KernelCost | None = None


@dataclasses.dataclass(frozen=True)
class Estimate:
    """What one device does in one run. Collectives are kept apart from the cycles."""

    operations: tuple[Operation, ...]
    rates: Rates
    warnings: tuple[str, ...]
    """Each names a cost that could not be read in full."""

    @property
    def cycles(self) -> dict[str, int]:
        by_category = self.cycles_by(lambda operation: operation.category)
        cycles: dict[str, int] = {name: by_category.get(name, 0) for name in CATEGORIES}
        return cycles | {"total": sum(cycles.values())}

    def cycles_by(self, key: Callable[[Operation], Any]) -> dict[Any, int]:
        """Cycles in groups, the costliest first."""
        return totals((key(op), op.runs * op.cycles) for op in self.operations)

    @property
    def collective_bytes_by_kind(self) -> dict[str, int]:
        return totals((collective.kind, size) for collective, size in self._collectives())

    @property
    def collective_bytes(self) -> int:
        return sum(self.collective_bytes_by_kind.values())

    @property
    def background_bytes(self) -> int:
        return sum(op.runs * op.background_bytes for op in self.operations)

    @property
    def kernel_runs(self) -> list[tuple[KernelCost, int]]:
        """Each distinct Pallas call and how often it runs, the costliest first."""
        costs = {op.kernel.call: op.kernel for op in self.operations if op.kernel}
        runs = totals((op.kernel.call, op.runs) for op in self.operations if op.kernel)
        pairs = [(costs[call], count) for call, count in runs.items()]
        return sorted(pairs, key=lambda pair: -pair[0].cycles * pair[1])

    @property
    def compute_seconds(self) -> float:
        return self.cycles["total"] / self.rates.cycles_per_second

    @property
    def collective_seconds(self) -> float:
        return sum(size / self._bytes_per_second(c) for c, size in self._collectives())

    @property
    def ring_seconds(self) -> float:
        """The part of `collective_seconds` in which ring attention passes shards on."""
        in_attention = (op for op in self.operations if op.part == "attention_core")
        return sum(
            op.runs * c.bytes / self._bytes_per_second(c)
            for op in in_attention
            for c in op.collectives
            if c.kind == "collective-permute"
        )

    @property
    def seconds_hidden(self) -> float:
        """The run's time if collectives and compute overlap fully."""
        return max(self.compute_seconds, self.collective_seconds)

    @property
    def seconds_exposed(self) -> float:
        """The run's time if they never overlap."""
        return self.compute_seconds + self.collective_seconds

    def _bytes_per_second(self, collective: Collective) -> float:
        if collective.between_slices:
            return self.rates.network_bytes_per_second
        if collective.kind == "collective-permute":  # It runs in one direction only.
            return self.rates.link_bytes_per_second
        return self.rates.ring_bytes_per_second

    def _collectives(self) -> Iterator[tuple[Collective, int]]:
        return ((c, op.runs * c.bytes) for op in self.operations for c in op.collectives)


def estimate(
    program: jax.stages.Compiled | str,
    chip: Chip,
    compiler_options: Mapping[str, Any] | None = None,
) -> Estimate:
    """Costs a compiled program, or its text. `compiler_options` are those it was compiled with."""
    module = hlo.parse(program if isinstance(program, str) else program.as_text() or "")
    calls = {
        instruction.name: mosaic.read_kernel_call(computation, instruction)
        for computation in module.computations.values()
        for instruction in computation.instructions.values()
        if mosaic.is_kernel_call(instruction)
    }
    rates = Rates.of(chip)
    schedules = read_schedules(calls.values(), chip, compiler_options or {})
    kernels = {name: _kernel_cost(call, schedules.get(call), rates) for name, call in calls.items()}
    walk = _Walk(module, rates, kernels)
    operations = tuple(walk.operations(module.entry, 1))
    warnings = [*walk.warnings, *(w for k in kernels.values() for w in _kernel_warnings(k))]
    return Estimate(operations, rates, tuple(dict.fromkeys(warnings)))


class _Walk:
    """Follows a module's control flow, costing each instruction on the way."""

    def __init__(self, module: hlo.Module, rates: Rates, kernels: dict[str, KernelCost]) -> None:
        self.module, self.rates, self.kernels = module, rates, kernels
        self.warnings: list[str] = []

    def operations(self, computation: hlo.Computation, runs: int) -> Iterator[Operation]:
        for instruction in computation.instructions.values():
            opcode = instruction.opcode
            if opcode in _FREE or instruction.attribute("custom_call_target") in _FREE:
                continue
            if opcode == "while":
                yield from self._loop(computation, instruction, runs)
            elif opcode == "conditional":
                yield from self._costlier_branch(instruction, runs)
            elif callees := self._subprograms(instruction):
                for callee in callees:
                    yield from self.operations(callee, runs)
            else:
                yield self._operation(computation, instruction, runs)

    def _subprograms(self, instruction: hlo.Instruction) -> list[hlo.Computation]:
        """What a call runs, or an asynchronous start, such as work handed to a SparseCore."""
        if instruction.opcode == "call":
            return self.module.called(instruction, "to_apply")
        if instruction.opcode in ("async-start", "call-start", "custom-call-start"):
            return self.module.called(instruction, "calls", "to_apply", "called_computations")
        return []

    def _loop(
        self, computation: hlo.Computation, loop: hlo.Instruction, runs: int
    ) -> Iterator[Operation]:
        trips = trip_count(self.module, computation, loop)
        if trips is None:
            name = loop.op_name or loop.name
            self.warnings.append(
                f"the loop {name} has no fixed trip count; it is counted once, as a lower bound"
            )
        for callee in self.module.called(loop, "condition", "body"):
            yield from self.operations(callee, runs * (1 if trips is None else trips))

    def _costlier_branch(self, conditional: hlo.Instruction, runs: int) -> list[Operation]:
        keys = ("branch_computations", "true_computation", "false_computation")
        branches = [list(self.operations(c, runs)) for c in self.module.called(conditional, *keys)]
        return max(branches, key=lambda ops: Estimate(tuple(ops), self.rates, ()).cycles["total"])

    def _operation(
        self, computation: hlo.Computation, instruction: hlo.Instruction, runs: int
    ) -> Operation:
        operation = Operation(
            instruction,
            part_of(self.module, computation, instruction),
            runs,
            collectives=tuple(collectives.started_by(self.module, computation, instruction)),
        )
        arrays = _arrays_moved(computation, instruction)
        hbm_bytes = sum(array.padded_bytes for array in arrays if array.memory_space == hlo.HBM)
        inside = [instruction, *(inner for _, inner in self.module.fused(instruction))]
        costs: dict[str, Any]
        if kernel := next(filter(None, (self.kernels.get(op.name) for op in inside)), None):
            costs = {"category": "kernels", "cycles": kernel.cycles, "kernel": kernel}
            costs["hbm_bytes"] = kernel.call.hbm_bytes
        elif cycles := _compilers_estimate(instruction):
            costs = {"category": "xla", "cycles": cycles, "hbm_bytes": hbm_bytes}
        elif instruction.opcode in _BACKGROUND_COPIES:
            costs = {"background_bytes": sum(a.padded_bytes for a in instruction.results)}
        elif _is_counted_at_another_stage(instruction.opcode) or collectives.only_communicates(
            self.module, instruction
        ):
            costs = {}
        else:
            size = sum(array.padded_bytes for array in arrays)
            cycles = math.ceil(size / self.rates.hbm_bytes_per_cycle)
            costs = {"cycles": cycles, "hbm_bytes": hbm_bytes}
            if any(op.opcode == "convolution" for op in inside):
                self.warnings.append(_UNESTIMATED_MATMUL)
        return dataclasses.replace(operation, **costs)


def _compilers_estimate(instruction: hlo.Instruction) -> int:
    cycles = int(instruction.backend_config.get("window_config", {}).get("estimated_cycles", 0))
    return cycles if 0 < cycles < _UNKNOWN_CYCLES else 0


def _is_counted_at_another_stage(opcode: str) -> bool:
    """Asynchronous work counts at its start, and a background copy at its end."""
    starts_copy = opcode.replace("-start", "-done") in _BACKGROUND_COPIES
    return starts_copy or opcode.endswith(("-done", "-update"))


def _arrays_moved(computation: hlo.Computation, instruction: hlo.Instruction) -> list[hlo.Array]:
    """What an instruction reads and writes. A slice leaves the rest of its array alone."""
    inputs = computation.input_arrays(instruction)
    if instruction.opcode in ("slice", "dynamic-slice"):
        return 2 * instruction.results
    if instruction.opcode == "dynamic-update-slice":
        return 2 * inputs[1:2]
    return inputs + instruction.results


def _kernel_cost(call: KernelCall, schedule: Schedule | None, rates: Rates) -> KernelCost:
    steps = call.steps(rates.cores)
    hbm_cycles = math.ceil(call.hbm_bytes / rates.hbm_bytes_per_cycle)
    if schedule:
        cycles = schedule.bundles_per_step * steps
        return KernelCost(call, schedule, steps, cycles, hbm_cycles, "schedule")
    declared = json.loads(call.config)["custom_call_config"].get("cost_estimate", {})
    cycles = math.ceil(int(declared.get("flops", 0)) / rates.flops_per_cycle)
    return KernelCost(
        call, None, steps, cycles, hbm_cycles, "cost_estimate" if cycles else "hbm_traffic"
    )


def _kernel_warnings(kernel: KernelCost) -> Iterator[str]:
    name = kernel.call.name
    if kernel.schedule is None:
        yield f"the kernel {name} has no schedule; its cost, from {kernel.source}, is a lower bound"
    elif kernel.schedule.unbounded_loops or 0 in kernel.call.grid:
        yield f"the kernel {name} has a loop or a grid axis of no fixed size, which is counted once"
