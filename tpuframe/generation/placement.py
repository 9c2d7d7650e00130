"""Where a model's weights lie while it generates.

Training splits weights over `fsdp` and gathers them in every step, which a large batch repays.
Decoding would gather the whole decoder for every token. So generation makes one copy of the
weights in the compute type: whole on every device if that fits, and otherwise split over `tensor`,
which exchanges only activations. A `context` axis stays, and splits the inputs but no weight.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.generation.batching import mesh_of
from tpuframe.layers.attention import Attention
from tpuframe.parallel.chips import Chip, chip_for_device_kind
from tpuframe.parallel.mesh import device_memory
from tpuframe.parallel.mesh_config import ALL_AXES, CONTEXT, divisors, present_axes
from tpuframe.parallel.sharding import (
    bytes_per_device,
    length_shards,
    partition_spec,
    without_context,
)

Model = TypeVar("Model")

# The copy may take this share of the free HBM. The rest is for the KV cache and the encoder.
_SHARE_OF_FREE_HBM = 0.5
# A wider split has each device read fewer weights for a token, but its all-reduces grow.
_PREFERRED_TENSOR_SIZE = 8


def place_for_generation(
    model: Model,
    *,
    chip: Chip | None = None,
    beside: Any = (),
    keeps_tensor: bool = True,
    frees_original: bool = False,
) -> Model:
    """The model with its weights rounded to the compute type and moved, device to device.

    A model that is in place already comes back as it is. `chip` is the one that the devices
    simulate. `beside` holds other arrays that stay on the devices, such as an optimizer's state.
    Without `keeps_tensor`, the mesh's `tensor` axis may shrink as well as grow. With
    `frees_original`, the caller will drop `model`, which then need not leave room for the cache.
    A model of `ShapeDtypeStruct`s gives another such model.
    """
    graph, state = nnx.split(model)
    arrays, structure = jax.tree.flatten(state)
    mesh = mesh_of(arrays)
    if mesh is None:
        return model
    arrays = [x if hasattr(x, "dtype") else jnp.asarray(x) for x in arrays]
    variables = [x for _, x in nnx.to_flat_state(state) for _ in jax.tree.leaves(x)]
    is_rounded = all(
        x.dtype == _compute_dtype(v, x) for v, x in zip(variables, arrays, strict=True)
    )
    min_tensor = mesh.shape["tensor"] if keeps_tensor else 1
    specs = (getattr(x.sharding, "spec", PartitionSpec()) for x in arrays)
    is_gathered = CONTEXT not in mesh.shape or all(x == without_context(x) for x in specs)
    if is_rounded and is_gathered and dict(mesh.shape) == _generation_sizes(mesh, min_tensor):
        return model

    def targets_for(tensor: int) -> list[jax.ShapeDtypeStruct]:
        new_mesh = _generation_mesh(mesh, tensor)
        return [_target(v, x, new_mesh) for v, x in zip(variables, arrays, strict=True)]

    free, original = _device_bytes(mesh, chip) - bytes_per_device(beside), bytes_per_device(arrays)
    if frees_original:  # While they move, the weights are held both as they were and rounded.
        budget = min(free * _SHARE_OF_FREE_HBM, free - 1.5 * original)
    else:
        budget = (free - original) * _SHARE_OF_FREE_HBM

    def excess(tensor: int) -> float:
        """The bytes by which a device's share of the copy would exceed the budget."""
        return max(0, bytes_per_device(targets_for(tensor)) - budget)

    def cost(tensor: int) -> tuple[float, bool, int, int]:
        """In order of importance: fit, split the heads evenly, and be near the preferred size."""
        repeats_the_cache = heads % tensor != 0
        return excess(tensor), repeats_the_cache, max(tensor, _PREFERRED_TENSOR_SIZE), -tensor

    heads = _key_value_heads(model)
    sizes = [min_tensor * factor for factor in divisors(_devices(mesh) // min_tensor)]
    tensor = min(sizes, key=cost) if excess(min_tensor) else min_tensor
    return nnx.merge(graph, jax.tree.unflatten(structure, _moved(arrays, targets_for(tensor))))


def _devices(mesh: Mesh) -> int:
    """How many devices generation arranges anew. Any other axis of the mesh stays as it is."""
    return math.prod(mesh.shape.get(axis, 1) for axis in ALL_AXES)


def _generation_sizes(mesh: Mesh, tensor: int) -> dict[str, int]:
    """`tensor`, as much of `context` as there is room for beside it, and `data` for the rest."""
    rest = _devices(mesh) // tensor
    context = math.gcd(length_shards(mesh), rest)
    sizes = present_axes({"data": rest // context, CONTEXT: context, "tensor": tensor})
    return sizes | {axis: size for axis, size in mesh.shape.items() if axis not in ALL_AXES}


def _generation_mesh(mesh: Mesh, tensor: int) -> Mesh:
    """The same devices in the same order, which lets one compiled program move the weights."""
    sizes = _generation_sizes(mesh, tensor)
    types = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    axis_types = tuple(types[axis] for axis in sizes)
    return Mesh(mesh.devices.reshape(*sizes.values()), tuple(sizes), axis_types=axis_types)


def _target(variable: nnx.Variable[Any], array: jax.Array, mesh: Mesh) -> jax.ShapeDtypeStruct:
    axes = getattr(variable, "logical_axes", None) or getattr(variable, "out_sharding", None)
    spec = without_context(partition_spec(axes, array.shape, mesh))
    dtype = _compute_dtype(variable, array)
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=NamedSharding(mesh, spec))


def _compute_dtype(variable: nnx.Variable[Any], array: jax.Array) -> Any:
    return jnp.dtype(variable.compute_dtype) if hasattr(variable, "compute_dtype") else array.dtype


def _key_value_heads(model: Any) -> int:
    """A number that every attention's key and value heads are a multiple of; 0 if it has none."""
    configs = (x.config for _, x in nnx.iter_modules(model) if isinstance(x, Attention))
    return math.gcd(*(config.num_kv_heads or config.num_heads for config in configs))


def _device_bytes(mesh: Mesh, chip: Chip | None) -> float:
    chip = chip or chip_for_device_kind(mesh.devices.flat[0].device_kind)
    return chip.hbm_bytes_per_device if chip else device_memory() or math.inf


def _moved(arrays: list[Any], targets: Sequence[jax.ShapeDtypeStruct]) -> Sequence[Any]:
    if isinstance(arrays[0], jax.ShapeDtypeStruct):
        return targets
    with jax.set_mesh(mesh_of(arrays)):
        rounded = _round(arrays, tuple(x.dtype for x in targets))
        if mesh_of(arrays) == mesh_of(targets) and length_shards() == 1:
            return rounded
        return _resharder(tuple(x.sharding for x in targets))(rounded)


@functools.partial(jax.jit, static_argnums=1)
def _round(arrays: list[jax.Array], dtypes: tuple[Any, ...]) -> list[jax.Array]:
    """A program of its own, so that the weights are rounded before they travel."""
    return [x if x.dtype == to else x.astype(to) for x, to in zip(arrays, dtypes, strict=True)]


@functools.lru_cache(maxsize=8)
def _resharder(shardings: tuple[NamedSharding, ...]) -> Callable[..., list[jax.Array]]:
    """Gathers each weight and keeps a slice. `jax.device_put` could go through the host."""

    def reshard(arrays: list[jax.Array]) -> list[jax.Array]:
        # Between most pairs of meshes the compiler knows no shorter way, and warns if left to it.
        return [jax.lax.with_sharding_constraint(x, PartitionSpec()) for x in arrays]

    return jax.jit(reshard, out_shardings=list(shardings))
