"""Turns the logical axes of an array into its place on the mesh."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from tpuframe.errors import ConfigError, UserError, suggestion
from tpuframe.parallel.mesh_config import (
    ALL_AXES,
    AXES,
    BATCH_AXES,
    CONTEXT,
    LOGICAL_AXIS_RULES,
    rule_problems,
    shard_count,
)

LogicalAxes = Sequence[str | Sequence[str] | None]
AxisRules = Mapping[str, str | Sequence[str] | None]
"""The mesh axes that split each logical axis."""

_OWN_RULES: contextvars.ContextVar[AxisRules | None] = contextvars.ContextVar("rules", default=None)

_HAS_WHOLE_LENGTHS = contextvars.ContextVar("whole_lengths", default=False)

# Below this many elements, splitting an array costs more in collectives than it saves.
_SMALL = 4096


@contextlib.contextmanager
def logical_axis_rules(rules: AxisRules, mesh: Mesh) -> Iterator[None]:
    """Adds a user's logical axes. Within it, one that has no rule is an error.

    Elsewhere such an axis stays whole, so that a model loads without its run's settings.
    """
    if problems := list(rule_problems(rules, [*dict.fromkeys(ALL_AXES + mesh.axis_names)])):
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


@contextlib.contextmanager
def whole_lengths() -> Iterator[None]:
    """For code that calls layers on arrays whose second dimension is not the length of a row.

    A step of decoding has its beams there, and a chunk of the loss the tokens of one device.
    """
    token = _HAS_WHOLE_LENGTHS.set(True)
    try:
        yield
    finally:
        _HAS_WHOLE_LENGTHS.reset(token)


def has_whole_lengths() -> bool:
    return _HAS_WHOLE_LENGTHS.get()


def partition_spec(
    axes: LogicalAxes | None, shape: Sequence[int], mesh: Mesh | AbstractMesh
) -> PartitionSpec:
    """A dimension that its mesh axes do not divide stays whole, or does without `context`.

    Without logical axes, the first dimension that can be is split over `fsdp` and `context`.
    """
    if axes is None:
        spec = spread(PartitionSpec(), "fsdp", shape, mesh)
        return spread(spec, CONTEXT, shape, mesh) if CONTEXT in mesh.shape else spec
    if len(axes) != len(shape):
        raise UserError(f"logical_axes={tuple(axes)} needs one entry for each axis of {shape}.")
    entries = []
    free = set(mesh.axis_names)
    for name, size in zip(axes, shape, strict=True):
        over = tuple(axis for axis in _mesh_axes(name, mesh) if axis in free)
        if size % _count(over, mesh):
            over = tuple(axis for axis in over if axis != CONTEXT)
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


def without_context(spec: PartitionSpec) -> PartitionSpec:
    """`spec` for a weight that every device of a ring holds alike."""
    return PartitionSpec(*(tuple(x for x in _as_tuple(e) if x != CONTEXT) or None for e in spec))


def is_standard_mesh(mesh: AbstractMesh) -> bool:
    """Whether `mesh` has all of tpuframe's axes, and leaves them to the compiler."""
    return set(AXES) <= set(mesh.auto_axes)


def constrain(x: jax.Array, *axes: str | Sequence[str] | None) -> jax.Array:
    """Pins an activation to its logical axes. Does nothing unless a tpuframe mesh is set."""
    mesh = jax.sharding.get_abstract_mesh()
    if not is_standard_mesh(mesh) or mesh.size == 1:
        return x
    # Inside a program, the compiler pads a length that the context axis does not divide.
    shape = list(x.shape)
    if "length" in axes[: x.ndim]:
        shape[axes.index("length")] += -shape[axes.index("length")] % length_shards(mesh)
    return jax.lax.with_sharding_constraint(x, partition_spec(axes, shape, mesh))


def batch_sharding(mesh: Mesh, shape: Sequence[int] = ()) -> NamedSharding:
    """For an array of a batch. Given its shape, `context` splits its length too, if it can."""
    splits_length = CONTEXT in mesh.shape and len(shape) > 1 and shape[1] % mesh.shape[CONTEXT] == 0
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES, *[CONTEXT] * splits_length))


def length_shards(mesh: Mesh | AbstractMesh | None = None) -> int:
    """The number of pieces that each row is split into, by default on the mesh that is set."""
    mesh = jax.sharding.get_abstract_mesh() if mesh is None else mesh
    return mesh.shape[CONTEXT] if CONTEXT in mesh.auto_axes and not has_whole_lengths() else 1


class TokenShards(NamedTuple):
    """How the tokens of [batch, length, ...] arrays are shared out among the devices."""

    rows: int
    length: int
    row_shards: int
    length_shards: int

    @classmethod
    def of(cls, shape: Sequence[int]) -> "TokenShards":
        """On the mesh that is set."""
        mesh = jax.sharding.get_abstract_mesh()
        row_shards = batch_shards(mesh) if shape[0] % batch_shards(mesh) == 0 else 1
        return cls(shape[0], shape[1], row_shards, length_shards(mesh))

    @property
    def shards(self) -> int:
        return self.row_shards * self.length_shards

    @property
    def tokens(self) -> int:
        """In each shard, with any padding."""
        return self.rows // self.row_shards * -(-self.length // self.length_shards)

    @property
    def mesh_axes(self) -> tuple[str, ...]:
        """Those over which the shards lie."""
        return BATCH_AXES * (self.row_shards > 1) + (CONTEXT,) * (self.length_shards > 1)

    @property
    def logical_axes(self) -> tuple[str, ...]:
        """What `constrain` takes for the first dimension of a result of `split`."""
        return self.mesh_axes if self.length_shards > 1 else ("batch",)

    def split(self, x: jax.Array) -> jax.Array:
        """To [shards, tokens, ...], padded with zeros. No token changes device."""
        rest = x.shape[2:]
        if self.length_shards > 1:
            x = jnp.pad(x, [(0, 0), (0, -self.length % self.length_shards)] + [(0, 0)] * len(rest))
            x = x.reshape(
                self.row_shards, self.rows // self.row_shards, self.length_shards, -1, *rest
            )
            x = x.swapaxes(1, 2)
        return x.reshape(self.shards, self.tokens, *rest)

    def join(self, x: jax.Array) -> jax.Array:
        """The inverse of `split`."""
        rest = x.shape[2:]
        if self.length_shards > 1:
            x = x.reshape(
                self.row_shards, self.length_shards, self.rows // self.row_shards, -1, *rest
            )
            x = x.swapaxes(1, 2).reshape(self.rows, -1, *rest)[:, : self.length]
        return x.reshape(self.rows, self.length, *rest)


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
    rules: dict[str, str | Sequence[str] | None] = {x: x for x in (*ALL_AXES, *mesh.axis_names)}
    rules |= LOGICAL_AXIS_RULES
    if "length" in mesh.axis_names:  # A user's mesh axis of that name keeps its meaning.
        rules["length"] = "length"
    rules |= own or {}
    if has_whole_lengths():
        rules |= {"length": None, "residual_length": None}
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
