"""Stopping, resuming and keeping checkpoints, on a model that compiles in a moment."""

import json
import logging
import os
import shutil
import signal

import grain
import jax
import numpy as np
import optax
import pytest
from flax import nnx

from tpuframe import Loss, TPUConfig, TrainConfig, Trainer
from tpuframe.checkpoint import reader
from tpuframe.errors import Preempted, UserError
from tpuframe.storage import to_path
from tpuframe.training import checkpoints
from tpuframe.training.retention import watched
from tpuframe.training.saved_weights import load_weights

TPU = TPUConfig(simulate=True, num_cores=1, xla_optimization_level="none")


class Line:
    """Reports the number of the batch that it was given."""

    def build(self, rngs):
        return nnx.Linear(4, 4, rngs=rngs)

    def loss(self, model, batch, key):
        return Loss(((model(batch["x"]) - 1) ** 2).sum(), 1, {"n": batch["n"][0]})


class Probe(Line):
    """Trains a small head over a large base."""

    trainable = nnx.All(nnx.Param, nnx.PathContains(1))

    def build(self, rngs):
        return nnx.Sequential(nnx.Linear(4, 4096, rngs=rngs), nnx.Linear(4096, 1, rngs=rngs))


def batch(n):
    return {"x": np.full((2, 4), n / 100, np.float32), "n": np.full(2, n)}


def batches(count):
    return [batch(n) for n in range(count)]


def trainer_in(run_dir, task=None, **train):
    config = TrainConfig(**{"steps": None} | train)
    return Trainer(task or Line(), optax.sgd(1e-3), TPU, run_dir, train=config)


def saved(run_dir):
    return reader.saved_steps(to_path(run_dir))


def numbers(steps):
    return [int(metrics["n"]) for metrics in steps]


def scoring(*scores, name="loss"):
    return lambda trainer: {name: scores[trainer.step - 1]}


EPOCHS = {
    "grain": lambda epoch: grain.MapDataset.source(batches(3)).shuffle(seed=epoch),
    "grain, unshuffled": lambda epoch: grain.MapDataset.source(batches(3)),
    "list": lambda epoch: [batch(10 * epoch + n) for n in range(3)],
}


@pytest.mark.parametrize(
    ("kind", "stops"), [("grain", (3, 5)), ("grain, unshuffled", (7,)), ("list", (4, 6))]
)
def test_a_dataset_an_epoch_resumes_where_it_stopped(tmp_path, kind, stops):
    def script(stop):
        trainer = trainer_in(tmp_path)
        for epoch in range(3):
            steps = trainer.steps(EPOCHS[kind](epoch))
            for metrics in steps:
                yield metrics
                if metrics["step"] == stop:
                    return steps.close()

    expected = [int(x["n"][0]) for epoch in range(3) for x in EPOCHS[kind](epoch)]
    assert [n for stop in (*stops, None) for n in numbers(script(stop))] == expected


def test_a_script_may_leave_its_finished_epochs_out(tmp_path):
    def epoch(first):
        return grain.MapDataset.source([batch(first + n) for n in range(3)])

    assert numbers(trainer_in(tmp_path).steps(epoch(0))) == [0, 1, 2]
    assert numbers(trainer_in(tmp_path, steps=4).steps(epoch(10))) == [10]
    assert numbers(trainer_in(tmp_path).steps(epoch(10))) == [11, 12]


@pytest.mark.parametrize("value", [np.int64(2**32 + 5), np.int64(-(2**31) - 1), np.uint64(2**32)])
def test_an_integer_that_would_wrap_is_refused(value):
    wide = batch(0) | {"n": np.array([0, value], value.dtype)}
    with pytest.raises(UserError, match=rf"batch\['n'\] holds {value}, which does not fit"):
        next(trainer_in(None).steps([wide]))


@pytest.mark.parametrize("where", ["data", "step", "evaluation"])
def test_any_error_saves_the_steps_before_it(tmp_path, where):
    class Counting:
        n, is_broken = 0, True

        def __iter__(self):
            return self

        def __next__(self):
            self.n += 1
            if self.n == 3 and self.is_broken and where != "evaluation":
                return 1 / 0 if where == "data" else {"x": batch(0)["x"]}
            return batch(self.n)

        def get_state(self):
            return self.n

        def set_state(self, n):
            self.n, self.is_broken = n, False

    evaluate = (lambda _: 1 / 0) if where == "evaluation" else None
    with pytest.raises((ZeroDivisionError, KeyError)):
        list(trainer_in(tmp_path, eval_every=2).steps(Counting(), evaluate))
    assert saved(tmp_path) == [2]
    assert numbers(trainer_in(tmp_path, steps=4).steps(Counting())) == [3, 4]


def test_a_hangup_saves_unless_it_is_ignored(tmp_path):
    def hung_up_on(steps):
        return [os.kill(os.getpid(), signal.SIGHUP) for _ in steps]

    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert len(hung_up_on(trainer_in(tmp_path, steps=2).steps(batches(9)))) == 2
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        with pytest.raises(Preempted, match="stopped at step 4"):
            hung_up_on(trainer_in(tmp_path).steps(batches(9)))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert saved(tmp_path) == [2, 4]


def test_the_best_and_the_milestones_stay_whatever_a_resume_sets(tmp_path):
    common = {"eval_every": 1, "checkpoint_every": 100, "keep_checkpoints": 1}
    first = trainer_in(tmp_path, steps=4, keep_best="loss", keep_every=3, **common)
    list(first.steps(batches(9), scoring(5, 1, 4, 3)))
    assert saved(tmp_path) == [2, 3, 4]
    list(trainer_in(tmp_path, steps=6, **common).steps(batches(9)))
    assert saved(tmp_path) == [2, 3, 6]
    last = trainer_in(tmp_path, keep_best="news_f1", **common)
    list(last.steps(batches(9), scoring(*[0] * 6, 0.1, 0.9, 0.2, name="news_f1")))
    assert saved(tmp_path) == [2, 3, 8, 9]


@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [
        *((name, "auto", "min") for name in ("loss", "eval_perplexity", "wer", "bleu_set_logloss")),
        *((name, "auto", "max") for name in ("error_logs_bleu", "recall_at_10", "answers", "f1")),
        ("cost", "min", "min"),
        ("loss", "max", "max"),
    ],
)
def test_the_direction_of_a_metric(name, mode, expected):
    assert watched(TrainConfig(keep_best=name, keep_best_mode=mode))[1] == expected


def test_patience_counts_across_a_resume_and_the_test_comes_last(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tpuframe")
    evaluate = scoring(9, 5, 6, 5, np.nan, 1, 1, 1, name="perplexity")
    config = {"eval_every": 1, "patience": 3, "keep_best": "perplexity", "keep_checkpoints": 1}
    list(trainer_in(tmp_path, steps=3, **config).steps(batches(8), evaluate))
    trainer = trainer_in(tmp_path, **config)
    steps = list(trainer.steps(batches(8), evaluate, test=lambda t: {"at": t.step}))
    assert [(x["step"], x.get("test_at")) for x in steps] == [(4, None), (5, 5)]
    assert trainer.is_finished and saved(tmp_path) == [2, 5]
    assert "lowest eval_perplexity" in caplog.text and "the best is step 2" in caplog.text
    last_line = (tmp_path / "metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(last_line) == {"step": 5, "test_at": 5}
    assert list(trainer_in(tmp_path, **config).steps(batches(8), evaluate)) == []
    assert load_weights(tmp_path, checkpoint="best")["bias"][0] != trainer.model.bias[0]


def test_checkpoints_by_the_clock(tmp_path, monkeypatch):
    trainer, now = trainer_in(tmp_path, checkpoint_seconds=900), [0]
    monkeypatch.setattr(checkpoints, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    for _ in trainer.steps(batches(8)):
        now[0] += 400
    assert saved(tmp_path) == [4, 7, 8]


def test_the_optimizers_state_can_be_read():
    trainer = Trainer(Line(), optax.sgd(1.0, momentum=0.9), TPU)
    before = np.array(trainer.model.bias[...])
    list(trainer.steps(batches(1)))
    momentum = optax.tree_utils.tree_get(trainer.optimizer_state, "trace")
    np.testing.assert_allclose(momentum["bias"], before - trainer.model.bias[...])


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    """A run with frozen weights, saved at steps 1 to 3 by two trainers, and its last weights."""
    run_dir = tmp_path_factory.mktemp("probed")
    for steps in (2, 3):
        trainer = trainer_in(run_dir, Probe(), steps=steps, checkpoint_every=1)
        list(trainer.steps(batches(9)))
    return run_dir, jax.device_get(nnx.state(trainer.model))


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def assert_same(model, state):
    jax.tree.map(np.testing.assert_array_equal, nnx.state(model), state)


def test_frozen_weights_are_stored_once_and_the_run_stands_alone(probed, tmp_path):
    run_dir = shutil.copytree(probed[0], tmp_path / "moved")
    (frozen,) = (run_dir / "frozen").iterdir()
    assert size(frozen) > 4 * 4 * 4096 * 0.8 > 2 * size(run_dir / "checkpoints/3")
    assert_same(trainer_in(run_dir, Probe()).model, probed[1])


def test_corrupt_frozen_weights_come_from_their_source(probed, tmp_path, caplog):
    class OtherSource(Probe):
        def initial_weights(self, targets):
            return {"layers.0.bias": np.ones(4096, np.float32)}

    run_dir = shutil.copytree(probed[0], tmp_path / "run")
    max((run_dir / "frozen").rglob("d/*"), key=os.path.getsize).unlink()
    with pytest.raises(UserError, match="every checkpoint .* is corrupt"):
        trainer_in(run_dir, OtherSource()).start()
    assert "their source no longer gives them" in caplog.text
    trainer = trainer_in(run_dir, Probe(), steps=4, keep_checkpoints=1)
    assert_same(trainer.model, probed[1])
    list(trainer.steps(batches(9)))
    assert len(os.listdir(run_dir / "frozen")) == 1
    assert_same(load_weights(run_dir, trainer.model), nnx.state(trainer.model))


def test_an_untrained_weight_that_changes_is_saved_each_time(tmp_path):
    class Drifting(Line):
        trainable = nnx.PathContains("bias")

        def loss(self, model, batch, key):
            model.kernel[...] += 1
            return super().loss(model, batch, key)

    trainer = trainer_in(tmp_path, Drifting(), checkpoint_every=1)
    first = np.array(trainer.model.kernel[...])
    list(trainer.steps(batches(3)))
    for step in (1, 3):
        kernel = load_weights(tmp_path, checkpoint=step)["kernel"]
        np.testing.assert_allclose(kernel, first + step, rtol=1e-6)


def test_weights_load_alone(probed):
    run_dir, state = probed
    assert_same(load_weights(run_dir, nnx.eval_shape(lambda: Probe().build(nnx.Rngs(1)))), state)
    assert len(load_weights(run_dir)) == 4

    class Continued(Probe):
        trainable = nnx.Param

        def initial_weights(self, targets):
            return load_weights(run_dir, targets)

    assert_same(Trainer(Continued(), optax.adam(0.1), seed=1).model, state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"like": {"layers.1.bais": np.ones(1)}}, "Did you mean 'layers.1.bias'"),
        ({"like": {"layers.1.bias": np.ones(8, np.float32)}}, r"has shape \(1,\)"),
        ({"checkpoint": 7}, "no checkpoint of step 7; it has 1, 2, 3"),
        ({"checkpoint": "best"}, "kept no best"),
    ],
)
def test_weights_that_are_not_there_are_named(probed, options, message):
    with pytest.raises(UserError, match=message):
        load_weights(probed[0], **options)
