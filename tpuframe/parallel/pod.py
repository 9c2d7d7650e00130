"""Starts the multi-host runtime, and lets hosts share small values."""

import json
import os
import socket
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import hardware_utils  # JAX has no public way to see a TPU without opening it.
from jax.experimental import multihost_utils

from tpuframe.errors import ConfigError, RunError, UserError
from tpuframe.parallel.tpu_config import TPUConfig

# A launcher sets these three for each process of a pod on one machine.
COORDINATOR = "TPUFRAME_COORDINATOR"
NUM_PROCESSES = "TPUFRAME_NUM_PROCESSES"
PROCESS_ID = "TPUFRAME_PROCESS_ID"

_HEARTBEAT_SECONDS = 15


def attached_tpu_chips() -> int:
    return hardware_utils.num_available_tpu_chips_and_device_id()[0]


def local_pod_size() -> int:
    return int(os.environ.get(NUM_PROCESSES, 1))


def start(tpu: TPUConfig) -> None:
    """Joins the other hosts if `tpu.enable_pod_coordination` is set. Safe to call twice."""
    if jax.distributed.is_initialized():
        return
    if not tpu.enable_pod_coordination:
        hosts = len(os.environ.get("TPU_WORKER_HOSTNAMES", "").split(","))
        if local_pod_size() > 1 or (not tpu.simulate and (tpu.is_multi_host or hosts > 1)):
            message = "this run spans several hosts; set it to true and start the run on each."
            raise ConfigError([("tpu.enable_pod_coordination", message)])
    elif attached_tpu_chips() and not tpu.simulate and COORDINATOR not in os.environ:
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS)
    else:
        address = os.environ.get(COORDINATOR) or f"127.0.0.1:{free_port()}"
        jax.distributed.initialize(
            coordinator_address=address,
            coordinator_bind_address=address,
            num_processes=local_pod_size(),
            process_id=int(os.environ.get(PROCESS_ID, 0)),
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_leader() -> bool:
    """Whether this is the one host that writes logs and shared files."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Each host's JSON-able `value`, in host order. All hosts call it, on their main thread."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(data.size)).max())
    padded = np.full(1 << longest.bit_length(), ord(" "), np.uint8)  # Few sizes, few compiles.
    padded[: data.size] = data
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def on_leader(action: Callable[[], object]) -> None:
    """Runs `action` on the leader while the others wait. If it fails, every host raises."""
    failure: Exception | None = None
    try:
        if is_leader():
            action()
    except (UserError, RunError, OSError) as error:
        failure = error
    report = gather(failure and [isinstance(failure, UserError), str(failure)])[0]
    if failure:
        raise failure
    if report:
        raise (UserError if report[0] else RunError)(report[1])
