import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

from tests.embedding.definition import make_layer, make_mesh
from tpuframe.embedding import RowWiseAdagrad, TableConfig, variables
from tpuframe.embedding.layout import RowLayout
from tpuframe.embedding.placement import Placement
from tpuframe.errors import UserError

TABLE = TableConfig("t", 1001, 4, optimizer=RowWiseAdagrad(0.1), init_stddev=3.0)


def layer_on(*devices, **changes):
    return make_layer(dataclasses.replace(TABLE, **changes), mesh=make_mesh(*devices))


def restore(target, source):
    variable, stored = target.tables["t"], np.array(source.tables["t"].get_value())
    value = variable.get_value()
    shape = jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=value.sharding)
    variable.set_value(variable.relayout(stored, shape))


@pytest.mark.parametrize(
    ("sharding", "ids"), [("mod", slice(1, None, 3)), ("div", slice(352, 704))]
)
def test_a_device_holds_only_its_rows_whose_values_ignore_the_mesh(sharding, ids):
    whole = layer_on().get_tables()["t"]
    assert whole.std() == pytest.approx(3, rel=0.05)
    layer = layer_on(3, sharding=sharding)
    np.testing.assert_array_equal(layer.get_tables()["t"], whole)
    shard = np.array(layer.tables["t"].get_value().addressable_shards[1].data).reshape(352, 4)
    np.testing.assert_array_equal(shard[: len(whole[ids])], whole[ids])
    assert layer.slots["t"]["accumulator"].get_value().addressable_shards[1].data.size == 352


def test_a_table_of_several_blocks_is_filled_throughout():
    size = 2 * variables.BLOCK_ROWS + 100
    whole = layer_on(vocabulary_size=size).get_tables()["t"]
    np.testing.assert_array_equal(whole, layer_on(3, vocabulary_size=size).get_tables()["t"])


def test_set_tables_copies_and_works_while_a_model_is_built_under_jit():
    values = np.arange(4004, dtype=np.float32).reshape(1001, 4)

    def build():
        layer = layer_on(3, init_stddev=0)
        layer.set_tables({"t": values})
        return layer

    np.testing.assert_array_equal(nnx.jit(build)().get_tables()["t"], values)
    layer = build()
    values[0] = layer.get_tables()["t"][0] = -1
    np.testing.assert_array_equal(layer.get_tables()["t"][0], np.arange(4))


def test_relayout_moves_rows_between_meshes_and_strategies(monkeypatch):
    monkeypatch.setattr(variables, "BLOCK_ROWS", 300)
    values = np.random.default_rng(0).normal(size=(1001, 4)).astype(np.float32)
    source = layer_on(3, init_stddev=0)
    source.set_tables({"t": values})
    for target in (layer_on(3, sharding="div"), layer_on(), layer_on(3)):
        restore(target, source)
        np.testing.assert_array_equal(target.get_tables()["t"], values)
        source = target


def test_rows_padded_for_a_tpu_train_and_restore_like_plain_ones(monkeypatch):
    def train(layer):
        batch = layer.enqueue(None, [[5, 5, 7, 1000]])
        layer.apply_gradients(batch, layer(batch))
        return layer

    plain = train(layer_on(2, dim=60))
    with monkeypatch.context() as patch:
        patch.setattr(Placement, "on_tpu", True)
        padded = train(layer_on(4, dim=60))
    assert padded.tables["t"].shape == (4, 256, 128)
    np.testing.assert_allclose(padded.get_tables()["t"], plain.get_tables()["t"], atol=1e-6)
    restore(plain, padded)
    np.testing.assert_array_equal(plain.get_tables()["t"], padded.get_tables()["t"])


@pytest.mark.parametrize("shape", [(1, 1024, 5), (1, 512, 4), (3, 1024, 4), (1001, 4)])
def test_relayout_refuses_another_table(shape):
    target = jax.ShapeDtypeStruct((1, 1024, 4), np.float32)
    with pytest.raises(UserError, match="'t' has 1,001 rows of 4 values"):
        layer_on().tables["t"].relayout(np.zeros(shape), target)


@pytest.mark.parametrize(("devices", "sharding"), [((), "mod"), ((3,), "mod"), ((3,), "div")])
def test_a_grown_table_trains_on_as_one_that_was_always_large(monkeypatch, devices, sharding):
    monkeypatch.setattr(variables, "BLOCK_ROWS", 300)

    def train(layer, ids):
        batch = layer.enqueue(None, [ids])
        layer.apply_gradients(batch, layer(batch))
        return batch

    small, large = (layer_on(*devices, sharding=sharding, vocabulary_size=n) for n in (700, 1001))
    old_batch, _ = (train(layer, [5, 5, 400, 699]) for layer in (small, large))
    small.grow({"t": 1001}, rngs=nnx.Rngs(0))
    for layer in (small, large):
        train(layer, [5, 699, 700, 1000])
    np.testing.assert_allclose(small.get_tables()["t"], large.get_tables()["t"], rtol=1e-6)
    with pytest.raises(UserError, match="enqueue it with this layer"):
        small(old_batch)
    with pytest.raises(UserError, match="cannot grow to 9"):
        small.grow({"t": 9}, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("sharding", ["mod", "div"])
def test_growing_gathers_no_table(sharding):
    sizes, mesh = (8_000_000, 9_000_000), make_mesh(8)
    split = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    shapes = (RowLayout(size, sharding, 8).shape(4) for size in sizes)
    tables = (jax.ShapeDtypeStruct(shape, np.float32, sharding=split) for shape in shapes)
    memory = variables._row_copier(split).lower(*tables, *sizes, 4).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 16 * sizes[0] / 8
