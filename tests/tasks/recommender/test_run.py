import json
import subprocess
import sys
import types

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from tpuframe import Trainer, create_mesh
from tpuframe.errors import ConfigError, DataError, UserError
from tpuframe.run import load_config
from tpuframe.run.loading import open_model
from tpuframe.run.train import train
from tpuframe.tasks.recsys.tables import host_rows
from tpuframe.training.job import JobContext

COUNT = 21


@pytest.fixture
def small(tmp_path):
    """Overrides of `next_item` for a run of a few steps. An example's label is its number."""
    path = tmp_path / "visits.jsonl"
    rows = [{"visited": [3 * i, 70 - i][: i % 3], "label": i} for i in range(COUNT)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    sizes = "model.embedding_dim=8 model.top_mlp=[] train.global_batch_size=8 train.log_every=1"
    schedule = "optimizer.warmup_steps=2 optimizer.decay_steps=9 tpu.mixed_precision=false"
    return [f"data.train={path}", f"data.eval={path}", *sizes.split(), *schedule.split()]


def job_of(overrides):
    context = JobContext(create_mesh(), 8, 0, 0, 1)
    return load_config("next_item", overrides).job(context)


def logged(run_dir, key):
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[key] for line in lines if key in line}


def command(*arguments):
    subprocess.run(
        [sys.executable, "-m", "tpuframe", *map(str, arguments)], check=True, timeout=600
    )


@pytest.mark.parametrize("most_listed", [COUNT, 0])
def test_each_epoch_has_every_example_once_and_resumes_anywhere(small, monkeypatch, most_listed):
    monkeypatch.setattr("tpuframe.tasks.recommender.batches.MOST_EXAMPLES_LISTED", most_listed)
    batches, other = job_of(small).batches, job_of(small).batches
    epochs = np.concatenate([next(batches)["labels"] for _ in range(COUNT)]).reshape(8, COUNT)
    assert (np.sort(epochs) == np.arange(COUNT)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 8
    for _ in range(4):
        other.set_state(other.merge_states([batches.get_state()]))
        jax.tree.map(np.testing.assert_array_equal, next(other), next(batches))
    with pytest.raises(UserError, match="newer tpuframe"):
        other.set_state({"format": 3})
    other.set_state({"format": 1, "examples_used": 3})  # As released, at any size.
    assert (next(other)["labels"] == np.random.default_rng([0, 0]).permutation(COUNT)[3:11]).all()


def test_interleaved_hosts_share_out_the_same_global_batch(small, monkeypatch):
    hosts = np.array([0, 0, 1, 1, 1, 1, 0, 0])
    devices = np.array([types.SimpleNamespace(process_index=host) for host in hosts])
    with monkeypatch.context() as patch:
        patch.setattr(jax, "process_count", lambda: 2)
        patch.setattr(jax, "process_index", lambda: 0)
        own = host_rows(types.SimpleNamespace(devices=devices, size=8), 8)
    assert own.tolist() == [0, 1, 6, 7]
    whole = next(job_of(small).batches)["labels"]
    monkeypatch.setattr("tpuframe.tasks.recommender.config.host_rows", lambda *_: own)
    np.testing.assert_array_equal(next(job_of(small).batches)["labels"], whole[own])


def test_a_holdout_is_the_end_of_the_data_and_is_not_trained_on(small):
    batches = job_of([*small, "data.eval=null", "data.holdout=0.24"]).batches
    assert {*next(batches)["labels"], *next(batches)["labels"]} == set(range(16))


def test_memory_keys_that_do_not_apply_are_named(small, caplog):
    job_of(small)
    assert "does not apply" not in caplog.text
    job_of([*small, "tpu.memory_optimization=custom", "memory.remat=full", "memory.loss_chunks=4"])
    assert "memory.remat=full and memory.loss_chunks=4 does not apply" in caplog.text


def test_eval_counts_each_example_once(small):
    overrides = [*small, "model.recall_at=[1,5,30]", "model.num_items=30"]
    job = job_of(overrides)
    trainer = Trainer(job.task, optax.sgd(0.1))
    model = trainer.model
    table, (head,) = model.embedding.get_tables()["visited"], model.top.layers
    bags = [[3 * i, 70 - i][: i % 3] for i in range(COUNT)]
    pooled = np.array([table[bag].sum(0) / np.sqrt(len(bag) or 1) for bag in bags])
    logits = pooled @ np.array(head.kernel[...]) + np.array(head.bias[...])
    own = logits.diagonal()[:, None]
    expected = {f"recall_at_{k}": np.mean((logits >= own).sum(1) <= k) for k in (1, 5, 30)}
    expected["loss"] = np.log(np.exp(logits - own).sum(1)).mean()
    assert job.evaluate(trainer) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["sgd", "adagrad", "row_wise_adagrad", "adam", "ftrl"])
def test_model_keys_reach_the_tables(small, name):
    keys = f"model.embedding_optimizer={name} model.embedding_learning_rate=0.5 model.sharding=div"
    task = job_of([*small, *keys.split()]).task
    (table,) = nnx.eval_shape(lambda: task.build(nnx.Rngs(0))).embedding._builder.tables
    assert type(table.optimizer).__name__.lower() == name.replace("_", "")
    assert [table.optimizer.learning_rate(step) for step in (0, 1)] == [0.25, 0.5]
    assert (table.vocabulary_size, table.sharding) == (69, "div")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.sparse_fields=[]", "data.sparse_fields: is empty"),
        ("data.sparse_fields=[a,a]", "names 'a' twice"),
        ("data.sparse_fields=[label]", "data.label_field: 'label' is also a feature"),
        ("data.sparse_fields=[{fields: a, hashed: true}]", "vocabulary_size: is required"),
        ("data.sparse_fields=[{fields: a, weight_fields: [b, c]}]", "weight_fields: needs one"),
        ("data.encoding=none", "data.encoding"),
        ("model.num_items=5", "model.num_items: only the next_item head"),
        ("model.cross_rank=5", "model.cross_rank: only DCNv2"),
        ("data.holdout=0.1", "data.holdout: takes the place of data.eval"),
        ("model.backend=sparsecore", "set tpu.experimental_features"),
        ("train.microbatches=2", "train.microbatches: must be 1"),
        ("tpu.gradient_compression=true", "does not apply"),
    ],
)
def test_bad_configs_are_named(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_config("recommender", [overrides])


def test_missing_or_unusable_data_is_named(small, tmp_path):
    with pytest.raises(ConfigError, match="data.train: is not set"):
        job_of([])
    (tmp_path / "visits.jsonl").write_text('{"visited": [1], "label": 1}\n')
    with pytest.raises(DataError, match="AUC needs both 0 and 1"):
        job_of([*small, "model.head=binary"])


@pytest.mark.exhaustive
def test_a_run_resumes_exactly_and_on_other_meshes_and_hosts(small, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    train(load_config("next_item", [*small, f"run_dir={whole}", "train.steps=9"]))
    for steps in (2, 5):  # The second part crosses the end of an epoch.
        train(load_config("next_item", [*small, f"run_dir={parts}", f"train.steps={steps}"]))
    losses = logged(whole, "loss")
    assert logged(parts, "loss") == {step: losses[step] for step in range(1, 6)}

    pod = ["tpu.simulate=true", "tpu.tpu_version=v5e", "tpu.pod_topology=2x2", "model.sharding=div"]
    launch = ["launch", "next_item", "--on", "local", "--processes", 2]
    command(*launch, *small, *pod, f"run_dir={parts}", "train.steps=9")
    assert logged(parts, "loss") == pytest.approx(losses, abs=1e-5)
    assert logged(parts, "eval_loss")[9] == pytest.approx(logged(whole, "eval_loss")[9], abs=1e-5)

    rows = (tmp_path / "visits.jsonl").rename(tmp_path / "other.jsonl")
    model = open_model(str(parts), ["train.global_batch_size=3", "model.recall_at=[4]"])
    metrics, _ = model.evaluate(str(rows))
    assert metrics["loss"] == pytest.approx(logged(whole, "eval_loss")[9], abs=1e-5)
    hits = [own["label"] in new["items"] for own, _, new in model.predict(str(rows), 4).results()]
    assert np.mean(hits) == metrics["recall_at_4"]
    rows.rename(tmp_path / "visits.jsonl")

    with pytest.raises(UserError, match="model.embedding_dim"):
        train(load_config("next_item", [*small, f"run_dir={parts}", "model.embedding_dim=4"]))


@pytest.mark.exhaustive
def test_the_bundled_recommender_learns_tastes(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    command("train", "recommender", f"run_dir={tmp_path}")
    # Price and popularity alone give about 0.72.
    assert logged(tmp_path, "eval_auc")[600] > 0.78
