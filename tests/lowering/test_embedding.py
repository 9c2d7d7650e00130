"""Both exchanges of the embedding layer, lowered for TPUs."""

import jax
import numpy as np
import pytest
from flax import nnx

from tests.lowering.support import tpu_devices
from tpuframe.embedding import Adam, ShardedEmbedding, TableConfig


def sparse_step(ids_a_bag):
    """A lookup and an update of two tables, lowered for a v5e-8."""
    mesh = jax.sharding.Mesh(np.array(tpu_devices("v5e")), ("x",))
    tables = [TableConfig(name, 10_000, 64, optimizer=Adam(0.1)) for name in "ab"]
    layer = nnx.eval_shape(lambda: ShardedEmbedding(tables, 1024, mesh, rngs=nnx.Rngs(0)))
    samples = [np.arange(1024 * ids_a_bag) // ids_a_bag] * 2

    def step(layer, batch):
        layer.apply_gradients(batch, layer(batch))
        return nnx.state(layer)

    traced = jax.jit(step).trace(layer, layer.enqueue(samples, samples))
    assert layer.tables["a"].shape[-1] == 128
    return traced.lower(lowering_platforms=("tpu",))


@pytest.mark.parametrize(("ids_a_bag", "collective"), [(1, "all_to_all"), (40, "reduce_scatter")])
def test_a_sparse_step_lowers(ids_a_bag, collective):
    assert f"stablehlo.{collective}" in sparse_step(ids_a_bag).as_text()
