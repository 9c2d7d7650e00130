"""A click model that starts from a released run."""

import json
import pathlib
import shutil

import jax
import numpy as np
import pytest

from tests.tasks.recommender.test_trained import ROWS, SAMPLE, write
from tpuframe import create_mesh
from tpuframe.checkpoint import writer
from tpuframe.embedding.layout import RowLayout
from tpuframe.errors import UserError
from tpuframe.run import load_config
from tpuframe.run.loading import open_model
from tpuframe.run.train import train
from tpuframe.storage import to_path
from tpuframe.tasks.recsys import table_export

# The tables' sizes follow the data, and the model's other keys come from the earlier run.
CONFIG = """
task: recommender
run_dir: warm
tpu: {mixed_precision: false}
model: {pretrained: run, embedding_learning_rate: 0}
data: {train: new.jsonl, sparse_fields: [user, {fields: tags, combiner: mean}, item]}
optimizer: {name: adamw, learning_rate: 0}
train: {steps: 1, global_batch_size: 8}
"""


@pytest.fixture(autouse=True)
def _next_day(tmp_path, monkeypatch):
    shutil.copytree(SAMPLE / "run", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    write("old.jsonl", ROWS)
    write(
        "new.jsonl",
        [row | {"user": 90 * n, "tags": [1], "price": 99} for n, row in enumerate(ROWS[:8])],
    )
    pathlib.Path("warm.yaml").write_text(CONFIG)


def scores(run):
    job = open_model(run, ["train.global_batch_size=8"]).predict("old.jsonl")
    return [new["score"] for _, _, new in job.results()]


@pytest.mark.slow
def test_a_rate_of_zero_keeps_the_scores_and_the_run_resumes_alone():
    expected = scores("run")
    train(load_config("warm.yaml"))
    shutil.rmtree("run")
    layer = train(load_config("warm.yaml", ["train.steps=2"])).model.embedding
    sizes = {name: len(table) for name, table in layer.get_tables().items()}
    assert sizes == {"user": 631, "tags": 20, "item": 8}
    assert layer.step[...] == 4
    np.testing.assert_allclose(scores("warm"), expected, atol=1e-6)


@pytest.mark.exhaustive
def test_the_next_item_head_grows_and_keeps_the_old_items_odds():
    def run(name, labels, *keys):
        write(f"{name}.jsonl", [{"visited": [n], "label": n} for n in range(labels)])
        words = f"run_dir={name} data.train={name}.jsonl data.eval=null train.global_batch_size=8"
        train(
            load_config("next_item", [*words.split(), "train.epochs=null", "train.steps=2", *keys])
        )
        (_, _, result), *_ = open_model(name).predict("first.jsonl", 99).results()
        return np.array(result["scores"])[np.argsort(result["items"])]

    first, frozen = (
        run("first", 9),
        ["optimizer.learning_rate=0", "model.embedding_learning_rate=0"],
    )
    second = run("second", 12, "model.pretrained=first", *frozen)
    assert len(second) == 12
    np.testing.assert_allclose(second[:9] / second[:9].sum(), first, rtol=1e-4)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.interaction=cross", "model.interaction: is cross, but .*run has dot"),
        ("data.dense_transform=log data.dense_fields=[price]", "is log, but .*run has none"),
        ({"hashed": True, "vocabulary_size": 8}, r"item \(sum, hashed to 8 rows\)"),
        ({"vocabulary_size": 7}, "allows 7 ids, but .*run has 8"),
        ("run_dir=other", "holds a run that started from random weights"),
    ],
)
def test_a_change_that_the_weights_would_not_fit_is_refused(key, message):
    shutil.copytree("run", "other")
    if isinstance(key, dict):
        write("new.jsonl", [row | {"item": 0} for row in ROWS])
        tables = ["user", {"fields": "tags", "combiner": "mean"}, {"fields": "item", **key}]
        key = f"data.sparse_fields={json.dumps(tables)}"
    keys = [key] if "sparse" in key else key.split()
    with pytest.raises(UserError, match=message):
        train(load_config("warm.yaml", keys))


@pytest.mark.parametrize("sharding", ["mod", "div"])
def test_a_table_is_exported_in_blocks_from_small_chunks(tmp_path, monkeypatch, sharding):
    monkeypatch.setattr(writer, "_CHUNK_BYTES", 512)
    monkeypatch.setattr(table_export, "BLOCK_BYTES", 1000)
    table, layout = np.arange(3003, dtype="f").reshape(1001, 3), RowLayout(1001, sharding, 8)
    stored, mesh = np.zeros(layout.shape(4), "f"), create_mesh()  # Padded, as on a TPU.
    stored[..., :3][layout.index(np.arange(1001))] = table
    saver = writer.CheckpointWriter(to_path(tmp_path), keep=1)
    saver.save(
        1, {"t": jax.device_put(stored, jax.NamedSharding(mesh, jax.P(mesh.axis_names)))}, {}
    )
    saver.close()
    checkpoint = to_path(tmp_path / "checkpoints/1")
    assert table_export._open(checkpoint / "state", "t").chunk_layout.read_chunk.shape[-2] == 32
    blocks = list(table_export.row_blocks(checkpoint, "t", 1001, 3))
    assert max(block.nbytes for block in blocks) <= 1000
    np.testing.assert_array_equal(np.concatenate(blocks), table)
