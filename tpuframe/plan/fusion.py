"""The HBM traffic of a counted program, by a simple model of how the compiler fuses operations.

Connected elementwise operations become one pass, which reads each of its inputs and writes each of
its outputs once. A reduction ends such a pass. Operations that only give a view of an array are
carried out by whichever operation reads the view.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from tpuframe.plan.counts import CountedOperation, Counts
from tpuframe.plan.hlo import Array, Computation, Instruction

_VIEWS = {"bitcast", "bitcast-convert", "broadcast", "convert", "copy", "dynamic-slice", "iota"}
_VIEWS |= {"reshape", "slice", "transpose"}
_UNFUSED = {"cholesky", "convolution", "custom-call", "dot", "dynamic-update-slice", "fft"}
_UNFUSED |= {"gather", "reduce-window", "rng-bit-generator", "scatter", "select-and-scatter"}
_UNFUSED |= {"sort", "topk", "triangular-solve"}


class Pass(NamedTuple):
    """One fused operation."""

    operation: CountedOperation
    """The largest of the operations in it."""
    hbm_bytes: int
    """What one run reads and writes."""
    is_beside_matmul: bool = False
    """Whether it reads or feeds a matmul with weights, into which the compiler may fuse it."""


def passes(counts: Counts) -> Iterator[Pass]:
    """Every pass that the program makes through HBM, apart from its collectives."""
    # A computation that is called from several places is listed once for each.
    bodies: dict[str, dict[str, CountedOperation]] = collections.defaultdict(dict)
    runs: collections.Counter[tuple[str, str]] = collections.Counter()
    for op in counts.operations:
        bodies[op.computation.name][op.instruction.name] = op
        runs[op.computation.name, op.instruction.name] += op.runs
    for name, operations in bodies.items():
        for each in _passes(operations):
            total = runs[name, each.operation.instruction.name]
            yield each._replace(operation=dataclasses.replace(each.operation, runs=total))


def _passes(operations: dict[str, CountedOperation]) -> Iterator[Pass]:
    fusible = {}
    beside_matmuls: set[str] = set()
    for name, op in operations.items():
        opcode = op.instruction.opcode
        is_collective = op.collective or opcode == "all-gather"
        if opcode in _UNFUSED:
            yield Pass(op, _unfused_bytes(op))
        elif opcode not in _VIEWS and not is_collective and _elements(op) > 1:
            fusible[name] = op  # Scalars are left out, as they stay in registers.
        sources = [_stored(op.computation, x)[0] for x in op.computation.inputs(op.instruction)]
        if _is_plain_matmul(op.instruction):
            beside_matmuls.update(source.name for source in sources)
        elif any(map(_is_plain_matmul, sources)):
            beside_matmuls.add(name)
    for group in _connected(fusible):
        is_beside_matmul = any(op.instruction.name in beside_matmuls for op in group)
        yield Pass(max(group, key=_elements), _group_bytes(group), is_beside_matmul)


def _is_plain_matmul(instruction: Instruction) -> bool:
    """Attention's batched matmuls are left out: the compiler writes their scores to HBM."""
    return instruction.opcode == "dot" and not instruction.numbers("lhs_batch_dims")


def _connected(fusible: dict[str, CountedOperation]) -> list[list[CountedOperation]]:
    """Groups the operations that feed one another, by union-find."""
    if not fusible:
        return []
    computation = next(iter(fusible.values())).computation
    parents = {name: name for name in fusible}

    def root(name: str) -> str:
        while parents[name] != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    # A stage counts the passes that must end before a value exists. Only one stage's operations
    # can share a pass: a norm, for example, needs a row's sum before it can scale the row.
    stages: dict[str, int] = {}
    for name, instruction in computation.instructions.items():
        producers = {}
        for operand in computation.inputs(instruction):
            source, _ = _stored(computation, operand)
            is_fused = source.name in fusible and source.opcode != "reduce"
            is_fused = is_fused and _size(source) >= _size(operand)
            producers[source.name] = stages[source.name] + (not is_fused), is_fused
        stages[name] = max((stage for stage, _ in producers.values()), default=0)
        for producer, (stage, is_fused) in producers.items():
            if is_fused and name in fusible and stage == stages[name]:
                parents[root(producer)] = root(name)
    groups = collections.defaultdict(list)
    for name, op in fusible.items():
        groups[root(name)].append(op)
    return list(groups.values())


def _group_bytes(group: list[CountedOperation]) -> int:
    computation, members = group[0].computation, {op.instruction.name for op in group}
    reads = {
        source.name: size
        for op in group
        for source, size in (_stored(computation, x) for x in computation.inputs(op.instruction))
        if source.name not in members
    }
    writes = (_written_bytes(computation, op.instruction, members) for op in group)
    return sum(reads.values()) + sum(writes)


def _written_bytes(computation: Computation, value: Instruction, members: set[str]) -> int:
    """What readers outside a group need of a value. It is rounded before it is stored."""
    whole = sum(array.bytes for array in value.results)
    needs = (
        _written_bytes(computation, user, members) if user.opcode in _VIEWS else whole
        for user in computation.users[value.name]
        if user.name not in members
    )
    return whole if value is computation.root else min(whole, max(needs, default=0))


def _unfused_bytes(op: CountedOperation) -> int:
    """A gather, a scatter or an update leaves the rest of its array alone."""
    written = sum(array.bytes for array in op.instruction.results)
    if op.kind == "gather":
        return 2 * written
    if op.kind == "dynamic-update-slice":
        return 2 * op.inputs[1].bytes
    if op.kind == "scatter":
        return 3 * op.inputs[-1].bytes
    operands = op.computation.inputs(op.instruction)
    read = sum(_stored(op.computation, operand)[1] for operand in operands)
    return read + _written_bytes(op.computation, op.instruction, set())


def _stored(computation: Computation, value: Instruction) -> tuple[Instruction, int]:
    """The array behind any views, and how many of its bytes are read through them."""
    elements = _size(value)
    while value.opcode in _VIEWS and value.operands:
        value = computation.inputs(value)[0]
        elements = min(elements, _size(value))
    if value.opcode == "iota" or not value.results:
        return value, 0
    return value, Array(value.results[0].dtype, (elements,)).bytes


def _size(value: Instruction) -> int:
    return max((math.prod(array.shape) for array in value.results), default=0)


def _elements(op: CountedOperation) -> int:
    return max(map(_size, (op.instruction, *op.computation.inputs(op.instruction))))
