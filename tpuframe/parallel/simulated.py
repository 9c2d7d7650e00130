"""Orders a simulated pod's devices as a real slice would, where hosts interleave."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils

from tpuframe.parallel.chips import Chip, Topology
from tpuframe.parallel.tpu_config import TPUConfig

_HOST_SHAPE = (2, 2, 1)


@dataclasses.dataclass(frozen=True)
class _StandIn:
    """What `mesh_utils` reads of a TPU device."""

    id: int
    process_index: int
    device_kind: str
    coords: tuple[int, ...]
    core_on_chip: int
    platform: str = "tpu"


def simulated_grid(
    tpu: TPUConfig, shape: tuple[int, ...], devices: Sequence[jax.Device]
) -> np.ndarray:
    """CPU or GPU devices as a grid. Those of a pod that simulates a slice take its order."""
    tpu = tpu.sized()
    is_pod = len({device.process_index for device in devices}) > 1
    if not (tpu.simulate and is_pod and tpu.chip and tpu.topology):
        return np.array(devices).reshape(shape)
    stand_ins: Any = _slice_of(tpu.chip, tpu.topology)
    one_slice = shape[0] // tpu.num_slices, *shape[1:]
    grid = mesh_utils.create_device_mesh(one_slice, stand_ins, allow_split_physical_axes=True)
    order = [stand_in.id for stand_in in grid.flat]
    return np.array(devices).reshape(tpu.num_slices, -1)[:, order].reshape(shape)


def _slice_of(chip: Chip, topology: Topology) -> list[_StandIn]:
    """A slice's devices, host after host."""

    def host_of(coords: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(x // side for x, side in zip(coords, _HOST_SHAPE, strict=True))

    places = itertools.product(*map(range, (*topology, 1)[:3]))
    chips = sorted(places, key=lambda coords: (host_of(coords)[::-1], coords[::-1]))
    per_host = math.prod(_HOST_SHAPE) * chip.devices
    return [
        _StandIn(number, number // per_host, chip.device_kind, coords, core)
        for number, (coords, core) in enumerate(itertools.product(chips, range(chip.devices)))
    ]
