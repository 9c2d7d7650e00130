"""Distillation, DPO and GRPO on two processes, one of which is killed."""

import os
import signal

import pytest

from tests.pods.processes import wait_until
from tests.post_training.support import METHODS, assert_same_weights, logged, words, write_files

STEPS = 200


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", METHODS)
def test_a_killed_run_ends_with_an_unbroken_runs_weights(method, tmp_path, processes):
    write_files(tmp_path)
    settings = f"""model.pretrained={tmp_path}/student data.train={tmp_path}/data.jsonl
        tpu.simulate=false mesh.fsdp=2 train.steps={STEPS} train.checkpoint_every=20
        optimizer.learning_rate=0.002 data.eval={tmp_path}/data.jsonl"""
    if method == "distill":
        settings += f" distill.teacher={tmp_path}/teacher distill.on_policy=0.5"

    def launch(name):
        config, *overrides = words(method, settings, f"run_dir={tmp_path / name}")
        return processes.launch(config, 2, "--max-restarts=0", *overrides)

    launch("unbroken").ends_with(0)
    killed = launch("killed")
    wait_until((tmp_path / "killed/checkpoints/20").exists)
    os.kill(killed.worker_ids[1], signal.SIGKILL)
    assert killed.popen.wait(300) != 0 and len(logged(tmp_path / "killed", "loss")) < STEPS
    assert "resuming from the checkpoint" in launch("killed").ends_with(0).output
    assert_same_weights(tmp_path / "killed", tmp_path / "unbroken")
