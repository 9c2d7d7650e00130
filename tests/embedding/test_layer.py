import json
import pathlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.embedding import definition
from tests.embedding.definition import bag_matrix, make_layer, make_mesh, random_inputs
from tpuframe.embedding import FTRL, SGD, Adagrad, Adam, RowWiseAdagrad, TableConfig, rows
from tpuframe.errors import UserError
from tpuframe.parallel.mesh import create_mesh

GOLDEN = json.loads((pathlib.Path(__file__).parent / "golden.json").read_text())
INPUTS = [GOLDEN[key] for key in ("sample_indices", "embedding_indices", "aggregation_weights")]
COMBINERS = ("sum", "mean", "sqrtn")
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
ITEMS = TableConfig("items", 10, 3, num_features=2, optimizer=Adagrad(0.1, 0.1), init_stddev=0)
GRADIENTS = {"items": np.array(GOLDEN["activation_gradients"], np.float32)}


def golden_layer(mesh=None, **options):
    layer = make_layer(ITEMS, mesh=mesh, **options)
    layer.set_tables({"items": GOLDEN["table"]})
    return layer


def golden_batch(layer, **options):
    return layer.enqueue(*([values] for values in INPUTS), **options)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("devices", [(), (3,), (4,), (8,)], ids=str)
def test_matches_tensorflow(devices):
    sgd = TableConfig("sgd", 10, 3, 2, SGD(0.1), "div", init_stddev=0)
    for combiner in COMBINERS:
        layer = make_layer(ITEMS, sgd, mesh=make_mesh(*devices))
        layer.set_tables({"items": GOLDEN["table"], "sgd": GOLDEN["table"]})
        batch = layer.enqueue(*([values] * 2 for values in INPUTS), combiners=[combiner] * 2)
        for activations in layer(batch).values():
            assert_close(activations, GOLDEN[combiner]["activations"])
        layer.apply_gradients(batch, {**GRADIENTS, "sgd": GRADIENTS["items"]})
        assert_close(layer.get_tables()["items"], GOLDEN[combiner]["table_after_adagrad"])
        assert_close(layer.get_tables()["sgd"], GOLDEN[combiner]["table_after_sgd"])


@pytest.mark.parametrize(
    ("optimizer", "devices", "sharding"),
    [
        (SGD(optax.linear_schedule(0.0, 0.1, 4)), (), "mod"),
        (Adagrad(0.1, 0.0), (3,), "div"),
        (RowWiseAdagrad(0.1), (2, 2), "mod"),
        (Adam(optax.exponential_decay(0.1, 1, 0.8), eps=1e-3), (2,), "div"),
        (FTRL(0.3, l1=0.4, l2=0.1, beta=0.5), (3,), "mod"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_matches_the_definition_on_random_batches(optimizer, devices, sharding):
    rng = np.random.default_rng(0)
    table = TableConfig("t", 701, 5, 3, optimizer, sharding, max_ids_per_example=400)
    layer = make_layer(table, batch_size=12, mesh=make_mesh(*devices))
    initial = layer.get_tables()["t"]
    expected, touched = definition.Table(initial, optimizer), set()
    for step, count in enumerate([40, 0, 1, 4000, 9, 1024, 1025, 2500, 300]):
        combiner, inputs = COMBINERS[step % 3], random_inputs(rng, count, 36, 701)
        batch = layer.enqueue(*zip(inputs, strict=True), combiners=[combiner])
        matrix = bag_matrix(*inputs, combiner, 36, 701)
        activations = (matrix @ expected.values).reshape(12, 3, 5)
        np.testing.assert_allclose(layer(batch)["t"], activations, rtol=1e-4, atol=2e-4)
        gradients = rng.normal(size=(12, 3, 5)) / 4
        layer.apply_gradients(batch, {"t": gradients})
        expected.update(matrix, inputs[1], gradients)
        np.testing.assert_allclose(layer.get_tables()["t"], expected.values, atol=2e-5)
        touched.update(inputs[1])
    untouched = sorted(set(range(701)) - touched)
    assert untouched
    np.testing.assert_array_equal(layer.get_tables()["t"][untouched], initial[untouched])


@pytest.mark.parametrize("distinct", [1, 3, rows.CHUNK_ENTRIES, 3000])
def test_nothing_is_dropped_when_all_ids_fall_on_one_shard(distinct):
    table = TableConfig("t", 12_000, 2, optimizer=Adagrad(1.0, 1e6), init_stddev=0)
    layer = make_layer(table, mesh=make_mesh(4))
    layer.set_tables({"t": np.ones((12_000, 2))})
    ids = np.arange(3000) % distinct * 4 + 1
    batch = layer.enqueue([np.arange(3000) % 4], [ids])
    np.testing.assert_array_equal(layer(batch)["t"], np.full((4, 1, 2), 750))
    layer.apply_gradients(batch, {"t": np.ones((4, 1, 2))})
    summed = np.bincount(ids, minlength=12_000)
    assert_close(layer.get_tables()["t"][:, 0], 1 - summed / np.sqrt(1e6 + summed**2))


def test_empty_bags_give_zeros_and_ignore_other_rows_and_gradients():
    layer = golden_layer()
    table = np.full((10, 3), np.nan)
    table[4] = 1
    layer.set_tables({"items": table})
    batch = layer.enqueue([[3]], [[4]], combiners=["mean"])
    np.testing.assert_array_equal(layer(batch)["items"].reshape(8, 3)[:, 0], np.eye(8)[3])
    layer.apply_gradients(batch, {"items": np.where(layer(batch)["items"] == 1, 0, np.nan)})
    np.testing.assert_array_equal(layer.get_tables()["items"], table)


@pytest.mark.parametrize("optimizer", [Adagrad(0.1, 0), Adam(0.1, eps=0), FTRL(0, 0, 0, 0, 0)])
def test_zero_over_zero_is_not_nan(optimizer):
    zeros, state = jnp.zeros((1, 2)), [jnp.zeros((1, 2))] * (1 + len(optimizer.slots(2)))
    for array in optimizer.update(zeros, state, optimizer.coefficients(jnp.int32(0))):
        np.testing.assert_array_equal(array, zeros)


MESHES = {
    "none": make_mesh,
    "create_mesh": lambda: create_mesh(axes={"data": 2, "fsdp": 2, "tensor": 2}),
    "explicit": lambda: make_mesh(2, 2, types=(EXPLICIT, EXPLICIT)),
    "explicit_uneven": lambda: make_mesh(3, types=(EXPLICIT,)),
    "mixed": lambda: make_mesh(2, 2, types=(AUTO, EXPLICIT)),
}


@pytest.mark.parametrize("name", MESHES)
def test_jit_and_grad_under_a_users_mesh(name):
    @nnx.jit(donate_argnums=0)
    def step(layer, batch):
        dense = nnx.grad(lambda layer: (layer(batch)["items"] * GRADIENTS["items"]).sum())(layer)
        activations = layer(batch)["items"]
        layer.apply_gradients(batch, {"items": activations * 0 + GRADIENTS["items"]})
        return activations, dense["tables"]["items"].get_value()

    mesh = MESHES[name]()
    with jax.set_mesh(mesh):
        layer = golden_layer(mesh)
        activations, dense = step(layer, golden_batch(layer, combiners=["sqrtn"]))
        assert_close(layer.get_tables()["items"], GOLDEN["sqrtn"]["table_after_adagrad"])
    assert_close(activations, GOLDEN["sqrtn"]["activations"])
    layer.tables["items"].set_value(dense)
    after_sgd = GOLDEN["table"] - 0.1 * layer.get_tables()["items"]
    assert_close(after_sgd, GOLDEN["sqrtn"]["table_after_sgd"])


def test_an_explicit_mesh_works_without_being_set():
    layer = golden_layer(MESHES["explicit"]())
    batch = golden_batch(layer)
    assert_close(layer(batch)["items"], GOLDEN["sum"]["activations"])
    layer.apply_gradients(batch, GRADIENTS)
    assert_close(layer.get_tables()["items"], GOLDEN["sum"]["table_after_adagrad"])


def test_a_layer_without_a_mesh_takes_gradients_that_are_sharded():
    mesh = MESHES["explicit"]()
    with jax.set_mesh(mesh):
        layer = golden_layer()
        gradients = jax.device_put(GRADIENTS, NamedSharding(mesh, P("x")))
        layer.apply_gradients(golden_batch(layer), gradients)
        assert_close(layer.get_tables()["items"], GOLDEN["sum"]["table_after_adagrad"])


def test_enqueue_takes_traced_inputs_and_is_differentiable_in_the_weights():
    layer = golden_layer(make_mesh(3))
    samples, ids, weights = (np.array(values) for values in INPUTS)

    def loss(weights, ids):
        batch = layer.enqueue([samples], [ids], [weights], combiners=["mean"])
        return (layer(batch)["items"] * GRADIENTS["items"]).sum()

    def defined_loss(weights):
        matrix = bag_matrix(samples, ids, weights, "mean", 8, 10)
        return (matrix @ GOLDEN["table"] * GRADIENTS["items"].reshape(8, 3)).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(weights, ids)
    assert_close(value, defined_loss(weights))
    steps = 1e-6 * np.eye(len(ids))
    slopes = [(defined_loss(weights + h) - defined_loss(weights - h)) / 2e-6 for h in steps]
    assert_close(gradient, slopes)


def test_an_eager_update_reuses_the_tables_memory():
    layer = make_layer(TableConfig("t", 200_000, 4, optimizer=Adam(0.1), init_stddev=0))
    batch = layer.enqueue(None, [[0, 1, 2, 199_999]])
    gradients = {"t": np.ones((4, 1, 4), np.float32)}
    address = layer.tables["t"].get_value().unsafe_buffer_pointer()
    layer.apply_gradients(batch, gradients)
    assert layer.tables["t"].get_value().unsafe_buffer_pointer() == address

    def update(state, enabled):
        merged = nnx.merge(nnx.graphdef(layer), state)
        merged.apply_gradients(batch, gradients, enabled)
        return nnx.state(merged)

    compiled = jax.jit(update, donate_argnums=0).lower(nnx.state(layer), True).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200_000 * 4 * 4 / 10


def test_a_disabled_update_changes_nothing():
    layer = golden_layer()
    before = jax.tree.map(np.array, nnx.state(layer))
    layer.apply_gradients(golden_batch(layer), {"items": GRADIENTS["items"] * np.nan}, False)
    chex.assert_trees_all_equal(nnx.state(layer), before)


def test_modes():
    layer = golden_layer(mode="inference")
    assert_close(layer(golden_batch(layer))["items"], GOLDEN["sum"]["activations"])
    with pytest.raises(UserError, match="inference batch allows no update"):
        layer.apply_gradients(golden_batch(layer), GRADIENTS)
    assert golden_batch(layer, mode_override="train").mode == "training"
    backward = golden_batch(layer, mode_override="backward_pass_only")
    with pytest.raises(UserError, match="has no activations"):
        layer(backward)
    layer.apply_gradients(backward, GRADIENTS)
    assert_close(layer.get_tables()["items"], GOLDEN["sum"]["table_after_adagrad"])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda layer, batch: layer.apply_gradients(batch, {}), "no entry for table 'items'"),
        (lambda layer, batch: layer.apply_gradients(batch, [0]), "a dict by table name"),
        (
            lambda layer, batch: layer.apply_gradients(batch, {"items": np.ones((8, 3))}),
            r"shape \(4, 2, 3\), not \(8, 3\)",
        ),
        (lambda layer, _: layer.set_tables({"items": np.ones((9, 3))}), r"shape \(10, 3\)"),
        (lambda layer, _: layer.set_tables({"item": np.ones((10, 3))}), "no table 'item'"),
        (lambda layer, _: layer([1, 2]), "the result of enqueue"),
        (lambda _, batch: make_layer(ITEMS, batch_size=8)(batch), "another batch_size"),
    ],
)
def test_misuse_is_explained(misuse, message):
    layer = golden_layer()
    with pytest.raises(UserError, match=message):
        misuse(layer, golden_batch(layer))
