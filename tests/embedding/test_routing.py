"""Both exchanges, with stacks of tables, against the definition."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from tests.embedding import definition
from tests.embedding.definition import bag_matrix, make_layer, make_mesh, random_inputs
from tests.embedding.test_layer import GOLDEN, GRADIENTS, assert_close, golden_batch, golden_layer
from tpuframe.embedding import SGD, Adagrad, Adam, TableConfig, routing


@pytest.fixture(params=["routed", "gathered"])
def exchange(request, monkeypatch):
    monkeypatch.setattr(routing, "moves_fewer_bytes", lambda *_: request.param == "routed")


def test_stacked_tables_match_the_definition(exchange):
    rng = np.random.default_rng(0)
    tables = [
        TableConfig("a", 701, 5, 3, Adagrad(0.1), max_ids_per_example=200),
        TableConfig("b", 3, 5, 1, SGD(0.01), max_ids_per_example=200),
        TableConfig("c", 9000, 5, 2, Adam(0.1, eps=1e-3), "div", max_ids_per_example=200),
    ]
    layer = make_layer(*tables, batch_size=8, mesh=make_mesh(2, 2))
    expected = {t.name: definition.Table(layer.get_tables()[t.name], t.optimizer) for t in tables}
    for count, is_skewed in [(40, False), (0, False), (1300, False), (1300, True), (1, False)]:
        inputs = [random_inputs(rng, count, 8 * t.num_features, t.vocabulary_size) for t in tables]
        if is_skewed:  # All on the first shard, and more of them than a round holds.
            shard = [4 * rng.integers(176, size=count), 0 * inputs[1][1], np.arange(count)]
            inputs = [(x[0], ids, x[2]) for x, ids in zip(inputs, shard, strict=True)]
        batch = layer.enqueue(*zip(*inputs, strict=True), combiners=["sqrtn"] * 3)
        found = layer(batch)
        gradients = {name: rng.normal(size=x.shape) / 4 for name, x in found.items()}
        layer.apply_gradients(batch, gradients)
        for t, entries in zip(tables, inputs, strict=True):
            matrix = bag_matrix(*entries, "sqrtn", 8 * t.num_features, t.vocabulary_size)
            activations = (matrix @ expected[t.name].values).reshape(8, -1, 5)
            np.testing.assert_allclose(found[t.name], activations, atol=1e-4)
            expected[t.name].update(matrix, entries[1], gradients[t.name])
            np.testing.assert_allclose(
                layer.get_tables()[t.name], expected[t.name].values, atol=1e-4
            )


def test_routing_in_many_rounds_gives_the_golden_values_and_gradients(monkeypatch):
    monkeypatch.setattr(routing, "moves_fewer_bytes", lambda *_: True)
    monkeypatch.setattr(routing, "slots_for", lambda *_: 1)
    mesh = make_mesh(2, types=(AxisType.Explicit,))
    with jax.set_mesh(mesh):
        layer = golden_layer(mesh)
        batch = golden_batch(layer, combiners=["mean"])
        assert_close(layer(batch)["items"], GOLDEN["mean"]["activations"])
        dense = nnx.grad(lambda layer: (layer(batch)["items"] * GRADIENTS["items"]).sum())(layer)
        layer.apply_gradients(batch, {"items": GRADIENTS["items"] * np.nan}, False)
        layer.apply_gradients(batch, GRADIENTS)
        assert_close(layer.get_tables()["items"], GOLDEN["mean"]["table_after_adagrad"])
    layer.tables["items"].set_value(dense["tables"]["items"].get_value())
    after_sgd = GOLDEN["table"] - 0.1 * layer.get_tables()["items"]
    assert_close(after_sgd, GOLDEN["mean"]["table_after_sgd"])


def abstract_step(tables, ids_a_bag):
    layer = nnx.eval_shape(lambda: make_layer(*tables, batch_size=1024, mesh=make_mesh(8)))
    samples = [np.arange(1024 * ids_a_bag) // ids_a_bag] * len(tables)
    batch = layer.enqueue(samples, samples)

    def step(layer, batch):
        layer.apply_gradients(batch, layer(batch))
        return nnx.state(layer)

    return jax.jit(step).lower(layer, batch).as_text()


def test_short_bags_are_routed_long_ones_gathered_and_like_tables_share_collectives():
    tables = [TableConfig(f"t{n}", 2000 + n, 64) for n in range(5)]
    one, five, long_bags = (abstract_step(tables[:n], ids) for n, ids in [(1, 1), (5, 1), (5, 20)])
    assert one.count("stablehlo.all_to_all") == five.count("stablehlo.all_to_all") == 4
    assert "all_gather" not in five and "all_to_all" not in long_bags
    assert long_bags.count("stablehlo.all_gather") == 1
    assert long_bags.count("stablehlo.reduce_scatter") == 1


def test_tables_too_large_for_one_range_of_positions_are_not_stacked():
    tables = [TableConfig(name, 2**30, 1) for name in "ab"]
    layer = nnx.eval_shape(lambda: make_layer(*tables, mesh=make_mesh(2)))
    assert list(layer.enqueue([[0], [0]], [[2**30 - 1]] * 2).packed) == ["a", "b"]
