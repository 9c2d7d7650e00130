"""Lays the devices of a slice out as a mesh."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from tpuframe.errors import ConfigError
from tpuframe.parallel.chips import Chip, Topology
from tpuframe.parallel.devices import find_devices
from tpuframe.parallel.mesh_config import (
    ALL_AXES,
    AXES,
    BATCH_AXES,
    CONTEXT,
    AxisSizes,
    MeshConfig,
    Workload,
    choose_mesh,
    present_axes,
)
from tpuframe.parallel.rings import rings
from tpuframe.parallel.tpu_config import TPUConfig

__all__ = [
    "AXES",
    "BATCH_AXES",
    "arrange_mesh",
    "create_mesh",
    "device_memory",
    "with_standard_axes",
]

_HOST_SHAPE = (2, 2, 1)  # The chips of one host, along each axis of a slice.


def create_mesh(
    tpu: TPUConfig | None = None, axes: MeshConfig | Mapping[str, int | str] | None = None
) -> Mesh:
    """A mesh with Auto axes `data`, `fsdp` and `tensor` over the devices that `tpu` names.

    `axes` fixes some sizes, as in `{"tensor": 2}`. Spare devices go to `data`, or else to `fsdp`.
    With `{"context": 4}`, the mesh also has that axis, which splits each row along its length.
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
        grid = simulated_grid(tpu, sizes, devices)
    elif CONTEXT in sizes:
        by_slice = sorted(devices, key=lambda device: getattr(device, "slice_index", 0))
        slices = np.array(by_slice).reshape(tpu.num_slices, -1)
        grid = np.concatenate([_slice_grid(sizes, list(x), tpu.num_slices) for x in slices])
    elif tpu.num_slices > 1:
        across_slices = tuple(tpu.num_slices if axis == "data" else 1 for axis in sizes)
        within_slice = tuple(size // n for size, n in zip(shape, across_slices, strict=True))
        grid = mesh_utils.create_hybrid_device_mesh(
            within_slice, across_slices, devices, allow_split_physical_axes=True
        )
    else:
        grid = _slice_grid(sizes, devices)
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def _slice_grid(sizes: AxisSizes, devices: Sequence[Any], slices: int = 1) -> np.ndarray:
    """One slice's part of the mesh."""
    data, fsdp, tensor = sizes["data"] // slices, sizes["fsdp"], sizes["tensor"]
    if CONTEXT in sizes:
        return rings(devices, sizes[CONTEXT]).reshape(data, fsdp, tensor, -1).swapaxes(2, 3)
    shape = data, fsdp, tensor
    return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)


def device_memory() -> int | None:
    """The bytes that a local device may use, where its runtime says."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def one_device_mesh(device: jax.Device) -> Mesh:
    return with_standard_axes(Mesh(np.array([device]), AXES[:1]))


def with_standard_axes(mesh: Mesh) -> Mesh:
    """A user's mesh with Auto axes: the standard ones, at size 1 if absent, then its own."""
    own = [name for name in mesh.axis_names if name not in ALL_AXES]
    if (
        unknown := [name for name in own if name != "model"]
    ) and not mesh.shape.keys() & BATCH_AXES:
        message = f"has an axis {unknown[0]!r}; name the axis that splits the batch data or fsdp."
        raise ConfigError([("mesh", message)])
    names = (*present_axes(mesh.shape), *own)
    order = [mesh.axis_names.index(name) for name in (*ALL_AXES, *own) if name in mesh.axis_names]
    grid = mesh.devices.transpose(order).reshape([mesh.shape.get(name, 1) for name in names])
    return Mesh(grid, names, axis_types=(AxisType.Auto,) * len(names))


@dataclasses.dataclass(frozen=True)
class _MockDevice:
    """What `mesh_utils` reads of a TPU device."""

    id: int
    process_index: int
    device_kind: str
    coords: tuple[int, ...]
    core_on_chip: int
    platform: str = "tpu"


def simulated_grid(tpu: TPUConfig, sizes: AxisSizes, devices: Sequence[jax.Device]) -> np.ndarray:
    """CPU or GPU devices as a grid. A simulated pod's hosts interleave, as a real slice's do."""
    tpu, shape = tpu.sized(), tuple(sizes.values())
    is_pod = len({device.process_index for device in devices}) > 1
    if not (tpu.simulate and is_pod and tpu.chip and tpu.topology):
        return np.array(devices).reshape(shape)
    mocks: Any = _slice_of(tpu.chip, tpu.topology)
    order = [mock.id for mock in _slice_grid(sizes, mocks, tpu.num_slices).flat]
    return np.array(devices).reshape(tpu.num_slices, -1)[:, order].reshape(shape)


def _slice_of(chip: Chip, topology: Topology) -> list[_MockDevice]:
    """A slice's devices, host after host."""

    def host_of(coords: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(x // side for x, side in zip(coords, _HOST_SHAPE, strict=True))

    places = itertools.product(*map(range, (*topology, 1)[:3]))
    chips = sorted(places, key=lambda coords: (host_of(coords)[::-1], coords[::-1]))
    per_host = math.prod(_HOST_SHAPE) * chip.devices
    return [
        _MockDevice(number, number // per_host, chip.device_kind, coords, core)
        for number, (coords, core) in enumerate(itertools.product(chips, range(chip.devices)))
    ]
