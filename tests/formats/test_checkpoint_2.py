"""Version 2 of the checkpoint still opens. Its sample was written once, by 4 steps of `script`."""

import pathlib
import shutil

import numpy as np
import optax
import pytest
from flax import nnx

from tpuframe import Loss, TPUConfig, TrainConfig, Trainer

UNBROKEN_LOSSES = [0.0, 6.564312, 21.26837, 33.527885, 35.392693, 26.610275]


class Probe:
    trainable = nnx.PathContains("bias")

    def build(self, rngs):
        return nnx.Linear(4, 4, rngs=rngs)

    def loss(self, model, batch, key):
        return Loss((model(batch) ** 2).sum(), 1)


def script(run_dir, steps, **train):
    """Frozen weights, and two passes of three batches."""
    config = TrainConfig(steps=steps, keep_checkpoints=1, eval_every=1, **train)
    tpu = TPUConfig(simulate=True, num_cores=1, mixed_precision=False)
    trainer = Trainer(Probe(), optax.sgd(0.1, momentum=0.9), tpu, run_dir, train=config)
    for epoch in range(2):
        batches = [np.full((1, 4), 3 * epoch + n, np.float32) for n in range(3)]
        for metrics in trainer.steps(batches, lambda trainer: {"loss": trainer.step}):
            yield float(metrics["loss"])


def test_a_run_with_frozen_weights_a_best_and_a_milestone_resumes(tmp_path):
    """The sample had `keep_best="loss"` and `keep_every=3`."""
    run_dir = shutil.copytree(pathlib.Path(__file__).parent / "v2_frozen", tmp_path / "run")
    assert list(script(run_dir, 6)) == pytest.approx(UNBROKEN_LOSSES[4:], rel=1e-5)
    assert sorted(path.name for path in (run_dir / "checkpoints").iterdir()) == ["1", "3", "6"]
    assert len(list((run_dir / "frozen").iterdir())) == 1
