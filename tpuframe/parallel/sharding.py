"""Turns the logical axes of an array into its place on the mesh."""

import math
from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from tpuframe.errors import UserError, suggestion
from tpuframe.parallel.mesh_config import AXES, BATCH_AXES

LogicalAxes = Sequence[str | None]

_RULES: dict[str, tuple[str, ...]] = {
    "batch": BATCH_AXES,
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "shards": AXES,
} | {axis: (axis,) for axis in AXES}

# Below this many elements, splitting an array costs more in collectives than it saves.
_SMALL = 4096


def partition_spec(
    axes: LogicalAxes | None, shape: Sequence[int], mesh: Mesh | AbstractMesh
) -> PartitionSpec:
    """A dimension that its mesh axes do not divide stays whole.

    Without logical axes, the first dimension that can be is split over `fsdp`.
    """
    if axes is None:
        return spread(PartitionSpec(), "fsdp", shape, mesh)
    if len(axes) != len(shape):
        raise UserError(f"logical_axes={tuple(axes)} needs one entry for each axis of {shape}.")
    entries = []
    free = set(mesh.axis_names)
    for name, size in zip(axes, shape, strict=True):
        if name is not None and name not in _RULES:
            hint = suggestion(str(name), _RULES)
            raise UserError(
                f"unknown logical axis {name!r}; use {', '.join(_RULES)} or None.{hint}"
            )
        over = tuple(axis for axis in (_RULES[name] if name else ()) if axis in free)
        divides = bool(over) and size % _count(over, mesh) == 0
        entries.append(over if divides else None)
        free -= set(over if divides else ())
    return PartitionSpec(*entries)


def spread(
    spec: PartitionSpec, axis: str, shape: Sequence[int], mesh: Mesh | AbstractMesh
) -> PartitionSpec:
    """`spec`, also split over the mesh axis `axis` along the first dimension that allows it."""
    entries = [(e,) if isinstance(e, str) else tuple(e or ()) for e in spec]
    entries += [()] * (len(shape) - len(entries))
    if math.prod(shape) < _SMALL or mesh.shape[axis] == 1 or any(axis in e for e in entries):
        return spec
    for index, size in enumerate(shape):
        if size % _count((*entries[index], axis), mesh) == 0:
            entries[index] += (axis,)
            return PartitionSpec(*(entry or None for entry in entries))
    return spec


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Pins an activation to its logical axes. Does nothing unless a tpuframe mesh is set."""
    mesh = jax.sharding.get_abstract_mesh()
    if not set(AXES) <= set(mesh.auto_axes) or mesh.size == 1:
        return x
    return jax.lax.with_sharding_constraint(x, partition_spec(axes, x.shape, mesh))


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def batch_shards(mesh: Mesh | AbstractMesh) -> int:
    """The number of pieces that a batch is split into."""
    return _count([axis for axis in BATCH_AXES if axis in mesh.axis_names], mesh)


def _count(axes: Sequence[str], mesh: Mesh | AbstractMesh) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)
