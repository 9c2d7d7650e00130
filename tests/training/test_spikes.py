"""Skipping spikes, going back after a divergence, and what trackers are told of a run's end."""

import contextlib
import os
import re
import shlex
import signal

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from tests.pods.emulator import BUCKET, Emulator
from tpuframe import Loss, TPUConfig, TrainConfig, Trainer, create_mesh
from tpuframe.checkpoint.metrics_log import MetricsLog, read_metrics
from tpuframe.checkpoint.reader import saved_steps
from tpuframe.checkpoint.rollback import last_sound_step
from tpuframe.cli import main
from tpuframe.errors import Preempted, RunError
from tpuframe.models.t5 import T5, T5Config
from tpuframe.storage import to_path
from tpuframe.training import spikes

POISONED = 40
TWO = TPUConfig(num_cores=2, simulate=True)


class Regression:
    def build(self, rngs):
        return nnx.Linear(8, 1, rngs=rngs)

    def loss(self, model, batch, key):
        return Loss(((model(batch["x"]) - batch["y"]) ** 2).sum(), len(batch["x"]))


def batches(count, scales=()):
    """`scales` multiplies the targets of some steps."""
    made = []
    for step in range(1, count + 1):
        random = np.random.default_rng(step)
        x = random.normal(size=(64, 8)).astype(np.float32)
        y = x.sum(1, keepdims=True) / 4 + random.normal(size=(64, 1)).astype(np.float32)
        made.append({"x": x, "y": y * np.float32(dict(scales).get(step, 1))})
    return made


def trainer_of(run_dir=None, **settings):
    config, mesh = TrainConfig(**{"steps": 60} | settings), create_mesh(TWO)
    optimizer = optax.sgd(0.05, momentum=0.5)
    return Trainer(Regression(), optimizer, run_dir=run_dir, train=config, mesh=mesh)


def trained(data, run_dir=None, **settings):
    trainer = trainer_of(run_dir, **settings)
    return trainer, list(trainer.steps(data))


def weights(trainer):
    return np.asarray(trainer.model.kernel[...]).tobytes()


def test_a_poisoned_batch_is_skipped_and_the_run_resumes_exactly(tmp_path, caplog):
    poisoned, held_out = batches(60, {POISONED: 10_000}), batches(70)[60:]
    clean, _ = trained(batches(60))
    ruined, _ = trained(poisoned)
    saved, steps = trained(poisoned, skip_spikes=True)
    loss = clean.evaluate(held_out)["loss"]
    assert saved.evaluate(held_out)["loss"] == pytest.approx(loss, rel=0.01)
    assert ruined.evaluate(held_out)["loss"] > 1.5 * loss
    assert [int(x["spikes_skipped"]) for x in steps] == [0] * (POISONED - 1) + [1] * 21
    assert f"step {POISONED}: the gradient norm spiked" in caplog.text
    assert isinstance(steps[POISONED]["spikes_skipped"], jax.Array)  # The host has not waited.

    trained(poisoned, tmp_path, skip_spikes=True, steps=POISONED - 1)
    resumed, _ = trained(poisoned, tmp_path, skip_spikes=True)
    assert weights(resumed) == weights(saved)


class NoisyCopy:
    def build(self, rngs):
        shape = {"num_encoder_layers": 1, "num_decoder_layers": 1, "d_model": 32, "d_ff": 64}
        return T5(T5Config.preset("tiny", vocab_size=16, **shape), rngs=rngs)

    def loss(self, model, batch, key):
        logits = model(batch["input"], jax.numpy.zeros_like(batch["target"]))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["target"])
        return Loss(losses.sum(), losses.size)


@pytest.mark.exhaustive
def test_a_t5_survives_a_batch_of_wrong_targets(tmp_path):
    def run(data, run_dir=None, steps=300, **settings):
        optimizer = optax.adamw(optax.cosine_decay_schedule(0.01, 300))
        config = TrainConfig(steps=steps, **settings)
        trainer = Trainer(NoisyCopy(), optimizer, run_dir=run_dir, train=config, tpu=TWO)
        *_, last = trainer.steps(data)
        return trainer, last

    random = np.random.default_rng(0)
    inputs, noise = random.integers(2, 16, (2, 340, 128, 1), np.int32)
    targets = np.where(random.random(inputs.shape) < 0.3, noise, inputs)
    data = [{"input": x, "target": y} for x, y in zip(inputs, targets, strict=True)]
    poisoned, held_out = data[:300], data[300:]
    poisoned[199] = poisoned[199] | {"target": np.ones_like(targets[0])}

    clean, _ = run(data)
    saved, last = run(poisoned, skip_spikes=True)
    losses = [trainer.evaluate(held_out)["loss"] for trainer in (saved, clean)]
    print("held-out losses, poisoned and clean:", *losses)
    assert losses[0] == pytest.approx(losses[1], rel=0.01) and last["spikes_skipped"] == 1

    run(poisoned, tmp_path, steps=199, skip_spikes=True)
    resumed, _ = run(poisoned, tmp_path, skip_spikes=True)
    states = (jax.tree.leaves(nnx.state(trainer.model)) for trainer in (resumed, saved))
    assert all(map(np.array_equal, *states))


def test_the_key_may_change_on_a_resume_and_changes_no_normal_step(tmp_path):
    for steps, skips in ((32, False), (50, True), (60, False)):
        resumed, _ = trained(batches(60), tmp_path, steps=steps, skip_spikes=skips)
    assert weights(resumed) == weights(trained(batches(60))[0])


def skipped_among(norms):
    def step(history, norm):
        return spikes.detect_spike(history, norm, jax.numpy.isfinite(norm), 6.0)[::-1]

    return np.flatnonzero(jax.lax.scan(step, spikes.empty_history(), np.float32(norms))[1]).tolist()


def test_the_rule_agrees_with_its_definition():
    random = np.random.default_rng(0)
    norms = random.lognormal(0, 0.2, 400) * random.choice([1] * 30 + [2, 30], 400)
    norms[random.choice(400, 20)] = [0, np.nan, np.inf, 0] * 5
    recent, expected = [], []
    for step, norm in enumerate(norms):
        if 0 < norm < np.inf:
            last = np.array(recent[-64:] or [0])
            limit = max(last.mean() + 6 * last.std(), 2 * last.mean())
            is_spike = len(recent) >= 8 and norm > limit
            expected += [step] * bool(is_spike)
            recent.append(limit if is_spike else norm)
    assert skipped_among(norms) == expected and len(expected) > 5


def test_a_huge_spike_hides_no_other_and_a_lasting_rise_is_accepted():
    assert skipped_among([1] * 70 + [1e9, 1, 1, 5]) == [70, 73]
    assert 0 < len(skipped_among([1] * 70 + [10] * 100)) < 20


@pytest.fixture(params=["local", "gs"])
def run_dir(request, tmp_path, monkeypatch):
    if request.param == "local":
        yield to_path(tmp_path / "a run")
        return
    with contextlib.closing(Emulator()) as emulator:
        for name, value in emulator.environment.items():
            monkeypatch.setenv(name, value)
        yield to_path(f"gs://{BUCKET}/run")


def test_a_diverged_run_goes_back_to_the_checkpoint_that_its_message_names(run_dir):
    settings = {"steps": 20, "log_every": 1, "checkpoint_every": 4, "max_nonfinite_steps": 2}
    diverging = batches(20, {10: 1e6} | dict.fromkeys(range(18, 21), np.nan))
    with pytest.raises(RunError, match="last normal at step 9, .* from step 16") as failure:
        trained(diverging, run_dir, **settings)
    command = shlex.split(re.search("tpuframe (rollback .*)", str(failure.value))[1])
    assert command[-1] == "8" and main(command) == 0 and main(command) == 0
    aside = run_dir / "rolled_back/1"
    assert (saved_steps(run_dir), saved_steps(aside)) == ([8], [12, 16])

    resumed, _ = trained(batches(20), run_dir, **settings)
    assert weights(resumed) == weights(trained(batches(20), steps=20)[0])
    assert read_metrics(aside)[11]["loss"] > 1e6 > read_metrics(run_dir)[11]["loss"]
    assert trainer_of(aside).step == 16


def test_a_rollback_that_cannot_be_made_changes_nothing(tmp_path, capsys):
    def refusal(*words):
        assert main(["rollback", *map(str, words)]) == 2
        return capsys.readouterr().err

    assert "no run directory" in refusal(tmp_path, 1)
    trainer, _ = trained(batches(3), tmp_path, steps=3, checkpoint_every=1)
    assert "it has 1, 2, 3" in refusal(tmp_path, 7)
    (tmp_path / "checkpoints/1/state/commit_success.txt").write_text("")
    assert "is corrupt" in refusal(tmp_path, 1)
    with contextlib.closing(trainer):
        trainer.start()
        assert "in use by another run" in refusal(tmp_path, 2)
    assert saved_steps(to_path(tmp_path)) == [1, 2, 3] and not (tmp_path / "rolled_back").exists()


@pytest.mark.parametrize(
    ("losses", "expected"),
    [([5, 3, 9, 3, 2, 30, None], 5), ([3, 3, 0.1, 3, None], 4), ([-2, -3, 1], 2), ([None], 0)],
)
def test_the_last_sound_step(losses, expected):
    lines = [{"step": step, "loss": loss} for step, loss in enumerate(losses, start=1)]
    assert last_sound_step([*lines, {"step": 9, "eval_loss": 1}]) == expected


@pytest.mark.parametrize(
    ("end", "outcome"),
    [
        (lambda steps: list(steps), "finished"),
        (lambda steps: steps.close(), "killed"),
        (lambda steps: steps.throw(KeyboardInterrupt()), "killed"),
        (lambda steps: (os.kill(os.getpid(), signal.SIGTERM), list(steps)), "killed"),
        (lambda steps: steps.throw(RunError("a fault")), "failed"),
    ],
)
def test_trackers_are_told_how_the_run_ended(tmp_path, monkeypatch, end, outcome):
    told, close = [], MetricsLog.close
    monkeypatch.setattr(MetricsLog, "close", lambda log, x: (told.append(x), close(log, x)))
    steps = trainer_of(tmp_path, steps=4).steps(batches(4))
    next(steps)
    with contextlib.suppress(KeyboardInterrupt, Preempted, RunError):
        end(steps)
    assert told == [outcome]
