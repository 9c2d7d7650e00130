"""The mesh axes: their names, what each one splits, and how `auto` sizes are chosen.

A mesh axis is a dimension of the grid of devices. A logical axis is a dimension of an array, such
as `batch` or `heads`. Models name only logical axes, and `LOGICAL_AXIS_RULES` maps those onto the
mesh. A new mesh axis takes a field of `MeshConfig`, a place in `ALL_AXES` and a rule.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self

from tpuframe.config import PositiveInt, Problem, Section
from tpuframe.errors import ConfigError, suggestion
from tpuframe.parallel.memory import state_bytes

CONTEXT = "context"
ALL_AXES = ("data", "fsdp", CONTEXT, "tensor")
"""From the outermost to the innermost. `data` comes first, since only it may cross slices."""
AXES = ("data", "fsdp", "tensor")
"""Those that every mesh has. It has `context` only if that splits something."""

# `model` is what many users' meshes call the tensor axis. An axis that a mesh lacks is skipped.
LOGICAL_AXIS_RULES: Mapping[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "length": (CONTEXT,),
    # Between its attentions and MLPs, a layer has no heads or hidden units for `tensor` to split.
    "residual_length": (CONTEXT, "tensor", "model"),
    # With few rows, `fsdp` is small. So the devices of a row share out the weights too.
    "embed": ("fsdp", CONTEXT),
    "heads": ("tensor", "model"),
    "mlp": ("tensor", "model"),
    "vocab": ("tensor", "model"),
    "model": ("tensor", "model"),
    "shards": ALL_AXES,
}
"""The mesh axes that split each logical axis."""

BATCH_AXES = LOGICAL_AXIS_RULES["batch"]

AxisSizes = Mapping[str, int]
"""The number of devices along each mesh axis, by name, as in `Mesh.shape`."""

# The axes that stay within a slice. The further in one lies, the more often it communicates.
_INNERMOST_FIRST = ALL_AXES[:0:-1]
# Weights, gradients and optimizer state may take this share of HBM; the rest is for activations.
_STATE_SHARE_OF_HBM = 0.25

GATHERED_LENGTH = 1024
"""Up to this length, ring attention gathers a sequence instead of passing it round."""
# The flash kernels pad a shorter shard to this length, and cannot list the tiles of a longer one.
_SHORTEST_SHARD, _LONGEST_SHARD = 128, 220_000


@dataclasses.dataclass(frozen=True)
class MeshConfig(Section):
    """Devices along each axis. `data` replicates weights, and the others split them."""

    data: PositiveInt | Literal["auto"] = "auto"
    fsdp: PositiveInt | Literal["auto"] = "auto"
    tensor: PositiveInt | Literal["auto"] = "auto"
    rules: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """For each logical axis of a user's own, the mesh axis or axes that split it."""
    context: PositiveInt | Literal["auto"] = "auto"
    """Splits each row along its length."""

    def problems(self) -> Iterator[Problem]:
        return ((f"rules.{name}", why) for name, why in rule_problems(self.rules, ALL_AXES))

    def sizes(self) -> dict[str, int]:
        """The axes of the mesh, in order, with their sizes. None of them may still be `auto`."""
        return present_axes({axis: int(getattr(self, axis)) for axis in ALL_AXES})

    def with_sizes(self, sizes: AxisSizes) -> Self:
        changes: dict[str, Any] = {CONTEXT: 1, **sizes}
        return dataclasses.replace(self, **changes)


def present_axes(sizes: AxisSizes) -> dict[str, int]:
    """The shape of the mesh with these sizes, where an axis that is left out has size 1."""
    return {x: sizes.get(x, 1) for x in ALL_AXES if x in AXES or sizes.get(x, 1) > 1}


def shard_count(sizes: AxisSizes, *logical_axes: str) -> int:
    """Into how many pieces a mesh of these sizes splits an array that has these logical axes."""
    mesh_axes = {axis for name in logical_axes for axis in LOGICAL_AXIS_RULES[name]}
    return math.prod(sizes.get(axis, 1) for axis in mesh_axes)


def weight_shards(sizes: AxisSizes, workload: "Workload") -> int:
    """Into how many pieces such a mesh splits a layer's weight matrices."""
    divides = all(n % shard_count(sizes, "embed") == 0 for n in workload.fsdp_dimensions.values())
    return shard_count(sizes, "embed", "mlp") // (1 if divides else shard_count(sizes, "length"))


def rule_problems(rules: Mapping[str, Any], mesh_axes: Sequence[str]) -> Iterator[Problem]:
    for name, rule in rules.items():
        if name in ("batch", "shards", *AXES):
            yield name, "this axis has a fixed place; give yours another name."
        for axis in rule if isinstance(rule, list | tuple) else () if rule is None else [rule]:
            if axis not in mesh_axes:
                expected = f"one of {', '.join(mesh_axes)}, a list of them, or null"
                yield name, f"expected {expected}, got {axis!r}.{suggestion(str(axis), mesh_axes)}"


@dataclasses.dataclass(frozen=True)
class Workload:
    """What the choice of a mesh needs to know about a model and its batch."""

    parameters: int = 0
    fsdp_dimensions: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Sizes that the fsdp axis must divide, by config key."""
    tensor_dimensions: Mapping[str, int] = dataclasses.field(default_factory=dict)
    microbatch_size: int | None = None
    optimizer: str = "adafactor"
    row_length: int | None = None
    """The longest sequence of a row. Without it, `auto` never splits rows."""

    def has_few_rows(self, devices: int) -> bool:
        """Whether a device that took a row for itself would leave others without one."""
        return self.row_length is not None and (self.microbatch_size or devices) < devices

    def shard_length(self, sizes: AxisSizes) -> float:
        return (self.row_length or 0) / shard_count(sizes, "length")


def divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})


def uneven_splits(axes: MeshConfig, workload: Workload) -> list[tuple[str, str]]:
    """A problem for each fixed axis that does not divide what it splits."""
    problems = []
    for axis, sizes in [("fsdp", workload.fsdp_dimensions), ("tensor", workload.tensor_dimensions)]:
        size = getattr(axes, axis)
        uneven = [f"{key}={n}" for key, n in sizes.items() if size != "auto" and n % size]
        if uneven:
            valid = ", ".join(map(str, divisors(math.gcd(*sizes.values()))))
            message = f"{size} does not divide {' or '.join(uneven)}; valid sizes are {valid}."
            problems.append((f"mesh.{axis}", message))
    return problems


def even_meshes(
    axes: MeshConfig, devices: int, slices: int, workload: Workload
) -> list[MeshConfig]:
    """Every way to fill in the `auto` sizes that divides the model, the least split first."""
    return [x for x in _meshes(axes, devices, slices, workload) if not uneven_splits(x, workload)]


def _meshes(axes: MeshConfig, devices: int, slices: int, workload: Workload) -> list[MeshConfig]:
    """Every way to fill in the `auto` sizes so that all sizes multiply to `devices`.

    Where every device has rows of its own, splitting them would leave it as many tokens as before.
    So `auto` splits only rows that are few, or too long for the kernels.
    """
    needs_context = workload.has_few_rows(devices) or workload.shard_length({}) > _LONGEST_SHARD
    if axes.context == "auto" and not needs_context:
        axes = dataclasses.replace(axes, context=1)
    meshes = []
    for within_slice in _factorizations(devices // slices, _INNERMOST_FIRST):
        sizes = {"data": devices // math.prod(within_slice.values()), **within_slice}
        if all(getattr(axes, axis) in ("auto", size) for axis, size in sizes.items()):
            meshes.append(axes.with_sizes(sizes))
    return [x for x in meshes if workload.shard_length(x.sizes()) <= _LONGEST_SHARD] or meshes


def _factorizations(devices: int, axes: Sequence[str]) -> Iterator[dict[str, int]]:
    """All sizes for `axes` whose product divides `devices`, in ascending order."""
    if not axes:
        yield {}
        return
    for size in divisors(devices):
        for rest in _factorizations(devices // size, axes[1:]):
            yield {axes[0]: size, **rest}


def choose_mesh(
    axes: MeshConfig, devices: int, slices: int, hbm_bytes: int | None, workload: Workload
) -> MeshConfig:
    """Fills in the `auto` sizes with the least splitting of weights that leaves room in HBM.

    This is the choice where a step's time cannot be estimated.
    """
    if problems := uneven_splits(axes, workload):
        raise ConfigError(problems)
    meshes = _meshes(axes, devices, slices, workload)
    if not meshes:
        across = f", and only data may cross the {slices} slices" if slices > 1 else ""
        named = AXES if axes.context == "auto" else ALL_AXES
        asked = " x ".join(f"{axis}={getattr(axes, axis)}" for axis in named)
        message = f"{asked} must multiply to the {devices} device(s) in use{across}."
        hint = " To simulate more, set tpu.simulate=true and tpu.num_cores." if devices == 1 else ""
        raise ConfigError([("mesh", f"{message} Change a size or leave it at auto.{hint}")])

    def cost(mesh: MeshConfig) -> tuple[float, ...]:
        sizes = mesh.sizes()
        rows, shards = workload.microbatch_size or devices, shard_count(sizes, "batch")
        misfits_rows = rows % shards != 0 if workload.has_few_rows(devices) else shards > rows
        needless_context = sizes.get(CONTEXT, 0) * (workload.shard_length(sizes) < _SHORTEST_SHARD)
        room = hbm_bytes * _STATE_SHARE_OF_HBM if hbm_bytes else math.inf
        state = state_bytes(workload.parameters, workload.optimizer) / weight_shards(
            sizes, workload
        )
        # Tensor parallelism communicates in every layer's critical path, so it is the last resort.
        inner_axes = (sizes.get(axis, 1) for axis in _INNERMOST_FIRST)
        return misfits_rows, max(0.0, state - room), needless_context, *inner_axes

    even = [mesh for mesh in meshes if not uneven_splits(mesh, workload)]
    if not even:
        raise ConfigError(uneven_splits(min(meshes, key=cost), workload))
    return min(even, key=cost)
