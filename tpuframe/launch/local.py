"""A pod of processes on this machine's CPU, talking over loopback."""

import contextlib
import logging
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from tpuframe.errors import ConfigError, Preempted, RunError, UserError
from tpuframe.launch.environment import Environment
from tpuframe.launch.local_files import LocalFiles
from tpuframe.launch.request import Request
from tpuframe.parallel import pod
from tpuframe.run import RunConfig

logger = logging.getLogger(__name__)

DEFAULT_PROCESSES = 2

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 20  # For the others to exit by themselves once one worker has.


def launch(
    request: Request,
    dry_run: bool,
    check: Callable[[LocalFiles], None],
    env: Environment,
    processes: int | None = None,
    chips_per_host: int | None = None,
    max_restarts: int = 3,
) -> None:
    env.require_all()
    if chips_per_host and processes:
        raise UserError("--chips-per-host and --processes both set the hosts; keep one.")
    if chips_per_host:
        processes = request.hosts_per_slice(chips_per_host) * request.tpu.num_slices
    count = _count_processes(request, processes)
    command = [sys.executable, "-m", "tpuframe", request.command, *request.words]
    if not dry_run:  # Nothing is rented, and the workers check for themselves.
        supervise(command, count, max_restarts, env)
        return
    check(request.local_files())
    if env.secret:
        logger.info("the workers take %s from the shell", ", ".join(env.secret))
    for settings in worker_settings(count):
        variables = [f"{name}={value}" for name, value in {**env.plain, **settings}.items()]
        print(shlex.join(["env", *variables, *command]), "&")
    print("wait")


def supervise(
    command: Sequence[str], count: int, max_restarts: int, env: Environment | None = None
) -> None:
    """Runs `count` workers to their end, starting all again after a death or a pre-emption."""
    with _stop_signals() as signals:
        for restarts in range(max_restarts + 1):
            with contextlib.closing(_Workers(command, count, env or Environment())) as workers:
                index, status = workers.wait(signals)
            if status == 0:
                return
            cause = f"worker {index} {_describe(status)}"
            if status == 2:
                raise UserError(f"{cause}; its message is above. A restart would not help.")
            if signals or restarts == max_restarts:
                break
            logger.warning("%s; restart %d of %d", cause, restarts + 1, max_restarts)
    if status in (143, -signal.SIGTERM) or len(signals) > 1:
        raise Preempted("stopped; run the same command to resume from the last checkpoint")
    raise RunError(f"{cause}; giving up after {restarts} restart(s).")


def worker_settings(count: int) -> list[dict[str, str]]:
    """The environment variables of each process of a new pod."""
    shared = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "1",  # A simulated slice sets its own number.
        "PYTHONUNBUFFERED": "1",
        pod.COORDINATOR: f"{pod.LOOPBACK}:{pod.free_port()}",
        pod.NUM_PROCESSES: str(count),
    }
    if any(name.lower().endswith("_proxy") for name in os.environ):
        shared["no_grpc_proxy"] = pod.LOOPBACK
    return [shared | {pod.PROCESS_ID: str(index)} for index in range(count)]


class _Workers:
    """One life of the pod."""

    def __init__(self, command: Sequence[str], count: int, env: Environment) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._relays: list[threading.Thread] = []
        shared = {**os.environ, **env.plain, **env.secret, pod.LAUNCHER: str(os.getpid())}
        for index, settings in enumerate(worker_settings(count)):
            process = subprocess.Popen(
                command,
                env=shared | settings,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C reaches the launcher alone, which passes it on.
            )
            self._processes.append(process)
            relay = threading.Thread(target=_relay, args=(index, process, env), daemon=True)
            self._relays.append(relay)
            relay.start()
            logger.info("started worker %d as process %d", index, process.pid)

    def wait(self, signals: Sequence[int]) -> tuple[int, int]:
        """The worker whose end explains the pod's, and its status; 0 if all succeeded."""
        ended: dict[int, int] = {}
        deadline, has_forwarded = float("inf"), False
        while len(ended) < len(self._processes) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if len(signals) > 1:
                return 0, -signal.SIGKILL
            if signals and not has_forwarded:
                has_forwarded = True
                logger.info("asking the workers to save and stop; a second signal kills them")
                for process in self._processes:
                    process.terminate()
            for index, process in enumerate(self._processes):
                if index not in ended and (status := process.poll()) is not None:
                    ended[index] = status
                    if status:  # Nothing can be saved without a worker that was killed.
                        grace = _GRACE_SECONDS if status > 0 else 0
                        deadline = min(deadline, time.monotonic() + grace)
        return max(ended.items(), key=lambda end: (end[1] == 2, end[1] < 0, end[1] != 0))

    def close(self) -> None:
        """Leaves no process behind, a worker's own children included."""
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        for process, relay in zip(self._processes, self._relays, strict=True):
            process.wait()
            relay.join(_GRACE_SECONDS)


def _count_processes(request: Request, asked: int | None) -> int:
    tpu, batch = request.tpu.sized(), request.config and request.config.train.global_batch_size
    devices = tpu.devices_per_slice and tpu.devices_per_slice * tpu.num_slices
    count = asked or (tpu.hosts_per_slice * tpu.num_slices if tpu.chip else DEFAULT_PROCESSES)
    if devices and devices % count:
        divisors = ", ".join(str(n) for n in range(1, devices + 1) if devices % n == 0)
        raise UserError(f"--processes: {count} cannot share {devices} devices; use {divisors}.")
    if batch and batch % count and not _may_share_rows(request.config, devices or count):
        message = f"{batch} rows cannot be split over {count} processes; change either."
        raise ConfigError([("train.global_batch_size", message)])
    return count


def _may_share_rows(config: RunConfig | None, devices: int) -> bool:
    """Whether `mesh.context` may spread a row over several processes."""
    if config is None or config.workload().row_length is None:
        return False
    rows = (config.train.global_batch_size or devices) // config.train.microbatches
    return rows < devices if config.mesh.context == "auto" else config.mesh.context > 1


def _relay(index: int, process: subprocess.Popen[bytes], env: Environment) -> None:
    assert process.stdout is not None
    with process.stdout as lines:
        for line in lines:
            text = env.redact(line.decode(errors="replace").rstrip())
            with contextlib.suppress(OSError):  # A closed terminal must not block the worker.
                sys.stderr.write(f"[worker {index}] {text}\n")
                sys.stderr.flush()


@contextlib.contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """The requests to stop that have arrived so far."""
    received: list[int] = []
    replaced = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP  # As under nohup.
    }
    try:
        yield received
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _describe(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return "was pre-empted" if status == 143 else f"exited with status {status}"
