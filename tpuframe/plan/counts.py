"""What one device does in a program that was lowered for a TPU, counted with no TPU compiler.

The counts are of the partitioned program, before the TPU's own optimisation, with every loop
weighted by its trip count.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import TypeVar

import jax

from tpuframe.plan import collectives, hlo
from tpuframe.plan.collectives import Collective
from tpuframe.plan.loops import trip_count
from tpuframe.plan.partition import partition
from tpuframe.plan.parts import OTHER, innermost_scope

Key = TypeVar("Key")

# These name values and do no work.
_BOOKKEEPING = {"after-all", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"}
_SHARDING_MARKS = ("Sharding", "xla.sdy.")
_BRANCH_KEYS = ("branch_computations", "true_computation", "false_computation")


@dataclasses.dataclass(frozen=True)
class CountedOperation:
    """An instruction that one device executes `runs` times."""

    computation: hlo.Computation
    instruction: hlo.Instruction
    runs: int
    part: str
    """The part of the model, from the innermost scope around it or around its caller."""
    open_loops: tuple[str, ...] = ()
    """The loops around it whose trip count depends on data, outermost first. Each counts once."""

    @functools.cached_property
    def kind(self) -> str:
        """The opcode, or for a custom call its target, such as `tpu_custom_call` for Pallas."""
        if self.instruction.opcode != "custom-call":
            return self.instruction.opcode
        return self.instruction.attribute("custom_call_target") or "custom-call"

    @property
    def inputs(self) -> list[hlo.Array]:
        return self.computation.input_arrays(self.instruction)

    @property
    def flops(self) -> int:
        """The multiplications and additions of one run of a matmul; 0 for anything else."""
        if self.kind not in ("dot", "convolution"):
            return 0
        return 2 * math.prod(self.instruction.results[0].shape) * self.contracted_size

    @property
    def contracted_size(self) -> int:
        """How many products a matmul or a convolution sums for each element of its result."""
        left, right = self.inputs[:2]
        if self.kind == "dot":
            axes = self.instruction.numbers("lhs_contracting_dims")
            return math.prod(left.shape[axis] for axis in axes)
        kernel_labels = (self.instruction.attribute("dim_labels") or "").split("_")[1]
        return math.prod(right.shape) // right.shape[kernel_labels.index("o")]

    @functools.cached_property
    def collective(self) -> Collective | None:
        return collectives.before_optimization(self.computation, self.instruction)


@dataclasses.dataclass(frozen=True)
class Counts:
    """The work of one device in one run of a program."""

    operations: tuple[CountedOperation, ...] = dataclasses.field(repr=False)

    @property
    def flops(self) -> dict[str, int]:
        """Matmul FLOPs outside Pallas kernels, by the type of the operands, such as `bf16`."""
        return totals(
            (op.inputs[0].dtype, op.runs * op.flops) for op in self.operations if op.flops
        )

    @property
    def collective_bytes_by_kind(self) -> dict[str, int]:
        return totals((each.kind, runs * each.bytes) for each, runs in self.collectives)

    @property
    def collective_bytes(self) -> int:
        return sum(self.collective_bytes_by_kind.values())

    @property
    def collectives_by_kind(self) -> dict[str, int]:
        """How many collectives of each kind run."""
        return totals((each.kind, runs) for each, runs in self.collectives)

    @property
    def collectives(self) -> list[tuple[Collective, int]]:
        """Each collective, and how often it runs."""
        return [(op.collective, op.runs) for op in self.operations if op.collective]

    @property
    def opcodes(self) -> dict[str, int]:
        """How many operations of each kind run."""
        return totals((op.kind, op.runs) for op in self.operations)

    @property
    def gathers(self) -> int:
        return self._runs_of("gather")

    @property
    def scatters(self) -> int:
        return self._runs_of("scatter")

    @property
    def sorts(self) -> int:
        """Sorts, and the `top_k`s that a TPU carries out by sorting."""
        return self._runs_of("sort", *collectives.TOP_K, "ApproxTopK", "PartialReduce")

    @property
    def cumulative_scans(self) -> int:
        """`cumsum`, `cummax` and the like, which JAX lowers to windowed reductions for a TPU."""
        return self._runs_of("reduce-window")

    def of_kind(self, *kinds: str) -> list[CountedOperation]:
        return [op for op in self.operations if op.kind in kinds]

    def largest_arrays(self, limit: int = 5) -> list[hlo.Array]:
        """The largest distinct results. A broadcast is left out, as it is never stored."""
        stored = (op for op in self.operations if op.kind not in ("broadcast", "iota"))
        arrays = {hlo.Array(a.dtype, a.shape) for op in stored for a in op.instruction.results}
        return sorted(arrays, key=lambda array: (-array.bytes, str(array)))[:limit]

    def loop_body(self) -> "Counts":
        """One pass through the loops whose trip count depends on data: a step of decoding."""
        return Counts(tuple(op for op in self.operations if op.open_loops))

    def outside_loop(self) -> "Counts":
        """All that `loop_body` leaves out, such as the encoder before a decoding loop."""
        return Counts(tuple(op for op in self.operations if not op.open_loops))

    def _runs_of(self, *kinds: str) -> int:
        return sum(op.runs for op in self.of_kind(*kinds))


def count(program: jax.stages.Lowered | str) -> Counts:
    """Counts a program that was lowered for a TPU, or the text that `partition` gave for one."""
    module = hlo.parse(program if isinstance(program, str) else partition(program))
    return Counts(tuple(_operations(module, module.entry, OTHER, 1, ())))


def _operations(
    module: hlo.Module,
    computation: hlo.Computation,
    callers_part: str,
    runs: int,
    open_loops: tuple[str, ...],
) -> Iterator[CountedOperation]:
    for instruction in computation.instructions.values():
        part = innermost_scope(instruction) or callers_part
        operation = CountedOperation(computation, instruction, runs, part, open_loops)
        if operation.kind == "while":
            trips = trip_count(module, computation, instruction)
            name = instruction.op_name or instruction.name
            inside = (runs, (*open_loops, name)) if trips is None else (runs * trips, open_loops)
            for callee in module.called(instruction, "condition", "body"):
                yield from _operations(module, callee, part, *inside)
        elif operation.kind == "conditional":
            branches = module.called(instruction, *_BRANCH_KEYS)
            counted = (
                list(_operations(module, branch, part, runs, open_loops)) for branch in branches
            )
            yield from max(counted, key=_bytes_written)
        elif operation.kind == "call":
            (callee,) = module.called(instruction, "to_apply")
            yield from _operations(module, callee, part, runs, open_loops)
        elif operation.kind not in _BOOKKEEPING and not operation.kind.startswith(_SHARDING_MARKS):
            yield operation


def _bytes_written(operations: list[CountedOperation]) -> int:
    return sum(op.runs * array.bytes for op in operations for array in op.instruction.results)


def totals(pairs: Iterable[tuple[Key, int]]) -> dict[Key, int]:
    """The sum for each key, the largest first, without zeros."""
    sums: collections.Counter[Key] = collections.Counter()
    for key, amount in pairs:
        sums[key] += amount
    return {key: total for key, total in sums.most_common() if total}
