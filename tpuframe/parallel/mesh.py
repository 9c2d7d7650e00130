"""Lays the devices of a slice out as a mesh."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from tpuframe.errors import ConfigError
from tpuframe.parallel.devices import find_devices
from tpuframe.parallel.mesh_config import AXES, BATCH_AXES, MeshConfig, Workload, choose_mesh
from tpuframe.parallel.simulated import simulated_grid
from tpuframe.parallel.tpu_config import TPUConfig

__all__ = [
    "AXES",
    "BATCH_AXES",
    "arrange_mesh",
    "create_mesh",
    "device_memory",
    "with_standard_axes",
]


def create_mesh(
    tpu: TPUConfig | None = None, axes: MeshConfig | Mapping[str, int | str] | None = None
) -> Mesh:
    """A mesh with Auto axes `data`, `fsdp` and `tensor` over the devices that `tpu` names.

    `axes` fixes some sizes, as in `{"tensor": 2}`. Spare devices go to `data`, or else to `fsdp`.
    """
    tpu = tpu or TPUConfig()
    if not isinstance(axes, MeshConfig):
        axes = MeshConfig.from_mapping(axes or {})
        if axes.rules:
            raise ConfigError([("rules", "a mesh cannot hold them; pass Trainer(axis_rules=...).")])
    return arrange_mesh(tpu, axes, find_devices(tpu))


def arrange_mesh(tpu: TPUConfig, axes: MeshConfig, devices: Sequence[jax.Device]) -> Mesh:
    """A mesh over `devices` that follows their physical links."""
    sizes = choose_mesh(axes, len(devices), tpu.num_slices, None, Workload()).sizes()
    shape = tuple(sizes.values())
    if devices[0].platform != "tpu":
        grid = simulated_grid(tpu, shape, devices)
    elif tpu.num_slices > 1:
        across_slices = tuple(tpu.num_slices if axis == "data" else 1 for axis in sizes)
        within_slice = tuple(size // n for size, n in zip(shape, across_slices, strict=True))
        grid = mesh_utils.create_hybrid_device_mesh(
            within_slice, across_slices, devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def device_memory() -> int | None:
    """The bytes that a local device may use, where its runtime says."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def one_device_mesh(device: jax.Device) -> Mesh:
    return with_standard_axes(Mesh(np.array([device]), AXES[:1]))


def with_standard_axes(mesh: Mesh) -> Mesh:
    """A user's mesh with Auto axes: the standard ones, at size 1 if absent, then its own."""
    own = [name for name in mesh.axis_names if name not in AXES]
    if (
        unknown := [name for name in own if name != "model"]
    ) and not mesh.shape.keys() & BATCH_AXES:
        message = f"has an axis {unknown[0]!r}; name the axis that splits the batch data or fsdp."
        raise ConfigError([("mesh", message)])
    names = (*AXES, *own)
    order = [mesh.axis_names.index(name) for name in names if name in mesh.axis_names]
    grid = mesh.devices.transpose(order).reshape([mesh.shape.get(name, 1) for name in names])
    return Mesh(grid, names, axis_types=(AxisType.Auto,) * len(names))
