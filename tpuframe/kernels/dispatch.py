"""Where and how a kernel runs: the implementation, the target chip, the interpreter and the mesh.

Importing this module does not import Pallas.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from tpuframe.parallel.chips import Chip, chip_for_device_kind
from tpuframe.parallel.mesh_config import ALL_AXES, LOGICAL_AXIS_RULES

Implementation = Literal["auto", "pallas", "xla"]

Dims = Sequence[Literal["batch", "length", "heads"] | None]
"""What an array's leading dimensions mean to `per_shard`; None stays whole, as do the rest."""


def check_implementation(implementation: str) -> None:
    """Raise a ValueError unless `implementation` is one that the kernels know."""
    if implementation not in get_args(Implementation):
        raise ValueError(
            f"implementation must be 'auto', 'pallas' or 'xla', got {implementation!r}"
        )


def target_chip(*arrays: jax.Array) -> Chip | None:
    """The TPU that the computation being traced will be compiled for, if it is known to be one."""
    device = mesh_of(arrays).abstract_device or jax.devices()[0]
    return chip_for_device_kind(device.device_kind)


def flash_is_preferred(chip: Chip | None) -> bool:
    """Whether `auto` means flash attention. The kernel does not compile for v2 and v3."""
    return chip is not None and chip.name not in ("v2", "v3")


def uses_flash(implementation: Implementation, chip: Chip | None) -> bool:
    return flash_is_preferred(chip) if implementation == "auto" else implementation == "pallas"


def pallas_call(kernel: Callable[..., None], out_shape: Any, **options: Any) -> Callable[..., Any]:
    """`pl.pallas_call`, compiled when the compile target is a TPU and interpreted otherwise.

    Call it inside `per_shard`. Pallas itself applies `pltpu.force_tpu_interpret_mode`.
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    def call(*operands: Any) -> Any:
        arrays = jax.tree.leaves(operands)
        varying = _varying_axes(arrays)
        axis_type = jax.sharding.ManualAxisType(varying=varying)
        outputs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=axis_type), out_shape
        )
        compiled = pl.pallas_call(kernel, outputs, **options)
        # Only the slower of the two interpreters works in a user's shard_map with check_vma on.
        interpreter = pltpu.InterpretParams() if varying else True
        interpreted = pl.pallas_call(kernel, outputs, interpret=interpreter, **options)

        device = mesh_of(arrays).abstract_device
        if device is None:
            return jax.lax.platform_dependent(*operands, tpu=compiled, default=interpreted)
        return (compiled if "TPU" in device.device_kind else interpreted)(*operands)

    return call


def per_shard(
    function: Callable[..., Any],
    operands: Sequence[jax.Array | None],
    in_dims: Sequence[Dims],
    out_dims: Dims,
    length_axis: str | None = None,
) -> Any:
    """Run `function(*operands)` on each device's share, since XLA cannot partition a kernel.

    The first operand sets the sizes of "batch" and "heads"; another may have size 1 there, or be
    None. Each is split over the mesh axes that `_may_split` allows, as far as the sizes divide.
    Explicit axes split what they split in the first operand. The gradient of an operand that
    devices share is summed over them. "length" is split over `length_axis`, which must divide it.
    """
    arrays = [x for x in operands if x is not None]
    mesh = mesh_of(arrays)
    varying = _varying_axes(arrays)
    operands = [x if x is None else _vary_over(x, varying) for x in operands]
    free_axes = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
    if not free_axes:
        return function(*operands)
    if varying and target_chip(*arrays) is None:
        raise ValueError(
            "JAX cannot interpret a Pallas kernel in a shard_map that checks types and covers only "
            "part of the mesh; pass it check_vma=False, or use implementation='xla'"
        )

    axes = _assign_axes(mesh, arrays[0], in_dims[0], length_axis)
    specs = [
        None if x is None else _spec(_without_broadcasts(dims, x), axes)
        for x, dims in zip(operands, in_dims, strict=True)
    ]
    if mesh.explicit_axes:
        operands = [
            x if x is None else jax.reshard(x, _explicit_part(spec, mesh))
            for x, spec in zip(operands, specs, strict=True)
        ]
    sharded = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=_spec(out_dims, axes),
        axis_names=free_axes,
        check_vma=bool(varying),
    )
    # Outside jit, shard_map would dispatch every operation of the function on its own.
    return jax.jit(sharded)(*operands)


def head_shards(x: jax.Array, dims: Dims) -> int:
    """Into how many pieces `per_shard` splits the heads when `x` is its first operand."""
    mesh = mesh_of([x])
    return math.prod(mesh.shape[axis] for axis in _assign_axes(mesh, x, dims)["heads"])


def mesh_of(arrays: Sequence[jax.Array]) -> AbstractMesh:
    """The ambient mesh, else the first that an array is sharded over, else the empty mesh."""
    ambient = jax.sharding.get_abstract_mesh()
    meshes = [ambient, *(jax.typeof(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), ambient)


def _varying_axes(arrays: Sequence[jax.Array]) -> frozenset[str]:
    """The axes of an enclosing, type-checked shard_map along which some array differs."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def _vary_over(x: jax.Array, axes: frozenset[str]) -> jax.Array:
    return jax.lax.pcast(x, tuple(sorted(axes - _varying_axes([x]))), to="varying")


def _assign_axes(
    mesh: AbstractMesh, x: jax.Array, dims: Dims, length_axis: str | None = None
) -> dict[str, tuple[str, ...]]:
    """The mesh axes that split each named dimension of `x`."""
    axes: dict[str, tuple[str, ...]] = {"length": _as_tuple(length_axis)}
    for dim, size, explicit in zip(dims, x.shape, jax.typeof(x).sharding.spec, strict=False):
        if dim is None or dim == "length":
            continue
        chosen = _as_tuple(explicit)
        for axis in mesh.auto_axes:
            shards = math.prod(mesh.shape[name] for name in (*chosen, axis))
            if axis != length_axis and _may_split(axis, dim) and size % shards == 0:
                chosen += (axis,)
        axes[dim] = chosen
    return axes


def _may_split(mesh_axis: str, dim: str) -> bool:
    """tpuframe's mesh axes split only what their rules say.

    A user's own mesh may call its data axis anything, so an axis that is unknown splits the batch.
    """
    is_known = mesh_axis in ALL_AXES or mesh_axis in LOGICAL_AXIS_RULES["heads"]
    return mesh_axis in LOGICAL_AXIS_RULES[dim] if is_known else dim == "batch"


def _without_broadcasts(dims: Dims, x: jax.Array) -> Dims:
    return [dim if size > 1 else None for dim, size in zip(dims, x.shape, strict=False)]


def _spec(dims: Dims, axes: dict[str, tuple[str, ...]]) -> PartitionSpec:
    return PartitionSpec(*((axes.get(dim) or None) if dim else None for dim in dims))


def _explicit_part(spec: Any, mesh: AbstractMesh) -> NamedSharding:
    kept = (tuple(a for a in _as_tuple(entry) if a in mesh.explicit_axes) or None for entry in spec)
    return NamedSharding(mesh, PartitionSpec(*kept))


def _as_tuple(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())
