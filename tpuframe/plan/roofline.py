"""A time for a counted program, where there is no TPU compiler to estimate one.

Each operation takes as long as its padded matmuls at the chip's peak, or as its bytes at the
bandwidth of HBM, whichever is longer. One fitted factor for each kind of operation then brings
this roofline in line with the compiler's estimates.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Literal

from tpuframe.parallel.chips import Chip
from tpuframe.parallel.rates import Rates
from tpuframe.plan import collectives, fusion, mosaic
from tpuframe.plan.cost import Estimate, Operation
from tpuframe.plan.counts import CountedOperation, Counts

Kind = Literal["matmul", "kernel", "beside_matmul", "memory"]

#: The compiler's cycles over the roofline's, as `benchmarks/step_time.py` fits them. Elementwise
#: work beside a matmul is fused into it, and shows in the matmul's factor. `memory` is not fitted.
FACTORS: Mapping[Kind, float] = {
    "matmul": 1.27,
    "kernel": 1.46,
    "beside_matmul": 0.01,
    "memory": 1.0,
}
#: The share by which a compute time may differ from the compiler's estimate.
TIME_ERROR = 0.25
# The compiler estimates about this many cycles for even the smallest operation on arrays.
_LEAST_CYCLES = 1800
# A float32 matmul is several bfloat16 ones, by the precision that it asks for.
_PASSES = {"high": 3, "highest": 6}
_OPEN_LOOP = "a loop whose trip count depends on the data is counted once, as a lower bound"


def roofline(counts: Counts, chip: Chip, devices_per_slice: int | None = None) -> Estimate:
    """What one device does in one run. A loop that depends on data is counted once.

    Give `devices_per_slice` if the program spans several slices.
    """
    rates = Rates.of(chip)
    operations = [
        Operation(
            op.instruction,
            op.part,
            op.runs,
            collectives=collectives.stages(op.instruction, op.collective, devices_per_slice),
        )
        for op in counts.operations
        if op.collective
    ]
    for op, kind, cycles, hbm_bytes in _plain_costs(counts, rates):
        operations.append(
            Operation(
                op.instruction,
                op.part,
                op.runs,
                "kernels" if kind == "kernel" else "xla",
                math.ceil(cycles * FACTORS[kind]),
                hbm_bytes,
            )
        )
    has_open_loop = any(op.open_loops for op in counts.operations)
    return Estimate(tuple(operations), rates, (_OPEN_LOOP,) if has_open_loop else ())


def plain_cycles(counts: Counts, chip: Chip) -> dict[Kind, float]:
    """The roofline's cycles for each kind of operation, before any factor."""
    totals = dict.fromkeys(FACTORS, 0.0)
    for op, kind, cycles, _ in _plain_costs(counts, Rates.of(chip)):
        totals[kind] += op.runs * cycles
    return totals


def _plain_costs(
    counts: Counts, rates: Rates
) -> Iterator[tuple[CountedOperation, Kind, float, int]]:
    """For each fused operation: its kind, and the cycles and HBM bytes of one run."""
    for op, hbm_bytes, is_beside_matmul in fusion.passes(counts):
        kind: Kind = "beside_matmul" if is_beside_matmul else "memory"
        flops = 0
        if op.flops:
            kind, flops = "matmul", _padded_flops(op, rates)
        elif mosaic.is_kernel_call(op.instruction):
            call = mosaic.read_kernel_call(op.computation, op.instruction)
            step_flops = sum(
                rates.padded_flops(each.rows, each.depth, each.columns)
                * (_PASSES["highest"] if each.is_float32 else 1)
                for each in call.matmuls
            )
            kind, hbm_bytes = "kernel", call.hbm_bytes
            flops = step_flops * call.steps(rates.cores) * rates.cores
        compute, transfer = flops / rates.flops_per_cycle, hbm_bytes / rates.hbm_bytes_per_cycle
        yield op, kind, max(compute, transfer, _LEAST_CYCLES), hbm_bytes


def _padded_flops(op: CountedOperation, rates: Rates) -> int:
    """The compiler may hold either operand in the matrix unit, and takes the cheaper."""
    left, result = op.inputs[0], op.instruction.results[0]
    precision = op.instruction.attributes.partition("operand_precision={")[2].partition(",")[0]
    passes = _PASSES.get(precision, 1) if left.dtype == "f32" else 1
    if op.kind == "convolution":
        return passes * op.flops
    depth = op.contracted_size
    batch = math.prod(left.shape[axis] for axis in op.instruction.numbers("lhs_batch_dims"))
    rows = math.prod(left.shape) // (batch * depth)
    columns = math.prod(result.shape) // (batch * rows)
    either = rates.padded_flops(rows, depth, columns), rates.padded_flops(columns, depth, rows)
    return passes * batch * min(either)
