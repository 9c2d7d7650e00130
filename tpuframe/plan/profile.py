"""Where the estimated cycles of a program go, as text."""

import re
from collections.abc import Iterable, Sequence

from tpuframe.plan.cost import CATEGORIES, Estimate, Operation


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> str:
    """Plain columns; the first `left` of them hold text and the rest numbers."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def millions(count: float) -> str:
    return f"{count / 1e6:,.3f}"


def parts_table(estimate: Estimate) -> str:
    cycles = estimate.cycles
    split = estimate.cycles_by(lambda op: (op.part, op.category))
    rows = [
        (part, [*(split.get((part, category), 0) for category in CATEGORIES), total])
        for part, total in estimate.cycles_by(lambda op: op.part).items()
    ]
    rows.append(("total", list(cycles.values())))
    return table(
        ["M cycles", *cycles, "share"],
        [
            (name, *map(millions, row), f"{row[-1] / max(cycles['total'], 1):.0%}")
            for name, row in rows
        ],
    )


def kernels_table(estimate: Estimate) -> str:
    header = ["Kernel", "Largest array", "Source", "Runs", "Steps", "Bundles a step"]
    return table(
        [*header, "Compute, M", "HBM, M", "All runs, M"],
        [
            (
                kernel.call.name,
                max(kernel.call.operands + kernel.call.results, key=lambda array: array.bytes),
                kernel.source,
                runs,
                kernel.steps,
                kernel.schedule.bundles_per_step if kernel.schedule else "-",
                *map(millions, (kernel.compute_cycles, kernel.hbm_cycles, runs * kernel.cycles)),
            )
            for kernel, runs in estimate.kernel_runs
        ],
        left=3,
    )


def operations_table(estimate: Estimate, limit: int) -> str:
    """The costliest operations, with those that differ only in their layer taken together."""
    cycles = estimate.cycles_by(_signature)
    runs = dict.fromkeys(cycles, 0)
    for operation in estimate.operations:
        if operation.cycles:
            runs[_signature(operation)] += operation.runs
    return table(
        ["Part", "Source", "Operation", "Result", "Scope", "Runs", "M cycles"],
        [(*key, runs[key], millions(total)) for key, total in list(cycles.items())[:limit]],
        left=5,
    )


def profile(estimate: Estimate, operations: int = 30) -> str:
    """Cycles by part of the model, by kernel and by operation."""
    sections = [parts_table(estimate)]
    if estimate.kernel_runs:
        sections.append(kernels_table(estimate))
    sections.append(operations_table(estimate, operations))
    kinds = estimate.collective_bytes_by_kind.items()
    sections += [", ".join(f"{kind} {size / 1e6:,.1f} MB" for kind, size in kinds)]
    sections += [f"Warning: {warning}" for warning in estimate.warnings]
    return "\n\n".join(filter(None, sections))


def _signature(operation: Operation) -> tuple[str, ...]:
    instruction = operation.instruction
    largest = max(instruction.results, key=lambda array: array.bytes, default="")
    direction = "backward " if "transpose(" in instruction.op_name else ""
    scope = direction + "/".join(instruction.op_name.split("/")[-2:])
    name = re.sub(r"\..*", "", instruction.name)
    return operation.part, operation.category, name[:32], str(largest), scope[:56]
