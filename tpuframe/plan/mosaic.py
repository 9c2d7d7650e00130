"""The grid and the HBM traffic of a Pallas call, read from the Mosaic module inside the HLO."""

import base64
import dataclasses
import functools
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.experimental.mosaic.dialects import tpu as tpu_dialect
from jax.extend.mlir import ir

from tpuframe.plan.hlo import VMEM, Array, Computation, Instruction


@dataclasses.dataclass(frozen=True)
class Window:
    """The block of one operand or result that a grid step sees."""

    block: tuple[int, ...]
    grid_axes: frozenset[int]
    """The axes that its index map reads."""


class Matmul(NamedTuple):
    """[rows, depth] @ [depth, columns] inside a kernel. A batch axis counts as more rows."""

    rows: int
    depth: int
    columns: int
    is_float32: bool


class _Body(NamedTuple):
    name: str
    grid: tuple[int, ...]
    parallel_axes: tuple[int, ...]
    windows: tuple[Window, ...]
    matmuls: tuple[Matmul, ...]


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """One Pallas call. Calls that differ only in where their arrays lie compare equal."""

    name: str
    config: str
    """The backend configuration as JSON, which holds the kernel itself."""
    operands: tuple[Array, ...]
    results: tuple[Array, ...]
    aliases: tuple[tuple[int, int], ...]
    """Pairs of operand and result that share a buffer."""
    grid: tuple[int, ...]
    """A size of 0 is only known when the program runs."""
    parallel_axes: tuple[int, ...]
    windows: tuple[Window, ...]
    """For the last operands and the results. Scalars that are prefetched have none."""
    matmuls: tuple[Matmul, ...] = dataclasses.field(default=(), repr=False)
    """Those of one grid step, if every branch runs and every loop runs once."""

    def steps(self, cores: int) -> int:
        """Grid steps on the busiest core. The cores of a device share one parallel axis."""
        grid = [max(size, 1) for size in self.grid]
        sizes = [grid[axis] for axis in self.parallel_axes if grid[axis] > 1]
        shared = min(sizes, key=lambda size: size % cores, default=1)
        return math.prod(grid) // shared * math.ceil(shared / cores)

    @property
    def vmem_bytes(self) -> int:
        """The size of the arrays that the compiler keeps whole in VMEM for this call."""
        return sum(a.bytes for a in self.operands + self.results if a.memory_space == VMEM)

    @property
    def hbm_bytes(self) -> int:
        """Padded bytes, if a block moves whenever a grid axis that its index depends on does.

        Arrays in VMEM are charged too: something had to bring them there.
        """
        arrays = (*self.operands, *self.results)
        windows = (None,) * (len(arrays) - len(self.windows)) + self.windows
        return sum(
            math.ceil(array.padded_bytes * self._passes(array, window))
            for array, window in zip(arrays, windows, strict=True)
        )

    def _passes(self, array: Array, window: Window | None) -> float:
        """How many times over the array is moved; at least once."""
        if window is None or len(window.block) != len(array.shape):
            return 1
        moving = [axis for axis in window.grid_axes if self.grid[axis] > 1]
        fetches = math.prod(self.grid[: max(moving, default=-1) + 1])
        sides = zip(array.shape, window.block, strict=True)
        return max(1, fetches / math.prod(math.ceil(size / side) for size, side in sides))


def is_kernel_call(instruction: Instruction) -> bool:
    return instruction.attribute("custom_call_target") == "tpu_custom_call"


def read_kernel_call(computation: Computation, instruction: Instruction) -> KernelCall:
    backend = instruction.backend_config
    config = {
        "custom_call_config": dict(backend["custom_call_config"]),
        "scoped_memory_configs": backend.get("scoped_memory_configs", []),
    }
    config["custom_call_config"].pop("debug_locations", None)
    aliasing = re.search(r"output_to_operand_aliasing=\{(.*?\))\}", instruction.attributes)
    pairs = re.findall(r"\{(\d*)\}: \((\d+)", aliasing[1]) if aliasing else []
    body = _read_body(config["custom_call_config"]["body"])
    return KernelCall(
        config=json.dumps(config, sort_keys=True),
        operands=tuple(computation.input_arrays(instruction)),
        results=tuple(instruction.results),
        aliases=tuple((int(operand), int(result or 0)) for result, operand in pairs),
        **body._asdict(),
    )


@functools.lru_cache(maxsize=64)
def _read_body(body: str) -> _Body:
    with ir.Context() as context:
        tpu_dialect.register_dialect(context)  # JAX 0.10 cannot parse a memory space without it.
        context.allow_unregistered_dialects = True
        module: Any = ir.Module.parse(base64.b64decode(body))
        functions = {op.attributes["sym_name"].value: op for op in module.body.operations}
        name, kernel = next(iter(functions.items()))

        def listed(key: str) -> list[Any]:
            return list(kernel.attributes[key]) if key in kernel.attributes else []

        grid = tuple(max(size, 0) for size in listed("iteration_bounds"))
        semantics = enumerate(listed("dimension_semantics"))
        parallel_axes = tuple(axis for axis, kind in semantics if "<parallel>" in str(kind))
        windows = tuple(
            Window(
                tuple(window["window_bounds"]),
                _axes_read(functions[window["transform_indices"].value], len(grid)),
            )
            if "transform_indices" in window
            else Window((), frozenset())
            for window in listed("window_params")
        )
        return _Body(name, grid, parallel_axes, windows, _matmuls(kernel))


def _matmuls(kernel: Any) -> tuple[Matmul, ...]:
    found = []

    def visit(operation: Any) -> ir.WalkResult:
        if operation.name.endswith("tpu.matmul"):
            left, result = operation.operands[0].type, operation.results[0].type
            rows = math.prod(result.shape[:-1])
            depth = math.prod(left.shape) // rows
            found.append(Matmul(rows, depth, result.shape[-1], str(left.element_type) == "f32"))
        return ir.WalkResult.ADVANCE

    kernel.operation.walk(visit)
    return tuple(found)


def _axes_read(index_map: Any, rank: int) -> frozenset[int]:
    """The grid axes, which are its first arguments, on which an index map's result depends."""
    (block,) = index_map.regions[0].blocks
    *operations, returned = block.operations
    needed = set(returned.operands)
    for operation in reversed(operations):
        if needed.intersection(operation.results):
            needed.update(_values_used(operation))
    return frozenset(axis for axis in range(rank) if block.arguments[axis] in needed)


def _values_used(operation: Any) -> Iterator[Any]:
    yield from operation.operands
    for region in operation.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from _values_used(inner)
