"""Faults brought on real processes. The bar is the weights of an unbroken run, bit for bit."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.pods.emulator import BUCKET, Emulator
from tests.pods.processes import PATIENCE, ROOT, TOY, faults, figures, is_alive, wait_until
from tpuframe.launch.local import worker_settings

pytestmark = pytest.mark.slow


def losses(run_dir):
    return figures((run_dir / "metrics.jsonl").read_text(), "loss")


def largest_array_file(checkpoint):
    return max(checkpoint.glob("state/ocdbt.process_*/d/*"), key=os.path.getsize)


def test_eval_on_two_processes_counts_five_examples_and_one(unbroken):
    metrics = (unbroken[0] / "metrics.jsonl").read_text()
    assert (figures(metrics, "eval_five"), figures(metrics, "eval_one")) == ([(40, 5)], [(40, 1)])


def test_kills_and_a_preemption_leave_no_trace(processes, unbroken, tmp_path):
    run_dir = tmp_path / "run"
    planned = faults(tmp_path, ("kill", 1, 12), ("kill_in_save", 0, 18), ("term", 1, 27))
    run = processes.launch(TOY, 2, f"run_dir={run_dir}", *planned).ends_with(0)

    assert run.output.count("was killed by signal 9") == 2
    assert "discarding the unfinished checkpoint" in run.output
    assert "was pre-empted; restart 3 of 3" in run.output
    assert "[worker 1] tpuframe: stopped at step" in run.output
    assert run.weights == unbroken[1]
    assert losses(run_dir) == losses(unbroken[0])
    assert sorted(os.listdir(run_dir / "checkpoints")) == ["30", "35", "40"]
    assert len(run.worker_ids) == 8 and not any(map(is_alive, run.worker_ids))


def test_damage_and_a_full_disk_lose_no_good_checkpoint(processes, unbroken, tmp_path):
    run_dir = shutil.copytree(unbroken[0], tmp_path / "run")
    flipped = largest_array_file(run_dir / "checkpoints/40")
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    os.truncate(largest_array_file(run_dir / "checkpoints/35"), 10)
    words = f"run_dir={run_dir}", "train.keep_checkpoints=1"
    run = processes.launch(TOY, 2, *words, *faults(tmp_path, ("fill_disk", 1, 32))).ends_with(0)

    assert "checkpoints/40 is corrupt: the checksum of state/" in run.output
    assert "has 10 bytes, not" in run.output
    assert sorted(os.listdir(run_dir / "damaged")) == ["35", "40"]
    assert "checkpoints/35 could not be written: the disk is full" in run.output
    assert run.output.count("resuming from the checkpoint of step 30") == 2
    assert "Traceback" not in run.output
    assert run.weights == unbroken[1]


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_survivor_stops_within_30_seconds_with_no_launcher(processes, tmp_path, victim):
    # The survivor is held outside any collective, as it would be on a TPU: no socket tells it.
    planned = faults(tmp_path, ("kill", victim, 3), ("pause", 1 - victim, 3))
    hosts = processes.bare_pod(TOY, f"run_dir={tmp_path / 'run'}", *planned)
    hosts[victim].ends_with(-signal.SIGKILL)
    killed_at = float((tmp_path / "fault-0").read_text())
    assert hosts[1 - victim].popen.wait(30) != 0
    assert time.time() - killed_at < 30


def test_one_hosts_bad_record_saves_and_ends_both_with_its_message(processes, tmp_path):
    planned = faults(tmp_path, ("bad_record", 1, 7))
    for host in processes.bare_pod(TOY, f"run_dir={tmp_path / 'run'}", *planned):
        assert host.ends_with(2).output.count("toy.jsonl, line 7: not a record") == 1
        assert "Traceback" not in host.output
    assert time.time() - float((tmp_path / "fault-0").read_text()) < 30
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["5", "6"]


@pytest.mark.exhaustive
def test_a_second_run_is_refused_and_workers_die_with_their_launcher(processes, tmp_path):
    run_dir = f"run_dir={tmp_path / 'run'}"
    first = processes.launch(TOY, 2, run_dir, *faults(tmp_path, ("pause", 0, 2)))
    wait_until((tmp_path / "fault-0").exists)
    second = processes.start("train", TOY, run_dir).ends_with(2)
    assert f"in use by another run (process {first.worker_ids[0]} on" in second.output

    first.popen.kill()
    wait_until(lambda: not any(map(is_alive, first.worker_ids)), seconds=10)

    # The dead run's claim is no obstacle, and Ctrl-C saves.
    third = processes.start("train", TOY, run_dir, "train.steps=1000000")
    wait_until(lambda: "step 1/" in third.output)
    third.popen.send_signal(signal.SIGINT)
    third.ends_with(143)
    step = max(map(int, os.listdir(tmp_path / "run/checkpoints")))
    assert f"stopped at step {step} with a checkpoint" in third.output


def test_a_missing_host_gives_a_timed_error(processes, tmp_path):
    words = "train", TOY, f"run_dir={tmp_path / 'run'}", "tpu.enable_pod_coordination=true"
    alone = [
        processes.start(*words, TPUFRAME_JOIN_SECONDS="2", **worker_settings(2)[host])
        for host in (0, 1)
    ]
    for host, process in enumerate(alone):
        message = f"a host is missing: host {host} of 2 timed out after 2 s"
        assert message in process.ends_with(1).output
        assert "Traceback" not in process.output


def test_hosts_with_unequal_batches_stop_together_and_share_a_clock(processes, tmp_path):
    planned = faults(tmp_path, ("end", 1, 4))
    words = f"run_dir={tmp_path / 'run'}", "train.checkpoint_seconds=1e-6", *planned
    for host in processes.bare_pod(TOY, *words):
        assert "unequal numbers of batches: those of host 1 ended" in host.ends_with(0).output
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["1", "2", "3"]


def test_a_run_dir_that_hosts_do_not_share_is_refused(processes, tmp_path):
    words = "train", TOY, "run_dir=~/run", "tpu.enable_pod_coordination=true"
    hosts = [
        processes.start(*words, HOME=str(tmp_path / f"disk{host}"), **settings)
        for host, settings in enumerate(worker_settings(2))
    ]
    for host in hosts:
        assert "host 1 cannot see what host 0 writes" in host.ends_with(2).output
    assert not list(tmp_path.glob("disk*/run"))


def test_a_closed_terminal_saves(environment, tmp_path, request):
    # Under nohup, the run would inherit an ignored SIGHUP.
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    command = "-m", "tpuframe", "train", TOY, f"run_dir={tmp_path}", "train.steps=1000000"
    ours, theirs = os.openpty()
    # Opening the terminal makes it the new session's own, so that closing it sends SIGHUP.
    attach = f'exec "$@" <>{os.ttyname(theirs)} >&0 2>&0'
    words = ["sh", "-c", attach, "sh", sys.executable, *command, "train.checkpoint_every=1000000"]
    with subprocess.Popen(words, cwd=ROOT, env=environment, start_new_session=True) as run:
        try:
            shown = b""
            while b"step 1/" not in shown and run.poll() is None:
                shown += os.read(ours, 4096) if select.select([ours], [], [], 1)[0] else b""
            os.close(theirs)
            os.close(ours)
            assert run.wait(PATIENCE) == 143
        finally:
            run.kill()
    assert os.listdir(tmp_path / "checkpoints") == [str(losses(tmp_path)[-1][0])]


@pytest.mark.exhaustive
def test_a_flaky_bucket_and_an_installed_tensorflow_change_nothing(processes, unbroken, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    with contextlib.closing(Emulator(failures=0.05)) as emulator:
        for steps in (20, 40):
            words = f"run_dir=gs://{BUCKET}/run", "train.checkpoint_every=10", "--max-restarts=0"
            words += f"train.steps={steps}", "train.keep_checkpoints=1"
            run = processes.launch(TOY, 2, *words, PYTHONPATH=path, **emulator.environment)
            assert "warning" not in run.ends_with(0).output
    assert run.weights == unbroken[1]
    assert figures(emulator.read("run/metrics.jsonl").decode(), "loss") == losses(unbroken[0])
    assert {name.partition("/")[0] for name in emulator.names("run/checkpoints/")} == {"40"}
    assert emulator.failed > 10 and emulator.strays == []
