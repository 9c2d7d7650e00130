"""Devices of a TPU slice that is not there, for compiling with the real TPU compiler."""

import importlib.util
import os
from typing import Any

import jax
from jax.experimental import topologies

from tpuframe.errors import ConfigError, UserError
from tpuframe.parallel.chips import Chip, format_topology
from tpuframe.parallel.tpu_config import TPUConfig

# libtpu otherwise asks the cloud metadata service which machine this is, and takes a lock.
OFFLINE_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def has_tpu_compiler() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def named_chip(tpu: TPUConfig) -> Chip:
    if tpu.chip is None:
        example = "tpu.tpu_version=v5e tpu.pod_topology=2x4"
        raise ConfigError([("tpu.tpu_version", f"name the slice to plan for, as in {example}.")])
    return tpu.chip


def offline_devices(tpu: TPUConfig) -> list[jax.Device]:
    """Devices that can be compiled for but not run on. Call it before JAX starts a backend."""
    chip, tpu = named_chip(tpu), tpu.sized()
    assert tpu.topology is not None
    if not has_tpu_compiler():
        raise UserError(
            "the TPU compiler is not installed; on Linux x86-64 run: pip install 'jax[tpu]'"
        )
    for name, value in OFFLINE_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    jax.config.update("jax_platforms", "cpu")

    options: dict[str, Any] = {"num_slices": tpu.num_slices}
    if chip.name == "v4":
        options["chip_config_name"] = "megacore"
    if tpu.topology == (1, 1):
        options["chips_per_host_bounds"] = (1, 1, 1)
    generation = "tpu7x" if chip.name == "v7x" else chip.name
    name = f"{generation}:{format_topology(tpu.topology)}"
    return list(topologies.get_topology_desc(name, "tpu", **options).devices)
