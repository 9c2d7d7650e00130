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


def place_on(config: Config, devices: Sequence[jax.Device]) -> tuple[Config, Mesh, int]:
    """The fully resolved config, its mesh over `devices`, and its global batch size."""
    config = config.with_sources_read()
    chip = config.tpu.chip or chip_for_device_kind(devices[0].device_kind)
    placement = place(config, len(devices), chip, device_memory())
    config = with_placement(config, placement)
    return config, arrange_mesh(config.tpu, config.mesh, devices), placement.global_batch_size
