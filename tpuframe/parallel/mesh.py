"""Lays the devices of a slice out as a mesh."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from tpuframe.parallel.chips import chip_for_device_kind
from tpuframe.parallel.devices import find_devices
from tpuframe.parallel.mesh_config import AXES, BATCH_AXES, MeshConfig, Workload, choose_shape
from tpuframe.parallel.tpu_config import TPUConfig

__all__ = ["AXES", "BATCH_AXES", "arrange_mesh", "count_cores", "create_mesh"]


def create_mesh(
    tpu: TPUConfig | None = None, axes: MeshConfig | Mapping[str, int | str] | None = None
) -> Mesh:
    """A mesh with Auto axes `data`, `fsdp` and `tensor` over the devices that `tpu` names.

    `axes` fixes some sizes, as in `{"tensor": 2}`. Spare devices go to `data`, or else to `fsdp`.
    """
    tpu = tpu or TPUConfig()
    if not isinstance(axes, MeshConfig):
        axes = MeshConfig.from_mapping(axes or {})
    return arrange_mesh(tpu, axes, find_devices(tpu), Workload())


def arrange_mesh(
    tpu: TPUConfig, axes: MeshConfig, devices: Sequence[jax.Device], workload: Workload
) -> Mesh:
    """A mesh over `devices` that follows their physical links and suits the workload."""
    chip = tpu.chip or chip_for_device_kind(devices[0].device_kind)
    hbm_bytes = chip.hbm_bytes_per_device if chip else _memory_limit(devices)
    data, fsdp, tensor = choose_shape(axes, len(devices), tpu.num_slices, hbm_bytes, workload)
    if devices[0].platform != "tpu":
        grid = np.array(devices).reshape(data, fsdp, tensor)
    elif tpu.num_slices > 1:
        grid = mesh_utils.create_hybrid_device_mesh(
            (data // tpu.num_slices, fsdp, tensor),
            (tpu.num_slices, 1, 1),
            devices,
            allow_split_physical_axes=True,
        )
    else:
        grid = mesh_utils.create_device_mesh(
            (data, fsdp, tensor), devices, allow_split_physical_axes=True
        )
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def count_cores(tpu: TPUConfig, devices: Sequence[jax.Device]) -> int:
    """TensorCores over all slices, simulated ones included. A CPU or GPU counts as one."""
    chip = tpu.chip or chip_for_device_kind(devices[0].device_kind)
    return len(devices) * chip.cores // chip.devices if chip else len(devices)


def _memory_limit(devices: Sequence[jax.Device]) -> int | None:
    if devices[0].platform != "gpu":
        return None
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
