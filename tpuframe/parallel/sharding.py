"""Turns the logical axes of an array into its place on the mesh."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from tpuframe.errors import ConfigError, UserError, suggestion
from tpuframe.parallel.mesh_config import (
    AXES,
    BATCH_AXES,
    LOGICAL_AXIS_RULES,
    rule_problems,
    shard_count,
)

LogicalAxes = Sequence[str | Sequence[str] | None]
AxisRules = Mapping[str, str | Sequence[str] | None]
"""The mesh axes that split each logical axis."""

_OWN_RULES: contextvars.ContextVar[AxisRules | None] = contextvars.ContextVar("rules", default=None)

# Below this many elements, splitting an array costs more in collectives than it saves.
_SMALL = 4096


@contextlib.contextmanager
def logical_axis_rules(rules: AxisRules, mesh: Mesh) -> Iterator[None]:
    """Adds a user's logical axes. Within it, one that has no rule is an error.

    Elsewhere such an axis stays whole, so that a model loads without its run's settings.
    """
    if problems := list(rule_problems(rules, mesh.axis_names)):
        raise ConfigError([(f"axis_rules.{name}", message) for name, message in problems])
    token = _OWN_RULES.set(rules)
    try:
        yield
    finally:
        _OWN_RULES.reset(token)


@contextlib.contextmanager
def unsplit(*logical_axes: str) -> Iterator[None]:
    """Within it, no mesh axis splits these logical axes. The other rules stay."""
    token = _OWN_RULES.set({**(_OWN_RULES.get() or {}), **dict.fromkeys(logical_axes)})
    try:
        yield
    finally:
        _OWN_RULES.reset(token)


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
        over = tuple(axis for axis in _mesh_axes(name, mesh) if axis in free)
        divides = bool(over) and size % _count(over, mesh) == 0
        entries.append(over if divides else None)
        free -= set(over if divides else ())
    return PartitionSpec(*entries)


def spread(
    spec: PartitionSpec, axis: str, shape: Sequence[int], mesh: Mesh | AbstractMesh
) -> PartitionSpec:
    """`spec`, also split over the mesh axis `axis` along the first dimension that allows it."""
    entries = [_as_tuple(entry) for entry in spec]
    entries += [()] * (len(shape) - len(entries))
    if math.prod(shape) < _SMALL or mesh.shape[axis] == 1 or any(axis in e for e in entries):
        return spec
    for index, size in enumerate(shape):
        if size % _count((*entries[index], axis), mesh) == 0:
            entries[index] += (axis,)
            return PartitionSpec(*(entry or None for entry in entries))
    return spec


def is_standard_mesh(mesh: AbstractMesh) -> bool:
    """Whether `mesh` has all of tpuframe's axes, and leaves them to the compiler."""
    return set(AXES) <= set(mesh.auto_axes)


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Pins an activation to its logical axes. Does nothing unless a tpuframe mesh is set."""
    mesh = jax.sharding.get_abstract_mesh()
    if not is_standard_mesh(mesh) or mesh.size == 1:
        return x
    return jax.lax.with_sharding_constraint(x, partition_spec(axes, x.shape, mesh))


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def batch_shards(mesh: Mesh | AbstractMesh) -> int:
    """The number of pieces that a batch is split into."""
    return shard_count(mesh.shape, "batch")


def bytes_per_device(arrays: object) -> int:
    """What one device holds of a pytree of arrays, or of sharded `ShapeDtypeStruct`s."""
    placed = (x for x in jax.tree.leaves(arrays) if hasattr(x, "sharding"))
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in placed)


def _mesh_axes(logical: str | Sequence[str] | None, mesh: Mesh | AbstractMesh) -> tuple[str, ...]:
    """The mesh axes that the rules give to one dimension. A mesh axis may also be named itself."""
    own = _OWN_RULES.get()
    rules: dict[str, str | Sequence[str] | None] = {x: x for x in (*AXES, *mesh.axis_names)}
    # A rule that splits nothing does not hide a user's mesh axis of the same name.
    rules |= {name: axes or rules.get(name) for name, axes in LOGICAL_AXIS_RULES.items()}
    rules |= own or {}
    names = _as_tuple(logical)
    if own is not None and (unknown := [name for name in names if name not in rules]):
        raise UserError(
            f"unknown logical axis {unknown[0]!r}; use {', '.join(rules)} or None, or map it onto "
            f"the mesh with mesh.rules.{unknown[0]}=fsdp in a config or axis_rules in Python."
            + suggestion(str(unknown[0]), rules)
        )
    return tuple(dict.fromkeys(axis for name in names for axis in _as_tuple(rules.get(name))))


def _as_tuple(entry: str | Sequence[str] | None) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def _count(axes: Sequence[str], mesh: Mesh | AbstractMesh) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)
