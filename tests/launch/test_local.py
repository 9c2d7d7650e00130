"""The local launcher's own logic, with shell scripts for workers. tests/pods has real ones."""

import os
import pathlib
import shlex
import subprocess
import sys

import pytest

from tests.pods.processes import ROOT, is_alive, wait_until
from tpuframe.errors import Preempted, RunError, UserError
from tpuframe.launch.environment import Environment
from tpuframe.launch.local import supervise


def run(script, max_restarts=2):
    supervise(["sh", "-c", f"echo >> lives-$TPUFRAME_PROCESS_ID; {script}"], 2, max_restarts)


def lives():
    return len(pathlib.Path("lives-0").read_text())


def test_logs_carry_their_workers_number(capsys):
    run("echo out $TPUFRAME_PROCESS_ID; echo err $TPUFRAME_NUM_PROCESSES >&2")
    lines = ["[worker 0] err 2", "[worker 0] out 0", "[worker 1] err 2", "[worker 1] out 1"]
    assert sorted(capsys.readouterr().err.splitlines()) == lines


def test_workers_get_the_variables_and_their_logs_hide_the_secret_ones(capsys):
    env = Environment.parse(["GREETING=good day", "MY_TOKEN=not for logs"])
    supervise(["sh", "-c", "echo $GREETING, $MY_TOKEN"], 1, 0, env)
    assert "[worker 0] good day, <MY_TOKEN>" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("status", "error", "expected"), [(1, RunError, 3), (143, Preempted, 3), (2, UserError, 1)]
)
def test_restarts_end_at_the_limit_and_never_follow_bad_input(status, error, expected):
    with pytest.raises(error):
        run(f"exit $((TPUFRAME_PROCESS_ID * {status}))")
    assert lives() == expected


def test_a_death_ends_the_survivors_and_their_children():
    survivor = "sleep 600 & echo $! > draft; mv draft child; wait"
    victim = "until [ -e child ]; do sleep 0.05; done; kill -9 $$"
    with pytest.raises(RunError, match="worker 1 was killed by signal 9"):
        run(f"if [ $TPUFRAME_PROCESS_ID = 0 ]; then {survivor}; else {victim}; fi", 0)
    wait_until(lambda: not is_alive(int(pathlib.Path("child").read_text())), seconds=5)


@pytest.mark.parametrize("name", ["TERM", "INT"])
def test_a_signal_to_the_launcher_lets_every_worker_save(name):
    with pytest.raises(Preempted):
        run(
            "trap 'touch saved-$TPUFRAME_PROCESS_ID; exit 143' TERM; "
            "touch up-$TPUFRAME_PROCESS_ID; "
            "until [ -e up-0 ]; do sleep 0.05; done; "
            f"[ $TPUFRAME_PROCESS_ID = 0 ] || kill -{name} $TPUFRAME_LAUNCHER; "
            "while :; do sleep 0.05; done"
        )
    assert os.path.exists("saved-0") and os.path.exists("saved-1") and lives() == 1


@pytest.mark.parametrize(
    ("words", "count"),
    [((), 2), (("--processes=3",), 3), (("tpu.tpu_version=v5e", "tpu.num_cores=16"), 4)],
)
def test_a_dry_run_prints_a_command_for_each_process(launch, words, count):
    value = 'data.prefix=it\'s "$HOME"'
    *lines, last = launch("quickstart", "--on=local", "--dry-run", value, *words).out.splitlines()
    assert (len(lines), last) == (count, "wait")
    for index, command in enumerate(map(shlex.split, lines)):
        assert {value, f"TPUFRAME_PROCESS_ID={index}"} <= set(command)
        assert any(word.startswith("TPUFRAME_COORDINATOR=127.0.0.1:") for word in command)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("tpu.num_cores=4", "--processes=3"), "use 1, 2, 4"),
        (("train.global_batch_size=3",), "cannot be split over 2"),
        (("--status",), "--status is for --on tpu-vm or gke"),
    ],
)
def test_refusals(launch, words, message):
    assert message in launch("quickstart", "--on=local", *words, status=2).err


@pytest.mark.parametrize(
    ("script", "command"), [("train.py", "train"), ("launch_pod.sh", "launch")]
)
def test_the_scripts_front_their_commands(monkeypatch, script, command):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    usage = subprocess.check_output([ROOT / "scripts" / script, "--help"], text=True)
    assert usage.startswith(f"usage: tpuframe {command}")
