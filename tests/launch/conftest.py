import contextlib
import json
import os
import pathlib
import shlex
import signal
import sys
import sysconfig

import pytest

from tpuframe import cli
from tpuframe.cli import host_check
from tpuframe.errors import UserError
from tpuframe.launch import rehearsal, tpu_vm


class Cloud:
    def __init__(self, folder):
        self.folder = folder

    def calls(self, tool):
        log = self.folder / "calls.jsonl"
        calls = map(json.loads, log.read_text().splitlines() if log.exists() else ())
        return [words for name, *words in calls if name == tool]

    def runs(self):
        """The run's folder on each worker."""
        return sorted(self.folder.glob("workers/*/tpuframe-runs/*"))

    def kill_workers(self):
        for run in self.runs():
            if not (run / "status").exists():
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    os.kill(int((run / "pid").read_text()), signal.SIGKILL)


@pytest.fixture(autouse=True)
def cloud(tmp_path, monkeypatch):
    """Puts stand-ins first on the PATH, so that no test here can reach a real tool."""
    folder = tmp_path / "cloud"
    (folder / "bin").mkdir(parents=True)
    stand_in = str(pathlib.Path(__file__).with_name("stand_in.py"))
    for tool in ("gcloud", "kubectl", "uv", "ssh-add"):
        command = shlex.join([sys.executable, "-S", stand_in, tool])
        (folder / "bin" / tool).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / "bin" / tool).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN_CLOUD", str(folder))
    monkeypatch.setenv("STAND_IN_PACKAGES", sysconfig.get_path("purelib"))
    monkeypatch.setenv("HOME", str(folder))  # It holds no key and no credentials.
    for name in ("CLOUDSDK_COMPUTE_ZONE", "CLOUDSDK_CONFIG", "GOOGLE_APPLICATION_CREDENTIALS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(tpu_vm, "POLL_SECONDS", 0.1)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", list(sys.path))  # A config's modules add their folder.
    yield Cloud(folder)
    Cloud(folder).kill_workers()


@pytest.fixture(autouse=True)
def quick_check(monkeypatch):
    """Checks in the unpacked bundle, but in this process. test_rehearsal.py starts a real one."""

    def check(python, cwd, variables, orders, env):
        try:
            with contextlib.chdir(cwd):
                host_check.check(orders)
        except UserError as error:
            raise UserError(f"{error}\n{rehearsal.NOTHING_STARTED}") from None

    monkeypatch.setattr(rehearsal, "_make_venv", lambda *_: sys.executable)
    monkeypatch.setattr(rehearsal, "_check", check)


@pytest.fixture
def trainer(monkeypatch):
    """Sets the shell script that plays `tpuframe` on the workers."""
    return lambda script: monkeypatch.setenv("STAND_IN_TRAINER", f"#!/bin/sh\n{script}\n")


@pytest.fixture
def launch(capfd):
    def run(*words, status=0):
        returned = cli.main(["launch", *words])
        captured = capfd.readouterr()
        assert returned == status, captured.err
        return captured

    return run
