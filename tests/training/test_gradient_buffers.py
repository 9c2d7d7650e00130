"""On one CPU, a large model's step writes its gradients over those of the step before."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from tpuframe import Loss, TPUConfig, Trainer
from tpuframe.training.config import TrainConfig
from tpuframe.training.gradient_buffers import GradientBuffers

WIDTH = 3000  # The kernel takes 36 MB.


class Sums:
    def build(self, rngs):
        return nnx.Linear(WIDTH, WIDTH, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def loss(self, model, batch, key):
        return Loss(model(batch).sum(), len(batch))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_old_gradients_lend_their_memory_and_never_their_values(monkeypatch, microbatches):
    addresses, keep = [], GradientBuffers.keep

    def noting(self, gradients):
        addresses.append(gradients["kernel"].unsafe_buffer_pointer())
        keep(self, gradients)

    monkeypatch.setattr(GradientBuffers, "keep", noting)
    batches = np.random.default_rng(0).normal(size=(5, 2, WIDTH)).astype(np.float32)
    batches[1, 0, 0] = np.nan
    tpu = TPUConfig(simulate=True, num_cores=1, mixed_precision=False)
    train = TrainConfig(steps=None, microbatches=microbatches)
    trainer = Trainer(Sums(), optax.sgd(1), tpu, train=train)
    for metrics in trainer.steps(list(batches)):
        if metrics["step"] == 3:  # This frees the buffers.
            trainer.evaluate([batches[0]])

    expected = -np.delete(batches, 1, axis=0).mean(1, dtype=np.float64).sum(0)
    np.testing.assert_allclose(trainer.model.kernel[:, 7], expected, atol=1e-5)
    assert len(set(addresses[:3])) == len(set(addresses[3:])) == 1


@pytest.mark.parametrize(("width", "is_one_cpu"), [(WIDTH, False), (100, True)])
def test_accelerators_and_small_models_keep_nothing(width, is_one_cpu):
    weights = {"kernel": jax.ShapeDtypeStruct((width, width), np.float32)}
    assert GradientBuffers(weights, is_one_cpu).take() == {}
