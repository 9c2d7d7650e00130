"""Fits a run's mesh and batch to a number of devices."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax
from jax.sharding import Mesh

from tpuframe.config import Problem
from tpuframe.errors import ConfigError
from tpuframe.parallel.chips import Chip, chip_for_device_kind
from tpuframe.parallel.mesh import arrange_mesh, device_memory
from tpuframe.parallel.mesh_config import MeshConfig, choose_shape

if TYPE_CHECKING:
    from tpuframe.run.config import RunConfig

Config = TypeVar("Config", bound="RunConfig")


class Placement(NamedTuple):
    mesh: MeshConfig
    global_batch_size: int
    problems: list[Problem]


def place(
    config: RunConfig, devices: int, chip: Chip | None, hbm_bytes: int | None = None
) -> Placement:
    """The mesh and batch size on `devices` devices, by arithmetic alone."""
    tpu, microbatches = config.tpu, config.train.microbatches
    cores = devices * chip.cores // chip.devices if chip else devices
    batch = config.train.global_batch_size or tpu.batch_size_per_core * cores
    workload = dataclasses.replace(
        config.workload(), microbatch_size=batch // microbatches, optimizer=config.optimizer.name
    )
    hbm_bytes = chip.hbm_bytes_per_device if chip else hbm_bytes
    try:
        mesh = choose_shape(config.mesh, devices, tpu.num_slices, hbm_bytes, workload)
    except ConfigError as error:
        return Placement(config.mesh, batch, error.problems)
    parts = mesh[0] * mesh[1] * microbatches
    problems = []
    if batch % parts:
        key = "train.global_batch_size" if config.train.global_batch_size else "train.microbatches"
        message = (
            f"a global batch of {batch} must be a multiple of {parts} (mesh.data={mesh[0]} x "
            f"mesh.fsdp={mesh[1]} x train.microbatches={microbatches}); "
            f"the next that is would be {batch + -batch % parts}."
        )
        problems.append((key, message))
    return Placement(MeshConfig(*mesh), batch, problems)


def with_placement(config: Config, placement: Placement) -> Config:
    """The config with its mesh sizes and global batch size written out."""
    if placement.problems:
        raise ConfigError(placement.problems)
    train = dataclasses.replace(config.train, global_batch_size=placement.global_batch_size)
    return dataclasses.replace(config, mesh=placement.mesh, train=train)


def placed(config: Config, devices: int, chip: Chip | None, hbm_bytes: int | None = None) -> Config:
    """The fully resolved config on `devices` devices."""
    config = config.with_sources_read()
    return with_placement(config, place(config, devices, chip, hbm_bytes))


def place_on(config: Config, devices: Sequence[jax.Device]) -> tuple[Config, Mesh, int]:
    """The fully resolved config, its mesh over `devices`, and its global batch size."""
    chip = config.tpu.chip or chip_for_device_kind(devices[0].device_kind)
    config = placed(config, len(devices), chip, device_memory())
    mesh = arrange_mesh(config.tpu, config.mesh, devices)
    return config, mesh, config.train.global_batch_size or 0


def least_hbm_bytes(config: RunConfig) -> int:
    """A lower bound on what a device of the named slice needs: its state and each layer's input.

    It reads nothing, so it is 0 if the config names no slice or does not hold the model's shape.
    """
    tpu = config.tpu.sized()
    if tpu.chip is None or tpu.devices_per_slice is None:
        return 0
    placement = place(config, tpu.devices_per_slice * tpu.num_slices, tpu.chip)
    data, fsdp, tensor = dataclasses.astuple(with_placement(config, placement).mesh)
    work = config.row_work(config.memory_settings, tensor, tpu.chip)
    if work is None:
        return 0
    state: float = 4 * config.workload().parameters
    if not work.is_frozen:
        state *= 3 if config.optimizer.name == "adamw" else 1
        state /= data if config.memory_settings.shard_optimizer_state else 1
    rows = placement.global_batch_size / (data * fsdp * config.train.microbatches)
    return int(state / (fsdp * tensor) + rows * work.layer_input_bytes / tensor)
