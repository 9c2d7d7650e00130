"""GradCache's gradient and memory, resumes, LoRA, and the steps as a TPU would get them."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from tests.embedders.support import DENSE, embed, logged, write_records
from tests.models.families.test_runs import kernels, lower_step
from tests.pretrained.support import QUICK, tpuframe
from tpuframe import Trainer
from tpuframe.objectives.context import LossContext
from tpuframe.objectives.contrastive import _vectors, query_losses
from tpuframe.run import load_config
from tpuframe.run.lowering import lower_train_step
from tpuframe.training.gradients import Microbatches

TINY = ("model.preset=tiny", "model.num_encoder_layers=1", "data.input_length=32", *QUICK)


@pytest.mark.exhaustive
def test_with_dropout_the_cached_gradient_is_that_of_the_plain_loss(tmp_path):
    words = [*TINY, f"data.train={write_records(tmp_path / 'a.jsonl')}", "model.dropout_rate=0.3"]
    words += ["train.global_batch_size=8", "train.microbatches=2"]
    config, mesh, _ = load_config("embedder", words).placed_on(jax.devices()[:1])
    job = config.job(config.context(mesh, 8))
    batch = next(job.batches)
    trainer = Trainer(job.task, optax.sgd(1.0), config.tpu, mesh=mesh, train=config.train)
    graph, before = nnx.split(trainer.model)
    before = jax.tree.map(np.array, before)

    def plain_loss(weights):
        def call(_, part, key):
            context = LossContext(key, part["example_ids"], part["example_ids"].shape[1])
            return _vectors(nnx.merge(graph, weights), part, context)

        key = jax.random.fold_in(jax.random.key(config.seed), 1)
        vectors = Microbatches(2, batch, key, call).map(None)
        return query_losses(vectors, jax.device_put(batch), 0.05)[0].mean()

    loss, gradients = jax.jit(jax.value_and_grad(plain_loss))(before)
    (metrics,) = trainer.steps([batch])
    assert metrics["loss"] == pytest.approx(float(loss), rel=1e-5)
    steps = jax.tree.map(np.subtract, before, nnx.state(trainer.model))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), steps, gradients)


@pytest.mark.exhaustive
def test_memory_stays_flat_as_microbatches_are_added():
    def temporary_bytes(examples, microbatches):
        words = [f"train.global_batch_size={examples}", f"train.microbatches={microbatches}"]
        config = load_config("embedder", [*TINY, "data.input_length=128", *words])
        compiled = lower_train_step(config, jax.devices()[:1]).lowered.compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(1024, 64) < 1.5 * temporary_bytes(32, 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings", [["lora.rank=2"], ["model.dropout_rate=0.1", "data.pack=true"]]
)
def test_a_stopped_run_goes_on_as_an_unbroken_one(settings, tmp_path):
    def train(run, steps):
        words = [f"model.pretrained={DENSE}", f"data.train={write_records(tmp_path / 'a.jsonl')}"]
        words += ["data.negative_field=negatives", "data.max_negatives=1", "data.input_length=32"]
        words += ["train.global_batch_size=4", "train.microbatches=2", "train.log_every=1"]
        words += [f"run_dir={run}", f"train.steps={steps}", "optimizer.learning_rate=0.01"]
        tpuframe("train", "embedder", *words, *settings, *QUICK)

    for run, steps in [("whole", 4), ("parts", 2), ("parts", 4)]:
        train(tmp_path / run, steps)
    assert logged(tmp_path / "parts", "loss") == logged(tmp_path / "whole", "loss")
    tpuframe("export", tmp_path / "parts", tmp_path / "out")
    models = tmp_path / "whole", tmp_path / "out", DENSE
    trained, exported, untrained = (embed(model, ["kite"], tmp_path) for model in models)
    np.testing.assert_allclose(trained, exported, atol=1e-6)
    assert np.abs(trained - untrained).max() > 1e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize("objective", ["contrastive", "rerank"])
def test_a_sharded_step_lowers_for_a_tpu(objective):
    words = f"""model.preset=t5-1.1-small model.num_encoder_layers=1 model.num_decoder_layers=1
        data.objective={objective} data.negative_field=negatives data.input_length=256
        mesh.data=2 mesh.fsdp=2 mesh.tensor=2 tpu.mixed_precision=true
        train.global_batch_size=16 train.microbatches=2"""
    assert kernels(lower_step("v5e", words).lowered)
