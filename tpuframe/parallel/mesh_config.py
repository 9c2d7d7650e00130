"""The mesh axes: their names, what each one splits, and how `auto` sizes are chosen.

A mesh axis is a dimension of the grid of devices. A logical axis is a dimension of an array, such
as `batch` or `heads`. Models name only logical axes, and `LOGICAL_AXIS_RULES` maps those onto the
mesh. A new mesh axis takes a field of `MeshConfig`, a place in `AXES` and a rule.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self

from tpuframe.config import PositiveInt, Problem, Section
from tpuframe.errors import ConfigError, suggestion
from tpuframe.parallel.memory import state_bytes

AXES = ("data", "fsdp", "tensor")
"""From the outermost to the innermost. `data` comes first, since only it may cross slices."""

# `model` is what many users' meshes call the tensor axis. An axis that a mesh lacks is skipped.
LOGICAL_AXIS_RULES: Mapping[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "length": (),
    "embed": ("fsdp",),
    "heads": ("tensor", "model"),
    "mlp": ("tensor", "model"),
    "vocab": ("tensor", "model"),
    "model": ("tensor", "model"),
    "shards": AXES,
}
"""The mesh axes that split each logical axis."""

BATCH_AXES = LOGICAL_AXIS_RULES["batch"]

AxisSizes = Mapping[str, int]
"""The number of devices along each mesh axis, by name, as in `Mesh.shape`."""

# The axes that stay within a slice. The further in one lies, the more often it communicates.
_INNERMOST_FIRST = AXES[:0:-1]
# Weights, gradients and optimizer state may take this share of HBM; the rest is for activations.
_STATE_SHARE_OF_HBM = 0.25


@dataclasses.dataclass(frozen=True)
class MeshConfig(Section):
    """Devices along each axis. `data` replicates weights; `fsdp` and `tensor` split them."""

    data: PositiveInt | Literal["auto"] = "auto"
    fsdp: PositiveInt | Literal["auto"] = "auto"
    tensor: PositiveInt | Literal["auto"] = "auto"
    rules: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """For each logical axis of a user's own, the mesh axis or axes that split it."""

    def problems(self) -> Iterator[Problem]:
        return ((f"rules.{name}", message) for name, message in rule_problems(self.rules, AXES))

    def sizes(self) -> dict[str, int]:
        """The size of each axis, in the order of `AXES`. None of them may still be `auto`."""
        return {axis: int(getattr(self, axis)) for axis in AXES}

    def with_sizes(self, sizes: AxisSizes) -> Self:
        changes: dict[str, Any] = dict(sizes)
        return dataclasses.replace(self, **changes)


def shard_count(sizes: AxisSizes, *logical_axes: str) -> int:
    """Into how many pieces a mesh of these sizes splits an array that has these logical axes."""
    mesh_axes = {axis for name in logical_axes for axis in LOGICAL_AXIS_RULES[name]}
    return math.prod(sizes.get(axis, 1) for axis in mesh_axes)


def weight_shards(sizes: AxisSizes) -> int:
    """Into how many pieces such a mesh splits a layer's weight matrices."""
    return shard_count(sizes, "embed", "mlp")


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
    return [mesh for mesh in _meshes(axes, devices, slices) if not uneven_splits(mesh, workload)]


def _meshes(axes: MeshConfig, devices: int, slices: int) -> Iterator[MeshConfig]:
    """Every way to fill in the `auto` sizes so that all sizes multiply to `devices`."""
    for within_slice in _factorizations(devices // slices, _INNERMOST_FIRST):
        sizes = {"data": devices // math.prod(within_slice.values()), **within_slice}
        if all(getattr(axes, axis) in ("auto", size) for axis, size in sizes.items()):
            yield axes.with_sizes(sizes)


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
    meshes = list(_meshes(axes, devices, slices))
    if not meshes:
        across = f", and only data may cross the {slices} slices" if slices > 1 else ""
        asked = " x ".join(f"{axis}={getattr(axes, axis)}" for axis in AXES)
        message = f"{asked} must multiply to the {devices} device(s) in use{across}."
        hint = " To simulate more, set tpu.simulate=true and tpu.num_cores." if devices == 1 else ""
        raise ConfigError([("mesh", f"{message} Change a size or leave it at auto.{hint}")])

    def cost(mesh: MeshConfig) -> tuple[float, ...]:
        sizes = mesh.sizes()
        has_idle_replicas = shard_count(sizes, "batch") > (workload.microbatch_size or devices)
        room = hbm_bytes * _STATE_SHARE_OF_HBM if hbm_bytes else math.inf
        state = state_bytes(workload.parameters, workload.optimizer) / weight_shards(sizes)
        # Tensor parallelism communicates in every layer's critical path, so it is the last resort.
        return has_idle_replicas, max(0.0, state - room), *(sizes[x] for x in _INNERMOST_FIRST)

    even = [mesh for mesh in meshes if not uneven_splits(mesh, workload)]
    if not even:
        raise ConfigError(uneven_splits(min(meshes, key=cost), workload))
    return min(even, key=cost)
