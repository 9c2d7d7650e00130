"""Starts the multi-host runtime, and lets hosts share small values."""

import atexit
import collections
import contextlib
import json
import logging
import os
import pathlib
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from types import ModuleType
from typing import Any

import jax

from tpuframe.errors import ConfigError, Preempted, RunError, UserError
from tpuframe.parallel import watchdog
from tpuframe.parallel.tpu_config import TPUConfig

logger = logging.getLogger(__name__)

# A launcher sets these three for each process of a pod on one machine.
COORDINATOR = "TPUFRAME_COORDINATOR"
NUM_PROCESSES = "TPUFRAME_NUM_PROCESSES"
PROCESS_ID = "TPUFRAME_PROCESS_ID"
# The id of a parent process that this one must not outlive.
LAUNCHER = "TPUFRAME_LAUNCHER"
# How long a host waits for the others to start.
JOIN_SECONDS = "TPUFRAME_JOIN_SECONDS"
# How long a silent host counts as alive.
HEARTBEAT_SECONDS = "TPUFRAME_HEARTBEAT_SECONDS"

LOOPBACK = "127.0.0.1"

# Google's vendor id, and the device ids of TPUs from v2 on.
_PCI_VENDOR = 0x1AE0
_PCI_DEVICES = (0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76, 0x7C, 0x83)

# A long compile for a TPU can hold a host's heartbeats up for minutes.
_TPU_HEARTBEAT_SECONDS, _CPU_HEARTBEAT_SECONDS = 300, 15
_QUIET_SECONDS = 30
_CPU_COLLECTIVE_SECONDS = 300
_GATHER_HOURS = 6  # A dead host is noticed by its heartbeat; a slow one may be reading a corpus.

_watchdog: watchdog.Watchdog | None = None
_gathers: collections.Counter[str] = collections.Counter()
_keys_set: set[str] = set()


def attached_tpu_chips() -> int:
    """Read from the PCI bus, since asking JAX would open the chips."""
    return sum(
        int((slot / "vendor").read_text(), 16) == _PCI_VENDOR
        and int((slot / "device").read_text(), 16) in _PCI_DEVICES
        for slot in pathlib.Path("/sys/bus/pci/devices").glob("*.0")
    )


def local_pod_size() -> int:
    return _setting(NUM_PROCESSES, default=1, least=1)


def start(tpu: TPUConfig) -> None:
    """Joins the other hosts if `tpu.enable_pod_coordination` is set. Safe to call twice."""
    if not jax.distributed.is_initialized():
        _start(tpu)
    is_pod = jax.distributed.is_initialized() and _private_jax().runtime().num_processes > 1
    if is_pod and (tpu.simulate or not attached_tpu_chips()):
        _guard_cpu_collectives()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def is_leader() -> bool:
    """Whether this is the one host that writes logs and shared files."""
    return jax.process_index() == 0


def gather(value: Any, channel: str = "main") -> list[Any]:
    """Each host's JSON-able `value`, in host order. All call it; a thread needs its own channel.

    It goes through the coordinator, so it neither compiles nor waits for the devices.
    """
    if jax.process_count() == 1:
        return [value]
    client = _private_jax().runtime().client
    if client is None:
        raise ConfigError([("tpu.enable_pod_coordination", "must be true on several hosts.")])
    _gathers[channel] += 1
    # Two folders take turns: no host can be more than one barrier ahead of another.
    folder = f"tpuframe/{channel}/{_gathers[channel] % 2}"
    host = jax.process_index()
    key = f"{folder}/{host}"
    if value is not None:  # None is not sent, so that a large pod can gather it at every step.
        client.key_value_set(key, json.dumps([host, value]), allow_overwrite=True)
        _keys_set.add(key)
    elif key in _keys_set:
        client.key_value_delete(key)
        _keys_set.remove(key)
    client.wait_at_barrier(folder, _GATHER_HOURS * 3_600_000)
    values = dict(json.loads(text) for _, text in client.key_value_dir_get(folder))
    return [values.get(index) for index in range(jax.process_count())]


def all_reach(point: str, seconds: float) -> bool:
    """Waits for every host to get to a named point, and returns whether they did in time."""
    try:
        if jax.process_count() > 1:
            client = _private_jax().runtime().client
            client.wait_at_barrier(f"tpuframe/{point}", round(1000 * seconds))
    except jax.errors.JaxRuntimeError:
        return False
    return True


def on_leader(action: Callable[[], object], channel: str = "main") -> None:
    """Runs `action` on the leader while the others wait. If it fails, every host raises."""
    on_each(lambda: action() if is_leader() else None, channel)


def on_each(action: Callable[[], Any], channel: str = "main") -> Any:
    """Runs `action` on every host, and returns its result. If it fails on one, all raise."""
    if jax.process_count() == 1:
        return action()
    result = failure = report = None
    try:
        result = action()
    except Exception as error:
        is_known = isinstance(error, UserError | RunError | OSError)
        origin = "" if is_known else f"host {jax.process_index()}: {type(error).__name__}: "
        failure, report = error, [isinstance(error, UserError), f"{origin}{error}"]
    reports = gather(report, channel)
    if failure:
        raise failure
    for is_user_error, message in filter(None, reports):
        raise (UserError if is_user_error else RunError)(message)
    return result


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """For a caller that exits on an error: every other host exits too, naming that error."""
    try:
        yield
    except Preempted:
        raise
    except (Exception, KeyboardInterrupt) as error:
        if _watchdog is None or (reported := _watchdog.announce(error)) is error:
            raise
        raise reported from error


def _start(tpu: TPUConfig) -> None:
    global _watchdog
    if not tpu.enable_pod_coordination:
        hosts = len(os.environ.get("TPU_WORKER_HOSTNAMES", "").split(","))
        if local_pod_size() > 1 or (not tpu.simulate and (tpu.is_multi_host or hosts > 1)):
            message = "this run spans several hosts; set it to true and start the run on each."
            raise ConfigError([("tpu.enable_pod_coordination", message)])
        return
    if _private_jax().has_started():
        message = "JAX has already started alone; create the mesh before any other JAX call."
        raise ConfigError([("tpu.enable_pod_coordination", message)])
    if launcher := _setting(LAUNCHER, default=0, least=0):
        watchdog.exit_with(launcher)
    is_on_tpu = attached_tpu_chips() and not tpu.simulate
    default = _TPU_HEARTBEAT_SECONDS if is_on_tpu else _CPU_HEARTBEAT_SECONDS
    heartbeat = _setting(HEARTBEAT_SECONDS, default, least=1)
    _join({} if is_on_tpu and COORDINATOR not in os.environ else _local_pod(), heartbeat)
    state = _private_jax().runtime()
    if state.num_processes > 1:
        _watchdog = watchdog.Watchdog(state.client, state.process_id)


def _guard_cpu_collectives() -> None:
    """CPU collectives wait for each other in vain unless the hosts' executables are identical.

    A cached one differs from a compiled one, and so does one that names other source paths.
    """
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    flag, flags = "--xla_cpu_collective_timeout_seconds", os.environ.get("XLA_FLAGS", "")
    if flag not in flags:  # By default such a wait lasts half an hour.
        os.environ["XLA_FLAGS"] = f"{flags} {flag}={_CPU_COLLECTIVE_SECONDS}".strip()


def _local_pod() -> dict[str, Any]:
    """Spells the pod out, so that JAX neither listens widely nor asks a metadata service."""
    size, index = local_pod_size(), _setting(PROCESS_ID, default=0, least=0)
    if index >= size or (size > 1 and COORDINATOR not in os.environ):
        raise UserError(
            f"{NUM_PROCESSES}={size} needs {COORDINATOR}=HOST:PORT and a {PROCESS_ID} below {size}."
        )
    address = os.environ.get(COORDINATOR) or f"{LOOPBACK}:{free_port()}"
    if address.rpartition(":")[0] in (LOOPBACK, "localhost"):
        _private_jax().bind_cpu_collectives(LOOPBACK)
    return {
        "coordinator_address": address,
        "coordinator_bind_address": address,
        "num_processes": size,
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }


def _private_jax() -> ModuleType:
    """Imported late, so that a rename inside JAX can break pods only."""
    from tpuframe.parallel import private_jax

    return private_jax


def _join(where: dict[str, Any], heartbeat_seconds: int) -> None:
    """Connects from a thread, since JAX's own time limit aborts the process without a cause."""
    limit = _setting(JOIN_SECONDS, default=300, least=1)
    joined: futures.Future[None] = futures.Future()

    def connect() -> None:
        try:
            jax.distributed.initialize(
                **where,
                initialization_timeout=limit + 60,
                heartbeat_timeout_seconds=heartbeat_seconds,
            )
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=connect, name="tpuframe-join", daemon=True).start()
    atexit.register(lambda: joined.done() or watchdog.exit_now(1))
    if limit > _QUIET_SECONDS and futures.wait([joined], _QUIET_SECONDS).not_done:
        logger.info("waiting up to %d s for the other hosts to start", limit)
        waited = _QUIET_SECONDS
    else:
        waited = 0
    if futures.wait([joined], limit - waited).not_done:
        state = _private_jax().runtime()
        raise RunError(
            f"a host is missing: host {state.process_id} of {state.num_processes} timed out after "
            f"{limit} s waiting for the others to join at {state.coordinator_address}. Start the "
            "same command on every host, as `tpuframe launch` does (gcloud's ssh needs "
            f"--worker=all), or raise {JOIN_SECONDS}."
        )
    joined.result()


def _setting(name: str, default: int, least: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal() or int(text) < least:
        raise UserError(f"{name}: expected a whole number from {least} up, got {text!r}.")
    return int(text)
