"""The trainer on a user's own small models."""

import itertools
import json
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from tpuframe import Loss, MemoryConfig, TPUConfig, TrainConfig, Trainer, create_mesh
from tpuframe.errors import RunError, UserError
from tpuframe.training import monitor
from tpuframe.training.weights import named_leaves


class Regression:
    """Weighted least squares, from zero, so that NumPy can follow it."""

    def build(self, rngs):
        return nnx.Linear(64, 64, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def loss(self, model, batch, key):
        errors = jnp.square(model(batch["x"]) - batch["y"]).sum(-1)
        return Loss((errors * batch["w"]).sum(), batch["w"].sum(), {"twice": 2 * batch["w"].sum()})


def make_batches(count, rows=32):
    random = np.random.default_rng(0)
    # Every other row has no weight, so that one microbatch of two is all padding.
    weights = np.float32(np.arange(rows) % 2 * np.arange(rows))
    normal = lambda: random.normal(size=(rows, 64)).astype(np.float32)  # noqa: E731
    return [{"x": normal(), "y": normal(), "w": weights} for _ in range(count)]


def by_numpy(batches):
    kernel, losses = np.zeros((64, 64)), []
    for batch in batches:
        error, share = batch["x"] @ kernel - batch["y"], batch["w"][:, None] / batch["w"].sum()
        losses.append((share * error**2).sum())
        kernel = kernel - 0.1 * 2 * batch["x"].T @ (share * error)
    return kernel, losses


def sgd_trainer(**options):
    return Trainer(Regression(), optax.sgd(0.1), **options)


def losses_of(steps):
    return [float(metrics["loss"]) for metrics in steps]


def weights_of(trainer):
    arrays = named_leaves(nnx.state(trainer.model, nnx.Not(nnx.RngKey)))
    return np.concatenate([np.ravel(x) for x in arrays.values()])


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-5),
        ({"train": TrainConfig(microbatches=2)}, 1e-5),
        ({"tpu": TPUConfig(prefetch_depth=0, enable_xla=False, num_cores=2, simulate=True)}, 1e-5),
        ({"tpu": TPUConfig(gradient_compression=True)}, 1e-2),
    ],
)
def test_one_division_by_the_global_weight(options, tolerance):
    batches, trainer = make_batches(3), sgd_trainer(**options)
    steps = list(trainer.steps(batches))
    kernel, losses = by_numpy(batches)
    assert [(metrics["step"], metrics["twice"]) for metrics in steps] == [(1, 2), (2, 2), (3, 2)]
    np.testing.assert_allclose(losses_of(steps), losses, rtol=tolerance)
    error = np.abs(trainer.model.kernel[...] - kernel).max()
    assert tolerance / 1e4 < error < tolerance


def test_without_xla_a_loss_sees_real_values():
    seen = []

    class Peeking(Regression):
        def loss(self, model, batch, key):
            seen.append(float(batch["w"].sum()))
            return super().loss(model, batch, key)

    tpu = TPUConfig(enable_xla=False, num_cores=2, simulate=True)
    list(Trainer(Peeking(), optax.sgd(0.1), tpu).steps(make_batches(2)))
    assert seen == [256, 256]


def test_evaluation_counts_a_partial_batch():
    whole = make_batches(1, rows=13)[0]
    parts = [jax.tree.map(lambda x, rows=rows: x[rows], whole) for rows in (slice(8), slice(8, 13))]
    figures = sgd_trainer().evaluate(parts)
    assert figures == pytest.approx({"loss": by_numpy([whole])[1][0], "twice": 2})
    with pytest.raises(UserError, match="nothing to evaluate"):
        sgd_trainer().evaluate([])


@pytest.mark.parametrize("shard", [True, False])
def test_the_optimizer_state_lives_with_its_weight(shard):
    trainer = Trainer(
        Regression(),
        optax.adam(0.1),
        TPUConfig(memory_optimization="custom"),
        mesh=create_mesh(axes={"fsdp": 2}),
        memory=MemoryConfig(shard_optimizer_state=shard),
    )
    large = [x for x in jax.tree.leaves(trainer._current_state()) if x.ndim]
    assert [x.addressable_data(0).shape for x in large] == [(8 if shard else 32, 64)] * 3


@pytest.mark.parametrize("depth", [0, 3])
def test_prefetch_depth_sets_how_far_the_input_runs_ahead(depth):
    pulled = []
    batches = (pulled.append(1) or batch for batch in make_batches(9))
    trainer = sgd_trainer(tpu=TPUConfig(prefetch_depth=depth))
    steps = trainer.steps(batches)
    next(steps)
    steps.close()
    assert len(pulled) == 1 + max(depth, 1)
    assert [metrics["step"] for metrics in trainer.steps(batches)] == list(range(2, 10))


def test_only_logging_steps_read_from_the_device(monkeypatch):
    trainer, reads, device_get = sgd_trainer(train=TrainConfig(log_every=4)), set(), jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: reads.add(trainer.step) or device_get(x))
    on_host = [m["step"] for m in trainer.steps(make_batches(9)) if isinstance(m["loss"], float)]
    assert on_host == sorted(reads) == [1, 4, 8, 9]


def test_a_slow_input_is_named(monkeypatch, caplog):
    monkeypatch.setattr(monitor, "_STARVED_SECONDS", 0.3)
    list(sgd_trainer().steps(time.sleep(0.2) or batch for batch in make_batches(8)))
    assert "input is the bottleneck" in caplog.text


def test_a_bad_step_never_reaches_the_weights_and_a_streak_stops_the_run(tmp_path, caplog):
    good = make_batches(2)
    bad = good[0] | {"y": good[0]["y"] * np.inf}
    options = {"run_dir": tmp_path, "train": TrainConfig(checkpoint_every=1, max_nonfinite_steps=3)}
    with pytest.raises(RunError, match="steps 4 to 6 were all not finite"):
        list(sgd_trainer(**options).steps([good[0], bad, good[1], bad, bad, bad, good[0]]))
    assert "step 2: not finite" in caplog.text
    restored = sgd_trainer(**options)
    assert restored.step == 3
    np.testing.assert_allclose(restored.model.kernel[...], by_numpy(good)[0], atol=1e-5)


def test_a_finite_gradient_cannot_overflow_a_weight():
    overflowing = optax.chain(optax.scale(1e30), optax.scale(1e30))
    trainer = Trainer(Regression(), overflowing, train=TrainConfig(max_nonfinite_steps=2))
    with pytest.raises(RunError, match="not finite"):
        list(trainer.steps(make_batches(2)))
    assert np.isfinite(weights_of(trainer)).all()


class Stateful(Regression):
    def build(self, rngs):
        layers = nnx.Linear(64, 64, rngs=rngs), nnx.BatchNorm(64, rngs=rngs)
        return nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))


class Linen(Regression):
    def build(self, rngs):
        return nnx.bridge.ToNNX(nn.Dense(64), rngs=rngs).lazy_init(jnp.zeros((1, 64)))


@pytest.mark.parametrize(("task", "given_again"), [(Stateful(), 0), (Linen(), 3)])
def test_a_plain_list_resumes_exactly_whole_or_as_its_rest(tmp_path, task, given_again):
    batches, optimizer = make_batches(6), optax.adam(0.01)
    unbroken = Trainer(task, optimizer)
    expected = losses_of(unbroken.steps(batches))
    for metrics in Trainer(task, optimizer, run_dir=tmp_path).steps(batches):
        if metrics["step"] == 3:
            break
    resumed = Trainer(task, optimizer, run_dir=tmp_path)
    assert losses_of(resumed.steps(batches[given_again:])) == expected[3:]
    assert (weights_of(resumed) == weights_of(unbroken)).all()
    assert resumed.evaluate(batches[:1]) == resumed.evaluate(batches[:1])
    with pytest.raises(UserError, match="bias was .*, and is now absent"):
        Trainer(Regression(), optax.rmsprop(0.1), run_dir=tmp_path).start()


def test_the_best_checkpoint_outlives_newer_ones_and_a_profile_is_written(tmp_path):
    config = TrainConfig(
        eval_every=1, checkpoint_every=1, keep_checkpoints=1, keep_best="f1", profile_steps=(2, 3)
    )
    trainer, scores = sgd_trainer(run_dir=tmp_path, train=config), iter([0.1, 0.9, 0.3, 0.2])
    list(trainer.steps(make_batches(4), lambda _: {"f1": next(scores)}))
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["2", "4"]
    assert list((tmp_path / "tensorboard").rglob("*.xplane.pb"))
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["eval_f1"] for line in lines if "eval_f1" in line] == [0.1, 0.9, 0.3, 0.2]


@pytest.mark.parametrize(
    ("loss", "message"),
    [(lambda *_: 1.0, "must return tpuframe.Loss"), (lambda *_: Loss(jnp.ones(3), 1), "a sum")],
)
def test_a_malformed_loss_is_explained(loss, message):
    task = Regression()
    task.loss = loss
    with pytest.raises(UserError, match=message):
        next(Trainer(task, optax.sgd(0.1)).steps(itertools.cycle(make_batches(1))))


def test_mfu_is_the_share_of_the_slices_peak(monkeypatch):
    class OneV5e:
        size = 1
        devices = np.array([type("Device", (), {"device_kind": "TPU v5 lite"})()])

    clock = iter([10.0, 12.0])
    watcher = monitor.Monitor(OneV5e, flops_per_step=197e12, max_nonfinite_steps=1)
    monkeypatch.setattr(monitor, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    watcher.record(1, np.float32(100), np.int32(0))
    assert watcher.throughput() == {"tokens_per_second": 50, "mfu": 0.5}


def test_slips_in_the_arguments_are_explained():
    with pytest.raises(UserError, match="expected an optimizer"):
        Trainer(Regression(), optax.adam)
    with pytest.raises(UserError, match="got one batch"):
        next(sgd_trainer().steps(make_batches(1)[0]))
