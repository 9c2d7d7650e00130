"""Finds the devices that a `TPUConfig` names, or says why they are not there."""

import contextlib
import os
from collections.abc import Sequence

import jax

from tpuframe.errors import ConfigError, RunError
from tpuframe.parallel import pod
from tpuframe.parallel.chips import chip_for_device_kind
from tpuframe.parallel.tpu_config import TPUConfig

_SIMULATE = "set tpu.simulate=true to rehearse on CPU"


def find_devices(tpu: TPUConfig) -> list[jax.Device]:
    """Starts JAX, across hosts if `tpu` asks for that, and returns the devices of all hosts."""
    has_tpu = pod.attached_tpu_chips() > 0
    if not has_tpu:
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # An installed libtpu would ask the cloud.
    if tpu.simulate:
        return _simulated_devices(tpu.sized())
    if tpu.chip and not has_tpu and "proxy" not in os.environ.get("JAX_PLATFORMS", ""):
        message = f"asks for a {tpu.chip.name}, but this machine has no TPU; {_SIMULATE}."
        raise ConfigError([("tpu.tpu_version", message)])
    pod.start(tpu)
    devices = _backend_devices(has_tpu)
    check_devices(tpu, devices)
    return devices


def check_devices(tpu: TPUConfig, devices: Sequence[jax.Device]) -> None:
    """Raises unless `devices` are the slices that `tpu` describes."""
    kind = devices[0].device_kind
    chip = chip_for_device_kind(kind)
    is_tpu = devices[0].platform == "tpu"
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if is_tpu else 1
    cores = len(devices) * (chip.cores // chip.devices if chip else 1) // slices
    problems = []
    if tpu.chip and tpu.chip is not chip:
        remedy = f"set it to {chip.name} or auto" if chip else _SIMULATE
        problems.append(("tpu.tpu_version", f"is {tpu.chip.name}, but JAX found {kind}; {remedy}."))
    if tpu.num_slices != slices:
        message = (
            f"is {tpu.num_slices}, but JAX found {slices} slice(s); change it, or {_SIMULATE}."
        )
        problems.append(("tpu.num_slices", message))
    if tpu.cores_per_slice not in (None, cores):
        key = "tpu.num_cores" if tpu.num_cores else "tpu.pod_topology"
        found = f"JAX found {cores} ({kind}); change it, or {_SIMULATE}."
        problems.append((key, f"asks for {tpu.cores_per_slice} cores a slice, but {found}"))
    elif is_tpu and tpu.pod_topology[:1].isdigit() and tpu.topology:
        sides = [len(set(side)) for side in zip(*(d.coords for d in devices), strict=True)]
        if sorted(n for n in sides if n > 1) != sorted(n for n in tpu.topology if n > 1):
            found = "x".join(map(str, sides[: len(tpu.topology)]))
            problems.append(("tpu.pod_topology", f"is {tpu.pod_topology}, but JAX found {found}."))
    if tpu.pod_topology.lower() == "single" and len({d.process_index for d in devices}) > slices:
        problems.append(("tpu.pod_topology", "is single, but the slice has several hosts."))
    if problems:
        raise ConfigError(problems)


def _backend_devices(has_tpu: bool) -> list[jax.Device]:
    """JAX's default devices. It moves to the CPU when a TPU is busy; a run must not."""
    platforms = jax.config.jax_platforms or ""
    wants_tpu = has_tpu and (not platforms or "tpu" in platforms)
    try:
        return jax.devices("tpu" if wants_tpu else None)
    except RuntimeError as error:
        if not wants_tpu:
            raise
        raise RunError(
            f"this machine has a TPU, but JAX cannot use it: {error}\n"
            "Stop the other process that holds it, or install the runtime with "
            "pip install 'jax[tpu]'. To run on the CPU instead, set JAX_PLATFORMS=cpu."
        ) from None


def _simulated_devices(tpu: TPUConfig) -> list[jax.Device]:
    processes = pod.local_pod_size()
    wanted = tpu.devices_per_slice and tpu.devices_per_slice * tpu.num_slices
    if wanted is None and tpu.num_slices > 1:
        raise ConfigError([("tpu.num_slices", "to simulate slices, give tpu.num_cores too.")])
    if wanted and wanted % processes:
        message = f"{wanted} devices cannot be split over {processes} processes; use a divisor."
        raise ConfigError([("tpu.num_cores", message)])
    jax.config.update("jax_platforms", "cpu")
    if wanted:
        # JAX refuses once it has started; the devices it already has may still be enough.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", wanted // processes)
    pod.start(tpu)
    devices = jax.devices("cpu")
    if wanted and len(devices) < wanted:
        message = (
            f"needs {wanted} CPU devices, but JAX has already started with {len(devices)}; "
            f"create the mesh before any other JAX call, or set JAX_NUM_CPU_DEVICES={wanted}."
        )
        raise ConfigError([("tpu.simulate", message)])
    return devices[:wanted]
