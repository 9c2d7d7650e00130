"""Starts real tpuframe processes, and ends those that a failed test leaves."""

import contextlib
import json
import os
import pathlib
import re
import subprocess
import sys
import time

import psutil

from tpuframe.launch.local import worker_settings

ROOT = pathlib.Path(__file__).resolve().parents[2]
TOY = str(ROOT / "tests/pods/toy.yaml")
PATIENCE = 300  # Seconds; it only bounds a hang.


class Process:
    def __init__(self, module, arguments, log, environment):
        self._log = log
        with open(log, "w") as file:
            self.popen = subprocess.Popen(
                [sys.executable, "-m", module, *map(str, arguments)],
                cwd=ROOT,
                env=environment,
                stdout=file,
                stderr=subprocess.STDOUT,
            )

    @property
    def output(self):
        return self._log.read_text()

    @property
    def weights(self):
        return re.search(r"weights (\w{64})", self.output)[1]

    @property
    def worker_ids(self):
        return [int(pid) for pid in re.findall(r"started worker \d+ as process (\d+)", self.output)]

    def ends_with(self, status):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(PATIENCE)
        assert self.popen.returncode == status, self.output
        return self


class Processes:
    def __init__(self, folder, environment):
        self._folder, self._environment, self._started = folder, environment, []

    def start(self, *arguments, module="tpuframe", **environment):
        log = self._folder / f"process-{len(self._started)}.log"
        self._started.append(Process(module, arguments, log, self._environment | environment))
        return self._started[-1]

    def launch(self, config, count, *words, **environment):
        words = "launch", config, "--on=local", f"--processes={count}", *words
        return self.start(*words, **environment)

    def bare_pod(self, config, *words):
        """Two hosts with no launcher to look after them."""
        words = ("train", config, "tpu.enable_pod_coordination=true", *words)
        return [self.start(*words, **settings) for settings in worker_settings(2)]

    def close(self):
        for process in self._started:
            process.popen.kill()
            process.popen.wait()


def child_environment(bytecode_folder):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    if environment.pop("PYTHONDONTWRITEBYTECODE", None):  # Or each would compile JAX's source.
        environment.setdefault("PYTHONPYCACHEPREFIX", str(bytecode_folder))
    return environment


def faults(marks, *planned):
    """Overrides for the toy task, from (kind, host, step)."""
    listed = [dict(zip(("kind", "host", "step"), fault, strict=True)) for fault in planned]
    return f"task_args.marks={marks}", f"task_args.faults={json.dumps(listed)}"


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def figures(metrics_text, name):
    lines = map(json.loads, metrics_text.splitlines())
    return [(line["step"], line[name]) for line in lines if name in line]
