"""Turns a config as it was written into one that states every value that a run uses."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax

from tpuframe.errors import ConfigError
from tpuframe.parallel.chips import Chip, chip_for_device_kind
from tpuframe.parallel.mesh import device_memory
from tpuframe.parallel.mesh_config import BATCH_AXES, MeshConfig, choose_mesh, shard_count
from tpuframe.parallel.tpu_config import TPUConfig
from tpuframe.tasks.auto_mesh import fastest_mesh

if TYPE_CHECKING:
    from tpuframe.tasks.config import RunConfig

_Config = TypeVar("_Config", bound="RunConfig")


class Reading(enum.IntEnum):
    """What `resolve` may open. Each level includes those before it."""

    NOTHING = 0
    """No file and no network. The shape of a pretrained model stays unknown."""
    MODEL = 1
    """The config of the pretrained model, or of the run that resumes. Enough to compile a step."""
    EVERYTHING = 2
    """Also the tokenizer and the model's generation settings. Enough to train."""


class Hardware(NamedTuple):
    """The devices that a config is resolved for. They need not be attached."""

    device_count: int
    chip: Chip | None
    hbm_bytes: int | None = None
    """The memory of one device, for when there is no chip to tell it."""

    @classmethod
    def of(cls, devices: Sequence[jax.Device], tpu: TPUConfig) -> Hardware:
        """These devices. Simulated ones stand for the chip that `tpu` names."""
        chip = tpu.chip or chip_for_device_kind(devices[0].device_kind)
        return cls(len(devices), chip, device_memory())

    @classmethod
    def named_by(cls, tpu: TPUConfig) -> Hardware | None:
        """The slices that `tpu` describes, or None if it does not give their size."""
        per_slice = tpu.devices_per_slice
        return cls(per_slice * tpu.num_slices, tpu.chip) if per_slice else None


def resolve(config: _Config, reading: Reading, hardware: Hardware | None = None) -> _Config:
    """`config` with its derived values, its global batch size and its mesh sizes written out.

    Without `hardware`, the batch size and the mesh stay as they were given. `train.epochs` is not
    turned into steps here, since that takes a pass over the data; `run.length` does it.
    """
    # The task's own sections come first, because the best mesh depends on the model's shape.
    config = config.filled_in(reading)
    if hardware is None:
        return config

    least_split, batch_size = least_split_mesh(config, hardware)
    train = dataclasses.replace(config.train, global_batch_size=batch_size)
    config = dataclasses.replace(config, train=train)

    # Where the task can estimate a step on this chip, speed decides the `auto` axes instead.
    chip = hardware.chip
    fastest = fastest_mesh(config, hardware.device_count, chip) if chip else None
    return dataclasses.replace(config, mesh=fastest or least_split)


def least_split_mesh(config: RunConfig, hardware: Hardware) -> tuple[MeshConfig, int]:
    """The mesh that splits the weights least and leaves room in HBM, and the global batch size."""
    devices, chip, hbm_bytes = hardware
    tpu, train, microbatches = config.tpu, config.train, config.train.microbatches
    cores = devices * chip.cores // chip.devices if chip else devices
    batch = train.global_batch_size or tpu.batch_size_per_core * cores
    workload = dataclasses.replace(
        config.workload(), microbatch_size=batch // microbatches, optimizer=config.optimizer.name
    )
    hbm_bytes = chip.hbm_bytes_per_device if chip else hbm_bytes
    mesh = choose_mesh(config.mesh, devices, tpu.num_slices, hbm_bytes, workload)
    sizes = mesh.sizes()
    if batch % (parts := shard_count(sizes, "batch") * microbatches):
        factors = " x ".join(f"mesh.{axis}={sizes[axis]}" for axis in BATCH_AXES)
        key = "global_batch_size" if train.global_batch_size else "microbatches"
        message = (
            f"a global batch of {batch} must be a multiple of {parts} ({factors} x "
            f"train.microbatches={microbatches}); "
            f"the next that is would be {batch + -batch % parts}."
        )
        raise ConfigError([(f"train.{key}", message)])
    return mesh, batch
