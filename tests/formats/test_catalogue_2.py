"""Version 2 of a `sequential` run's catalogue, with times and item vectors, still opens.

The sample is 2 steps of a warm start from `v1_sequential`, which it no longer needs.
"""

import pathlib
import shutil

import pytest

from tests.tasks.sequential.test_run import logged
from tpuframe.cli import main

UNBROKEN_LOSSES = [2.621577, 2.498078, 2.535007, 2.419832]


@pytest.mark.slow
def test_a_warm_start_with_vectors_resumes_as_if_unbroken(tmp_path, monkeypatch):
    monkeypatch.chdir(
        shutil.copytree(pathlib.Path(__file__).with_name("v2_sequential"), tmp_path / "sample")
    )
    assert main(["train", "sample.yaml", "train.steps=4"]) == 0
    assert logged("run", "loss") == pytest.approx(UNBROKEN_LOSSES, abs=1e-4)
    assert logged("run", "eval_loss")[-1] == pytest.approx(2.453306, abs=1e-4)
