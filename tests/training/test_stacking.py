"""Scanned layers are stacked between steps, and nobody can tell."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from tpuframe import Loss, TPUConfig, TrainConfig, Trainer, create_mesh
from tpuframe.checkpoint.checksum import checksums
from tpuframe.layers.scan import remembering_stacks, stack, unstack
from tpuframe.run import load_config, lower_train_step
from tpuframe.training.optimizer import OptimizerConfig, make_optimizer
from tpuframe.training.weights import named_leaves

WIDTH = 128  # The least that Adafactor factors.
TWO = TPUConfig(num_cores=2, simulate=True)


class Layer(nnx.Module):
    def __init__(self, size, rngs):
        # Layers of unlike sizes show any statistic that is pooled over them.
        self.kernel = nnx.Param(size / 30 * jax.random.uniform(rngs.params(), (WIDTH, WIDTH)) / 9)
        self.scale = nnx.Param(jnp.full(WIDTH, size / 3))
        self.seen = nnx.BatchStat(jnp.zeros(()))


class Tower(nnx.Module):
    def __init__(self, scan, rngs):
        self.scan = scan
        self.layers = nnx.List([Layer(size, rngs) for size in (1, 2, 3, 4)])

    def scanned_layers(self):
        return [list(self.layers)] if self.scan else []

    def __call__(self, x):
        def layer(x, weights):
            return jnp.tanh(x @ weights[0]) * weights[1] + x, weights[2] + x.mean()

        parts = ("kernel", "scale", "seen")
        weights = [stack([getattr(one, part)[...] for one in self.layers]) for part in parts]
        x, seen = jax.lax.scan(layer, x, weights)
        for one, value in zip(self.layers, unstack(seen), strict=True):
            one.seen.set_value(value)
        return x


@dataclasses.dataclass
class Fit:
    scan: bool
    trainable: object = nnx.Param

    def build(self, rngs):
        return Tower(self.scan, rngs)

    def loss(self, model, batch, key):
        penalty = jnp.square(model.layers[2].scale[...]).sum()  # It reads one layer of a stack.
        return Loss(jnp.square(model(batch) - 1).mean(1).sum() + penalty, len(batch))


BATCHES = list(np.random.default_rng(0).normal(size=(4, 8, WIDTH)).astype(np.float32))


def built_in(**settings):
    return make_optimizer(OptimizerConfig(warmup_steps=0, weight_decay=0.5, **settings))


def state_of(trainer):
    return jax.device_get(named_leaves((nnx.state(trainer.model), trainer.optimizer_state)))


def assert_same(ours, theirs):
    assert list(ours) == list(theirs)
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=2e-4, atol=2e-6, err_msg=name)


@pytest.mark.parametrize(
    ("optimizer", "trainable", "microbatches"),
    [
        (built_in(clip_norm=0.1), nnx.Param, 1),
        pytest.param(
            built_in(name="adamw", learning_rate=1e-3),
            nnx.Not(nnx.PathContains(0)),
            2,
            marks=pytest.mark.slow,
        ),
        pytest.param(optax.lamb(0.01), nnx.PathContains("kernel"), 1, marks=pytest.mark.slow),
    ],
    ids=["adafactor", "adamw-partly-frozen", "foreign"],
)
def test_stacks_train_as_their_layers_do_and_resume_them(
    optimizer, trainable, microbatches, tmp_path
):
    def train(scan, steps, run_dir=None):
        config = TrainConfig(steps=steps, microbatches=microbatches)
        trainer = Trainer(Fit(scan, trainable), optimizer, TWO, run_dir, train=config)
        return trainer, [float(metrics["loss"]) for metrics in trainer.steps(BATCHES)]

    unrolled, losses = train(False, 4)
    legs = [train(scan, steps, tmp_path) for scan, steps in [(True, 1), (False, 2), (True, 4)]]
    np.testing.assert_allclose([x for _, leg in legs for x in leg], losses, rtol=1e-5)
    scanned = legs[-1][0]
    model = scanned.model
    assert scanned.evaluate(BATCHES[:1]) == pytest.approx(unrolled.evaluate(BATCHES[:1]), rel=1e-5)
    assert model.layers[3].kernel[...].sum() and model.layers[3].seen[...] != 0
    assert_same(state_of(scanned), state_of(unrolled))


def test_the_scanned_step_does_not_grow_with_depth():
    def length(depth):
        words = f"""model.num_encoder_layers={depth} model.num_decoder_layers={depth}
            model.dropout_rate=0.1 tpu.memory_optimization=memory mesh.fsdp=2"""
        step = lower_train_step(load_config("quickstart", words.split()), jax.devices())
        assert f"encoder.layers.{depth - 1}.mlp.linear_fc1.kernel" in step.state["model"]
        return step.lowered.as_text().count("\n")

    assert length(8) < 1.01 * length(2)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 2), (3, 1, 2, 4, 5), (2, 2), (0, 6)])
def test_stack_is_jnp_stack(order):
    sources = jnp.arange(8.0).reshape(4, 2), -jnp.arange(4.0).reshape(2, 2)
    with remembering_stacks():
        slices = [*unstack(sources[0]), *unstack(sources[1]), jnp.ones(2)]
        chosen = [slices[i] for i in order]
        np.testing.assert_array_equal(stack(chosen), np.stack(chosen))
        assert stack(slices[:4]) is sources[0]


class Assorted(nnx.Module):
    """Like weights, near misses, constants, shared arrays and keys."""

    def __init__(self, rngs):
        self.alike = nnx.List([nnx.Linear(64, 64, rngs=rngs) for _ in range(3)])
        normal = nnx.initializers.normal
        self.scaled = nnx.List([nnx.Param(normal(s)(rngs.params(), (64, 64))) for s in (1, 2)])
        self.tables = nnx.List([nnx.Param(np.full(8, n, np.float32)) for n in (1, 2)])
        first, second = jax.random.split(rngs.params())
        self.twin = nnx.Param(jax.random.uniform(first, (8,)) - jax.random.uniform(second, (8,)))
        self.other_twin, self.number = nnx.Param(self.twin[...]), nnx.Param(jnp.float32(2))
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


def test_weights_are_created_as_one_program_would():
    class Task:
        build = staticmethod(Assorted)

        def loss(self, model, batch, key):
            return Loss(model.twin[...].sum(), 1)

    mesh = create_mesh(axes={"fsdp": 2})
    trainer = Trainer(Task(), optax.contrib.schedule_free_sgd(0.1), mesh=mesh, seed=3)
    key = jax.random.fold_in(jax.random.key(3), 0)
    expected = named_leaves(jax.jit(lambda: nnx.state(Assorted(nnx.Rngs(key))))())
    found = named_leaves(nnx.state(trainer.model))
    assert list(found) == list(expected)
    for name, x in found.items():
        assert (np.asarray(x == jax.device_put(expected[name], x.sharding))).all(), name
    assert not found["alike.0.kernel"].sharding.is_fully_replicated
    # A step uses up every array, so no two may share their memory.
    assert len(list(trainer.steps(BATCHES[:2]))) == 2


def test_like_arrays_get_the_checksums_that_they_get_alone(monkeypatch):
    monkeypatch.setattr("tpuframe.checkpoint.checksum._GROUP_BYTES", 3 * 24)
    make = functools.partial(jnp.full, dtype=jnp.float32)
    arrays = {f"w{n}": make((2, 3) if n % 4 else (6,), n) for n in range(10)}
    alone = {name: checksums({name: x})[name] for name, x in arrays.items()}
    assert checksums(arrays) == alone and len(set(alone.values())) == 10
