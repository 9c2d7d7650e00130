"""What users bring to the trainer: weights, filters, optimizers, meshes and axes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec

from tpuframe import Loss, TPUConfig, Trainer, create_mesh, load_pretrained
from tpuframe.errors import ConfigError, UserError
from tpuframe.models import loading
from tpuframe.parallel.sharding import constrain
from tpuframe.run import load_config
from tpuframe.run.lowering import describe_step
from tpuframe.training.optimizer import OptimizerConfig, make_optimizer
from tpuframe.training.weights import named_leaves

BATCHES = list(np.random.default_rng(0).normal(size=(6, 8, 8)).astype(np.float32))
ONE = TPUConfig(num_cores=1, simulate=True)


class Task:
    def __init__(self, build=lambda rngs: nnx.Linear(8, 8, rngs=rngs), **members):
        vars(self).update(members, build=build)

    def loss(self, model, batch, key):
        return Loss(jnp.square(model(batch) - 1).sum(), len(batch))


def losses(trainer, batches=BATCHES[:2]):
    return [float(metrics["loss"]) for metrics in trainer.steps(batches)]


@pytest.mark.parametrize("tpu", [ONE, TPUConfig()], ids=["one", "eight"])
@pytest.mark.parametrize("kind", ["numpy", "jax", "placed", "bfloat16"])
def test_the_caller_keeps_its_initial_weights(kind, tpu):
    given = {}

    def initial_weights(targets):
        for name, target in targets.items():
            given[name] = {
                "numpy": np.ones(target.shape, np.float32),
                "jax": jnp.ones(target.shape),
                "placed": jnp.ones(target.shape, device=target.sharding),
                "bfloat16": jnp.ones(target.shape, jnp.bfloat16, device=target.sharding),
            }[kind]
        return given

    trainer = Trainer(Task(initial_weights=initial_weights), optax.sgd(0.1), tpu)
    assert losses(trainer)[0] == pytest.approx(np.square(BATCHES[0].sum(1)).sum(), rel=1e-5)
    assert trainer.model.kernel[...].dtype == jnp.float32
    assert len(given) == 2 and all((np.asarray(x) == 1).all() for x in given.values())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"bias": np.zeros(1)}, r"bias has shape \(1,\), but the model's has \(8,\)"),
        ({"kernal": np.zeros((8, 8))}, "no 'kernal'. Did you mean 'kernel'"),
        ({"bias": np.zeros(8, np.int32)}, "bias is int32, but the model's is float32"),
        ({"bias": jax.ShapeDtypeStruct((8,), np.float32)}, "bias must be an array"),
        (None, "must return a dict"),
    ],
)
def test_initial_weights_must_fit(given, message):
    with pytest.raises(UserError, match=message):
        losses(Trainer(Task(initial_weights=lambda targets: given), optax.sgd(0.1)))


def test_reduce_on_plateau_gets_the_loss():
    optimizer = optax.chain(optax.sgd(0.0), optax.contrib.reduce_on_plateau(0.5, patience=2))
    trainer = Trainer(Task(), optimizer, ONE)
    found = losses(trainer, 5 * BATCHES[:1])
    plateau = trainer.optimizer_state[1]
    assert (plateau.scale, plateau.best_value) == (0.25, pytest.approx(found[0]))


def test_a_negative_filter_leaves_a_models_own_state_to_it():
    def build(rngs):
        norm, dropout = nnx.BatchNorm(8, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        return nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), norm, dropout)

    frozen = nnx.PathContains(0)
    ends = []
    for trainable in (nnx.Not(frozen), nnx.All(nnx.Param, nnx.Not(frozen))):
        trainer = Trainer(Task(build, trainable=trainable), optax.sgd(0.1), ONE)
        kernel = np.array(trainer.model.layers[0].kernel[...])
        ends.append((losses(trainer), trainer.model.layers[1].mean[...].tolist()))
        np.testing.assert_array_equal(trainer.model.layers[0].kernel[...], kernel)
    assert ends[0] == ends[1] and any(ends[0][1])


class Partitioned(nnx.Module):
    def __init__(self, rngs, axes):
        init = nnx.initializers.normal(0.1)
        init = nnx.with_partitioning(init, axes) if axes else init
        self.flax = nnx.Linear(8, 8, kernel_init=init, rngs=rngs)
        self.ours = nnx.Param(jnp.eye(8), logical_axes=("embed", "mlp"))
        self.axes = axes

    def __call__(self, x):
        x = self.flax(x)
        if self.axes:
            x = jax.lax.with_sharding_constraint(x, PartitionSpec("data", "model"))
        return x @ self.ours[...]


def test_a_data_and_model_mesh():
    mesh = jax.make_mesh((2, 4), ("data", "model"))
    task = Task(lambda rngs: Partitioned(rngs, (None, "model")))
    trainer = Trainer(task, optax.sgd(0.1), mesh=mesh)
    alone = Trainer(Task(lambda rngs: Partitioned(rngs, None)), optax.sgd(0.1), ONE)
    np.testing.assert_allclose(losses(trainer), losses(alone), rtol=1e-5)
    for weight in (trainer.model.flax.kernel, trainer.model.ours):
        assert weight[...].addressable_shards[0].data.shape == (8, 2)
    with pytest.raises(ConfigError, match="has an axis 'x'"):
        Trainer(Task(), optax.sgd(0.1), mesh=jax.make_mesh((2, 4), ("x", "y")))


class Experts(nnx.Module):
    def __init__(self, rngs):
        values = jax.random.normal(rngs.params(), (4, 8, 8)) / 8
        self.kernels = nnx.Param(values, logical_axes=("expert", None, None))

    def __call__(self, x):
        return constrain(x @ self.kernels[...], "expert", "batch", None).sum(0)


def test_a_logical_axis_of_ones_own():
    mesh = create_mesh(axes={"tensor": 4})
    trainers = [
        Trainer(Task(Experts, axis_rules={"expert": None}), optax.sgd(0.1), mesh=mesh),
        Trainer(Task(Experts), optax.sgd(0.1), mesh=mesh, axis_rules={"expert": "tensor"}),
        Trainer(Task(Experts), optax.sgd(0.1), mesh=jax.make_mesh((4, 2), ("data", "expert"))),
    ]
    whole, *split = map(losses, trainers)
    np.testing.assert_allclose(split, [whole, whole], rtol=1e-5)
    assert [len(x.model.kernels[...].addressable_shards[0].data) for x in trainers] == [4, 1, 2]
    with pytest.raises(UserError, match="kernels: unknown logical axis 'expert'.*mesh.rules"):
        Trainer(Task(Experts), optax.sgd(0.1), mesh=mesh)
    with pytest.raises(ConfigError, match="axis_rules.expert.*Did you mean 'tensor'"):
        Trainer(Task(Experts), optax.sgd(0.1), mesh=mesh, axis_rules={"expert": "tensr"})


def test_a_config_maps_axes_and_names_an_optimizer():
    words = "mesh.fsdp=2 mesh.tensor=2 mesh.rules.mlp=[fsdp,tensor] mesh.rules.embed=null"
    config = load_config("quickstart", [*words.split(), "optimizer.name=optax:lion"])
    state = describe_step(*config.placed_on(jax.devices())[:2])[0].state
    name = "encoder.layers.0.mlp.linear_fc1.kernel"
    spec = named_leaves(state)[f"optimizer.factory.0.mu.{name}"].sharding.spec
    assert spec == state["model"][name].sharding.spec == PartitionSpec("data", ("fsdp", "tensor"))
    with pytest.raises(ConfigError, match="mesh.rules.expert: expected one of data, fsdp, context"):
        load_config("quickstart", ["mesh.rules.expert=experts"])


def test_a_factory_gets_the_schedule_and_its_arguments():
    settings = {"learning_rate": 0.1, "schedule": "constant", "warmup_steps": 2, "clip_norm": 1}
    config = OptimizerConfig(name="optax:sgd", args={"momentum": 0.5}, **settings)
    rate = optax.linear_schedule(0.05, 0.1, 1)
    by_hand = optax.chain(optax.clip_by_global_norm(1), optax.sgd(rate, 0.5))
    found, expected = (
        losses(Trainer(Task(), optimizer, ONE), BATCHES)
        for optimizer in (make_optimizer(config), by_hand)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "lion"}, "write 'optax:lion'"),
        ({"name": "optax:loin"}, "optax has no 'loin'"),
        ({"name": "optax:lion", "args": {"b3": 1}}, "optimizer.args.*unexpected keyword.*'b3'"),
        ({"name": "optax:lion", "weight_decay": 0.1}, "set optimizer.args.weight_decay"),
        ({"name": "unittest.mock:Mock"}, "must return an optax optimizer"),
        ({"args": {"b1": 0.5}}, "only a factory takes them"),
        ({"decay_fraction": 0.5}, "only wsd uses it"),
    ],
)
def test_a_bad_optimizer_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        make_optimizer(OptimizerConfig(**settings))


def test_a_pretrained_encoder_is_part_of_a_model(tmp_path, monkeypatch, request):
    source = request.config.rootpath / "tests/formats/v1/run"
    expected = named_leaves(nnx.state(load_pretrained(source).encoder))
    reads, opened = [], loading.open_pretrained

    def counting(*arguments):
        found = opened(*arguments)
        return found._replace(read=lambda targets: reads.append(1) or found.read(targets))

    monkeypatch.setattr(loading, "open_pretrained", counting)

    class Classifier(nnx.Module):
        def __init__(self, rngs):
            self.encoder = load_pretrained(source).encoder
            self.head = nnx.Linear(8, self.encoder.config.d_model, rngs=rngs)

        def __call__(self, x):
            return self.encoder(self.head(x)[:, None])

    def trainer():
        mesh = create_mesh(axes={"fsdp": 2})
        return Trainer(Task(Classifier), optax.sgd(0.1), run_dir=tmp_path, mesh=mesh)

    first = trainer()
    found = named_leaves(nnx.state(first.model.encoder))
    np.testing.assert_equal(jax.device_get(found), jax.device_get(expected))
    assert not all(x.sharding.is_fully_replicated for x in found.values())
    assert np.isfinite(losses(first)).all()
    assert reads
    reads.clear()
    assert (trainer().step, reads) == (2, [])
