import collections
import csv
import functools
import json
import pathlib
import shutil
import subprocess
import sys

import jax
import numpy as np
import pyarrow.parquet
import pytest
from flax import nnx

from tests.lowering.support import kernel_names, tpu_devices
from tpuframe import create_mesh
from tpuframe.cli import main
from tpuframe.errors import ConfigError, UserError
from tpuframe.run import load_config
from tpuframe.run.loading import open_model
from tpuframe.run.lowering import lower_train_step
from tpuframe.tasks.sequential.events import Events

SAMPLE = pathlib.Path(__file__).parents[2] / "formats/v1_sequential"
LOG = str(SAMPLE / "events.csv")
# Of 4 steps with no break, on one device.
LOSSES = [2.651359, 2.326225, 2.638263, 2.246634]
FINAL = {"eval_loss": 2.737614, "test_loss": 2.510873, "test_ndcg_at_3": 0.526186}
HISTORIES = collections.defaultdict(list)
for event in sorted(csv.DictReader(pathlib.Path(LOG).read_text().split()), key=lambda e: e["time"]):
    HISTORIES[event["user"]].append(event["item"])


@pytest.fixture(scope="module")
def trained():
    return open_model(str(SAMPLE / "run"), ["train.global_batch_size=1"])


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def logged(run_dir, key):
    lines = map(json.loads, pathlib.Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]


def predict(model, folder, records, top):
    (folder / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return [new for _, _, new in model.predict(str(folder / "in.jsonl"), top).results()]


def test_eval_of_the_log_is_the_runs_test_and_predict_gives_its_ranking(trained, tmp_path):
    metrics, _ = trained.evaluate(LOG)
    assert metrics.pop("examples") == 10
    expected = {name: logged(SAMPLE / "run", f"test_{name}")[0] for name in metrics}
    assert metrics == pytest.approx(expected, abs=1e-5)

    long = [items for items in HISTORIES.values() if len(items) > 1]
    results = predict(trained, tmp_path, [{"user": 0, "item": items[:-1]} for items in long], 99)
    places = np.array([r["items"].index(items[-1]) for r, items in zip(results, long, strict=True)])
    chances = [result["scores"][place] for result, place in zip(results, places, strict=True)]
    assert -np.log(chances).mean() == pytest.approx(metrics["loss"], abs=1e-5)
    assert np.mean(places < 3) == metrics["recall_at_3"]
    assert np.mean((places < 3) / np.log2(places + 2)) == pytest.approx(metrics["ndcg_at_3"])


def test_predictions_are_those_of_each_history_alone(trained, tmp_path):
    assert main(["export", str(SAMPLE / "run"), str(tmp_path / "out")]) == 0
    table = np.load(tmp_path / "out/tables.npz")["items"]
    ids = pyarrow.parquet.read_table(tmp_path / "out/items.parquet")["item"].to_pylist()
    recent = [[ids.index(item) for item in items[-5:]] for items in HISTORIES.values()]
    # Later events in a row must not matter, so the rest of each row is noise in the same segment.
    vectors = table[np.array([[*items, 1, 2, 3, 4][:5] for items in recent])]
    outputs = np.asarray(nnx.jit(lambda m: m(vectors, np.ones((12, 5), int)))(trained.loaded.model))

    by_user = predict(trained, tmp_path, [{"user": user} for user in HISTORIES], 4)
    for row, (result, items) in enumerate(zip(by_user, HISTORIES.values(), strict=True)):
        weights = np.exp(table @ outputs[row, len(recent[row]) - 1])
        best = [i for i in np.argsort(-weights) if ids[i] not in items][:4]
        assert result["items"] == [ids[i] for i in best]
        np.testing.assert_allclose(result["scores"], weights[best] / weights.sum(), rtol=1e-4)

    expected = dict(zip(HISTORIES, by_user, strict=True))
    from_log = list(trained.predict(LOG, 4).results())
    assert len(from_log) == 51
    assert all(new["items"] == expected[own["user"]]["items"] for own, _, new in from_log)


def test_unknown_users_and_items_are_reported(trained, tmp_path, caplog):
    (result,) = predict(trained, tmp_path, [{"user": "new"}], 3)
    counts = collections.Counter(item for items in HISTORIES.values() for item in items)
    assert result["popular"]
    assert [counts[item] for item in result["items"]] == [n for _, n in counts.most_common(3)]
    assert result["scores"] == [counts[item] / 51 for item in result["items"]]
    assert "given popular items, since they have no known history: 1" in caplog.text
    records = [{"user": 1, "item": ["i3", "new"]}, {"user": 2, "item": ["i3"]}]
    with_new, without = predict(trained, tmp_path, records, 3)
    assert with_new["items"] == without["items"]
    assert "never saw their items: 1" in caplog.text
    (tmp_path / "a.csv").write_text("user,item,time\na,i1,1\na,new,2\nb,new,1\nb,i0,2\n")
    assert trained.evaluate(str(tmp_path / "a.csv"))[0]["recall_at_3"] == 0
    assert "their last item or any earlier one: 2" in caplog.text


def test_added_events_extend_the_stored_histories(trained, tmp_path):
    user, items = next(iter(HISTORIES.items()))
    (tmp_path / "new.csv").write_text(f"user,item,time\n{user},i3,2030-01-01\nnew,i1,2030-01-01\n")
    (tmp_path / "users.csv").write_text(f"user\n{user}\nnew\n")
    job = trained.predict(str(tmp_path / "users.csv"), 3, events=str(tmp_path / "new.csv"))
    lists = [{"user": user, "item": [*items, "i3"]}, {"user": "new", "item": ["i1"]}]
    assert [new for _, _, new in job.results()] == predict(trained, tmp_path, lists, 3)


def test_a_first_record_with_no_item_does_not_decide_the_files_kind(trained, tmp_path):
    records = [{"user": 1, "item": None}, {"user": 2, "item": ["i3", "i1"]}]
    empty, expected = predict(trained, tmp_path, records, 3)
    assert empty["popular"]
    assert len(expected["items"]) == 3 and not expected["popular"]

    (tmp_path / "log.csv").write_text("user,item,time\na,,1\na,i3,2\na,i1,3\n")
    with pytest.raises(UserError, match="line 2.*'item' has no value"):
        trained.predict(str(tmp_path / "log.csv"), 3)


def test_a_lost_catalogue_is_named(tmp_path):
    with pytest.raises(UserError, match="users.parquet is missing or corrupt.*train"):
        Events.load(tmp_path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.num_heads=3", "must divide model.d_model"),
        ("data.item_field=user", "three fields"),
        ("train.keep_best=auc", "evaluation gives loss, recall_at_10, ndcg_at_10"),
        ("train.microbatches=2", "must be 1"),
    ],
)
def test_bad_configs_are_named(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config("sequential", [override])


@pytest.mark.slow
def test_the_frozen_run_resumes_as_if_unbroken_and_on_a_pod(in_a_copy):
    pod = "tpu.num_cores=4 tpu.tpu_version=v5e tpu.pod_topology=2x2 mesh.tensor=2"
    memory = "tpu.memory_optimization=custom memory.remat=full memory.loss_chunks=2"
    words = f"launch sample.yaml --on local --processes 2 train.steps=4 {pod} {memory}"
    subprocess.run([sys.executable, "-m", "tpuframe", *words.split()], check=True, timeout=900)
    assert logged("run", "loss") == pytest.approx(LOSSES, abs=1e-4)
    assert {key: logged("run", key)[-1] for key in FINAL} == pytest.approx(FINAL, abs=1e-4)


def test_memory_keys_act():
    def step_text(*keys):
        config = load_config("sequential", [f"data.train={LOG}", "model.num_layers=1", *keys])
        job = config.job(config.context(create_mesh(), 8))
        model, batch = nnx.eval_shape(lambda: job.task.build(nnx.Rngs(0))), next(job.batches)
        vectors = {"items": np.zeros((8, job.task.lookups_per_row, 64), "f")}
        graph, state = nnx.split(model)
        batch = batch | {"activations": vectors}
        return str(
            jax.make_jaxpr(lambda s: job.task.loss(nnx.merge(graph, s), batch, None)[:2])(state)
        )

    custom = "train.steps=9", "tpu.memory_optimization=custom"
    plain = step_text(*custom, "memory.remat=none")
    assert "f32[8,48,16]" in plain and "prevent_cse" not in plain
    assert "prevent_cse" in step_text(*custom, "memory.remat=full")
    chunked = step_text(*custom, "memory.remat=none", "memory.loss_chunks=4")
    assert "f32[1,96,16]" in chunked and "f32[8,48,16]" not in chunked


@pytest.mark.slow
def test_the_step_lowers_for_a_tpu_with_flash_attention(monkeypatch):
    keys = "tpu.tpu_version=v5e tpu.pod_topology=2x4 tpu.mixed_precision=true model.num_layers=1"
    config = load_config("sequential", [f"data.train={LOG}", *keys.split()])
    for_tpu = functools.partialmethod(jax.stages.Traced.lower, lowering_platforms=("tpu",))
    monkeypatch.setattr(jax.stages.Traced, "lower", for_tpu)
    step = lower_train_step(config, tpu_devices("v5e"))
    assert any("flash" in name for name in kernel_names(step.lowered))
