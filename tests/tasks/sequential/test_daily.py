"""Warm starts, item vectors and `predict`, in the daily routine that docs/recommender.md gives."""

import json
import pathlib
import re
import shlex
import shutil
import subprocess
import sys

import jax
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from flax import nnx

from tests.tasks.sequential.test_run import SAMPLE, logged
from tpuframe import create_mesh
from tpuframe.cli import main
from tpuframe.errors import UserError
from tpuframe.run import load_config
from tpuframe.run.loading import open_model
from tpuframe.run.train import train
from tpuframe.tasks.sequential.events import EventDataConfig
from tpuframe.tasks.sequential.item_vectors import ItemVectors, read_vectors
from tpuframe.training.saved_weights import load_weights
from tpuframe.training.weights import ModelLayout

ROOT = pathlib.Path(__file__).parents[3]
TINY = (
    "model.d_model=16 model.d_ff=16 model.num_layers=1 model.max_length=6 train.global_batch_size=8"
)
RUN = "optimizer.warmup_steps=1 tpu.num_cores=1 tpu.simulate=true"
GROUPS = 4


def write_log(name, users, times, items=range(24)):
    """A user keeps to one group of items, which only the items' vectors show for a new one."""
    rng, rows = np.random.default_rng(times.start), ["user,item,time"]
    for user in users:
        own = rng.permutation([item for item in items if item % GROUPS == user % GROUPS])
        rows += [f"u{user},i{item},{time}" for item, time in zip(own, times, strict=False)]
    pathlib.Path(name).write_text("\n".join(rows) + "\n")


def vectors_of(items):
    noise = [np.random.default_rng(item).normal(size=6) for item in items]
    return 5 + np.eye(6)[np.array(items) % GROUPS] + 0.05 * np.array(noise)


def write_vectors(name, items):
    columns = {"item": [f"i{item}" for item in items], "embedding": list(vectors_of(items))}
    pyarrow.parquet.write_table(pyarrow.table(columns), name)


def results(name):
    return {x["user"]: x for x in map(json.loads, pathlib.Path(name).read_text().splitlines())}


def exported(run, folder):
    open_model(str(run)).export(str(folder))
    ids = pyarrow.parquet.read_table(f"{folder}/items.parquet")["item"].to_pylist()
    rows = dict(zip(ids, np.load(f"{folder}/tables.npz")["items"], strict=True))
    return rows, dict(np.load(f"{folder}/dense.npz"))


@pytest.fixture(scope="module")
def routine(tmp_path_factory):
    """The folder in which the manual's commands have run, on a tiny model."""
    page = (ROOT / "docs/recommender.md").read_text().split("## The daily routine")[1]
    commands = re.search(r"```bash\n(.*?)```", page, re.DOTALL)[1].replace("\\\n", " ")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("routine"))
        write_log("history.csv", range(40), range(5))
        write_log("tuesday.csv", range(30, 50), range(10, 12), range(20, 32))
        write_log("today.csv", [61], range(20, 22))
        write_vectors("items.parquet", range(28))
        write_vectors("new-items.parquet", range(28, 36))
        pathlib.Path("users.csv").write_text("user\nu2\nu45\nu61\nstranger\n")
        for words in filter(None, (shlex.split(x, comments=True) for x in commands.splitlines())):
            keys = RUN.split()[:1] if words[1] == "train" else []
            is_first = keys and not any(word.startswith("model.pretrained") for word in words)
            keys += [*TINY.split(), "optimizer.learning_rate=0.02"] if is_first else []
            assert main([*words[1:], *keys, "train.global_batch_size=8"]) == 0
    return folder


@pytest.fixture
def in_routine(routine, tmp_path, monkeypatch):
    shutil.copytree(routine, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_the_routine_serves_old_new_and_unknown_users(routine):
    found = results(routine / "next.jsonl")
    assert [result["popular"] for result in found.values()] == [False, False, False, True]
    for user in (2, 45, 61):
        assert {int(item[1:]) % GROUPS for item in found[f"u{user}"]["items"][:3]} == {
            user % GROUPS
        }
    assert "i34" in found["u2"]["items"][:5]  # It has no event.
    text = "".join((routine / f"{x}.csv").read_text() for x in ("history", "tuesday", "today"))
    counts = [text.count(f",{item},") for item in found["stranger"]["items"]]
    assert counts == sorted((text.count(f",i{item},") for item in range(36)), reverse=True)[:10]
    assert found["stranger"]["scores"] == pytest.approx(np.divide(counts, 242))
    assert not logged(routine / "runs/tuesday", "eval_loss")


@pytest.mark.slow
def test_further_items_are_ranked_as_the_export_embeds_them(in_routine):
    rows, dense = exported("runs/tuesday", "out")
    embeddings = vectors_of([35, 40, 41]) @ dense["projection.kernel"] + dense["projection.bias"]
    np.testing.assert_allclose(rows["i35"], embeddings[0], atol=1e-4)
    write_vectors("more.parquet", [40, 41])
    model = open_model(
        "runs/tuesday", ["data.item_vectors=more.parquet", "model.exclude_seen=false"]
    )
    (_, _, result), *_ = model.predict("users.csv", 99).results()
    rows |= {"i40": embeddings[1], "i41": embeddings[2]}
    # The log-probabilities must be one linear function of the embeddings.
    matrix = np.array([[*rows[item], 1] for item in result["items"]])
    fitted = matrix @ np.linalg.lstsq(matrix, np.log(result["scores"]))[0]
    assert len(fitted) == 38
    np.testing.assert_allclose(fitted, np.log(result["scores"]), atol=1e-3)


@pytest.mark.exhaustive
def test_a_warm_start_resumes_exactly_without_the_earlier_run(in_routine):
    def run(name, steps, *more):
        keys = "model.pretrained=runs/monday data.train=tuesday.csv train.global_batch_size=8"
        length = f"train.epochs=null train.steps={steps} optimizer.decay_steps=4 train.log_every=1"
        words = f"run_dir={name} {keys} {length} optimizer.warmup_steps=1"
        return train(load_config("sequential", [*words.split(), *more]))

    first = run("whole", 4).model.embedding.step[...]
    assert first == logged("runs/monday", "step")[-1] + 4
    run("parts", 2)
    shutil.rmtree("runs/monday")
    with pytest.raises(UserError, match=r"data.train \(new\) was 40 events"):
        run("parts", 4, "data.train=today.csv")
    run("parts", 4)
    assert logged("parts", "loss") == logged("whole", "loss")
    assert logged("parts", "test_popularity_recall_at_10")


def assert_no_score_changed(tmp_path):
    old, old_dense = exported(SAMPLE / "run", tmp_path / "old")
    new, new_dense = exported(tmp_path / "warm", tmp_path / "new")
    assert new.keys() - old.keys() >= {"a0", "i10x", "z39"}
    for item, row in old.items():
        np.testing.assert_array_equal(new[item], row)
    for name, weight in old_dense.items():
        np.testing.assert_array_equal(new_dense[name], weight)


def rate_zero(tmp_path):
    """From the released run of one device. New ids sort before, between and after the old ones."""
    items = ["a0", "i10x", "i3", *(f"z{n}" for n in range(40))]
    rows = "".join(f"new{n % 5},{item},2030-01-01 00:{n:02}\n" for n, item in enumerate(items))
    (tmp_path / "new.csv").write_text("user,item,time\n" + rows)
    return (
        f"model.pretrained={SAMPLE / 'run'} data.train={tmp_path}/new.csv run_dir={tmp_path}/warm "
        "optimizer.learning_rate=0 train.epochs=2 train.global_batch_size=8 data.held_out_events=0"
    ).split()


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "model.sharding=div",
        pytest.param("data.item_vectors=v.parquet mesh.fsdp=2", marks=pytest.mark.exhaustive),
    ],
)
def test_a_rate_of_zero_changes_no_score_from_1_device_to_8(tmp_path, monkeypatch, keys):
    monkeypatch.chdir(tmp_path)
    write_vectors("v.parquet", range(30))
    config = load_config("sequential", [*rate_zero(tmp_path), *keys.split(), "optimizer.beta2=0.9"])
    assert train(config).mesh.size == 8
    assert_no_score_changed(tmp_path)


def test_rows_bring_their_optimizer_state(tmp_path):
    config = load_config("sequential", [*rate_zero(tmp_path), "optimizer.decay_steps=9"])
    config = config.with_sources_read()
    task = config.job(config.context(mesh := create_mesh(), 8)).task
    weights, old = (
        task.initial_weights(ModelLayout(task.build, mesh).shapes),
        load_weights(SAMPLE / "run"),
    )
    name = "embedding.slots.items.second_moment"
    by_id = np.asarray(weights[name]).swapaxes(0, 1).reshape(-1, 8)
    np.testing.assert_array_equal(by_id[:32], old[name][0])
    assert by_id[:32].any() and not by_id[32:].any()
    # Adam's bias correction goes on from step 2, while the schedule starts again.
    rate, first_correction, _ = task.optimizer.coefficients(weights["embedding.step"])
    assert (rate, first_correction) == pytest.approx((0, 1 - 0.9**3))


def test_a_new_event_weighs_more_in_the_loss(tmp_path):
    keys = *rate_zero(tmp_path), "optimizer.decay_steps=9", "model.new_event_weight=5"
    config = load_config("sequential", keys).with_sources_read()
    job = config.job(config.context(mesh := create_mesh(), 8))
    batch = next(job.batches)
    is_new, is_event = batch["weights"] == 5, batch["segment_ids"] != 0
    assert (is_new >= (batch["targets"] >= 15)).all()  # The earlier run had 15 items.
    assert 0 < is_new.sum() < is_event.sum()

    def loss_of(batch):
        model = job.task.build(nnx.Rngs(0))
        rows = {"items": np.zeros((8, job.task.lookups_per_row, 8), np.float32)}
        return job.task.loss(model, batch | {"activations": rows}, None)

    with jax.set_mesh(mesh):
        loss = jax.jit(loss_of)(batch | {"ids": None})
    assert loss.weight == is_event.sum() + 4 * is_new.sum()
    assert loss.metrics == {"tokens": is_event.sum()}


@pytest.mark.exhaustive
def test_a_rate_of_zero_changes_no_score_on_2_processes(tmp_path):
    pod = "--on local --processes 2 tpu.num_cores=4 tpu.tpu_version=v5e tpu.pod_topology=2x2"
    words = ["launch", "sequential", *pod.split(), *rate_zero(tmp_path)]
    subprocess.run(
        [sys.executable, "-m", "tpuframe", *words], check=True, timeout=900, cwd=tmp_path
    )
    assert_no_score_changed(tmp_path)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.d_model=16", "model.d_model: is 16, but .* has 8"),
        (f"run_dir={SAMPLE / 'run'}", "run_dir: is the run that model.pretrained names"),
        (f"model.pretrained={SAMPLE}", "is no run directory"),
        (f"model.pretrained={SAMPLE.parent / 'v1_recommender/run'}", "a run of task recommender"),
        ("model.checkpoint=7", "no checkpoint of step 7"),
        ("train.keep_best=loss", "set data.held_out_events to 1 or 2"),
    ],
)
def test_a_warm_start_that_cannot_work_is_explained(tmp_path, key, message):
    with pytest.raises(UserError, match=message):
        train(load_config("sequential", [*rate_zero(tmp_path), key]))


def test_a_released_run_keeps_its_duplicates_and_its_held_out_events(tmp_path, monkeypatch):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert load_config("sample.yaml").with_sources_read().data.keep_duplicates
    assert not load_config("sample.yaml", ["run_dir=new"]).with_sources_read().data.keep_duplicates
    with pytest.raises(UserError, match="held_out_events was 2, and is now 0"):
        train(
            load_config(
                "sample.yaml",
                [
                    "data.held_out_events=0",
                    "tpu.simulate=false",
                    "tpu.num_cores=8",
                    "train.global_batch_size=8",
                ],
            )
        )


@pytest.mark.parametrize(
    ("embedding", "message"),
    [
        ([1, 2, 3], "has 3 values, but the first has 2"),
        ([[1, 2]], "--pool mean"),
        ([1, None], "not a list of numbers"),
        ([9, 9], "another vector earlier"),
    ],
)
def test_a_bad_vector_is_named(tmp_path, embedding, message):
    records = [{"item": 1, "embedding": [1, 2]}, {"item": "1", "embedding": embedding}]
    (tmp_path / "v.jsonl").write_text("\n".join(map(json.dumps, records)))
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        read_vectors(str(tmp_path / "v.jsonl"), EventDataConfig())


def test_reduced_vectors_are_centred_uncorrelated_and_of_unit_norm(tmp_path):
    write_vectors(tmp_path / "v.parquet", range(200))
    file = read_vectors(str(tmp_path / "v.parquet"), EventDataConfig())
    values = ItemVectors.fit(file, 5).updated(file, np.arange(200), 200).values
    covariance = values.T @ values / 200
    np.testing.assert_allclose(covariance, np.diag(np.diag(covariance)), atol=1e-5)
    np.testing.assert_allclose(values.mean(axis=0), 0, atol=1e-5)
    assert np.trace(covariance) == pytest.approx(1, abs=1e-5)
    assert covariance[3, 3] < covariance[2, 2] / 10  # Noise stays weaker than the groups.
