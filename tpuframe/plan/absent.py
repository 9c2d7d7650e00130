"""A TPU slice that is not there, and programs lowered for it with no TPU compiler.

Lowering shows that Pallas accepts a kernel's block shapes, primitives and types for a chip. It
says nothing of layouts, VMEM or cycles.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from tpuframe.parallel.chips import Chip
from tpuframe.parallel.mesh_config import present_axes
from tpuframe.run import RunConfig


class _Memory(str):
    """A memory that equals its kind: for a device of our own, JAX compares the one to the other."""

    @property
    def kind(self) -> str:
        return str(self)


@dataclasses.dataclass(frozen=True)
class AbsentDevice:
    """What JAX reads of a device to lay out a mesh, trace a program and lower it."""

    id: int
    device_kind: str
    num_cores: int
    platform: str
    coords: tuple[int, ...] = (0, 0, 0)
    core_on_chip: int = 0
    process_index: int = 0

    @property
    def client(self) -> Any:
        return jax.devices("cpu")[0].client

    def default_memory(self) -> _Memory:
        return _Memory(jax.devices("cpu")[0].default_memory().kind)

    def addressable_memories(self) -> list[_Memory]:
        return [_Memory(memory.kind) for memory in jax.devices("cpu")[0].addressable_memories()]


def absent_devices(chip: Chip, count: int) -> list[Any]:
    """The `count` JAX devices of the most compact slice that has so many."""
    chips = math.ceil(count / chip.devices)
    width, depth = (chip.slice_of(chips) or (chips, 1))[:2]
    devices = []
    for number in range(count):
        at, core = divmod(number, chip.devices)
        coords = at % width, at // width % depth, at // (width * depth)
        cores = chip.cores // chip.devices
        devices.append(AbsentDevice(number, chip.device_kind, cores, "tpu", coords, core))
    return devices


def slice_mesh(chip: Chip | None, **sizes: int) -> Mesh:
    """A mesh over absent devices, as in `slice_mesh(chip, tensor=8)`; other axes have size 1."""
    shape = present_axes(sizes)
    count = math.prod(shape.values())
    if chip:
        devices = absent_devices(chip, count)
    else:
        devices = [AbsentDevice(number, "cpu", 1, "cpu") for number in range(count)]
    grid = np.array(devices).reshape(*shape.values())
    return Mesh(grid, tuple(shape), axis_types=(AxisType.Auto,) * len(shape))


def absent_mesh(config: RunConfig, chip: Chip | None) -> Mesh:
    """The mesh of a placed config, over devices that are not there."""
    return slice_mesh(chip, **config.mesh.sizes())


def lower_for_tpu(
    mesh: Mesh | AbstractMesh, function: Callable[..., Any], *arguments: Any, **keywords: Any
) -> jax.stages.Lowered:
    """`function`, jitted or not, lowered for the mesh's chip from sharded `ShapeDtypeStruct`s."""
    jitted: Any = function if hasattr(function, "trace") else jax.jit(function)
    context: contextlib.AbstractContextManager[Any] = (
        jax.set_mesh(mesh) if isinstance(mesh, Mesh) else jax.sharding.use_abstract_mesh(mesh)
    )
    with context:
        return jitted.trace(*arguments, **keywords).lower(lowering_platforms=("tpu",))
