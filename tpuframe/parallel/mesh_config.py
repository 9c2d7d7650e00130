"""The sizes of the mesh axes, and how `auto` ones are chosen."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from tpuframe.config import PositiveInt, Problem, Section
from tpuframe.errors import ConfigError, suggestion
from tpuframe.parallel.memory import state_bytes

AXES = ("data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")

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
    for tensor in divisors(devices // slices):
        for fsdp in divisors(devices // slices // tensor):
            sizes: dict[str, Any] = {
                "data": devices // (fsdp * tensor),
                "fsdp": fsdp,
                "tensor": tensor,
            }
            if all(getattr(axes, axis) in ("auto", size) for axis, size in sizes.items()):
                yield dataclasses.replace(axes, **sizes)


def choose_shape(
    axes: MeshConfig, devices: int, slices: int, hbm_bytes: int | None, workload: Workload
) -> tuple[int, int, int]:
    """The (data, fsdp, tensor) sizes: the least splitting of weights that leaves room in HBM.

    This is the choice where a step's time cannot be estimated.
    """
    if problems := uneven_splits(axes, workload):
        raise ConfigError(problems)
    shapes: list[Any] = [
        tuple(getattr(m, axis) for axis in AXES) for m in _meshes(axes, devices, slices)
    ]
    if not shapes:
        across = f", and only data may cross the {slices} slices" if slices > 1 else ""
        asked = " x ".join(f"{axis}={getattr(axes, axis)}" for axis in AXES)
        message = f"{asked} must multiply to the {devices} device(s) in use{across}."
        hint = " To simulate more, set tpu.simulate=true and tpu.num_cores." if devices == 1 else ""
        raise ConfigError([("mesh", f"{message} Change a size or leave it at auto.{hint}")])

    def splits_evenly(shape: tuple[int, int, int]) -> bool:
        return not uneven_splits(MeshConfig(*shape), workload)

    def cost(shape: tuple[int, int, int]) -> tuple[bool, float, int, int]:
        data, fsdp, tensor = shape
        idle_replicas = data * fsdp > (workload.microbatch_size or devices)
        room = hbm_bytes * _STATE_SHARE_OF_HBM if hbm_bytes else math.inf
        excess = max(
            0.0, state_bytes(workload.parameters, workload.optimizer) / (fsdp * tensor) - room
        )
        # Tensor parallelism communicates in every layer's critical path, so it comes last.
        return idle_replicas, excess, tensor, fsdp

    even = [shape for shape in shapes if splits_evenly(shape)]
    if not even:
        raise ConfigError(uneven_splits(MeshConfig(*min(shapes, key=cost)), workload))
    return min(even, key=cost)
