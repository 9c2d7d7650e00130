"""Counting programs for an absent slice, against figures worked out by hand."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from tpuframe.parallel.chips import CHIPS
from tpuframe.plan.absent import lower_for_tpu, slice_mesh
from tpuframe.plan.counts import count

ROWS, WIDTH, LAYERS = 64, 256, 3


def counted(devices):
    """A scan over layers whose weights are sharded, and then a loop that depends on data."""
    mesh = slice_mesh(CHIPS["v5e"], data=devices)

    def on(*axes):
        return NamedSharding(mesh, PartitionSpec(*axes))

    def layer(x, weight):
        return x @ jax.lax.with_sharding_constraint(weight, on()), None

    def step(x):
        return jnp.cumsum(jnp.sort(x), axis=1) + jax.lax.top_k(x, 2)[0][:, 1:]

    def program(x, weights):
        x, _ = jax.lax.scan(layer, x, weights)
        x = jax.lax.while_loop(lambda x: x.max() < 9, step, x)
        x = x.astype(jnp.float32)
        return jax.lax.with_sharding_constraint(x.T @ x, on("data"))

    x = jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.bfloat16, sharding=on("data"))
    weights = jax.ShapeDtypeStruct((LAYERS, WIDTH, WIDTH), jnp.bfloat16, sharding=on(None, "data"))
    return count(lower_for_tpu(mesh, program, x, weights))


@pytest.fixture(scope="module")
def counts():
    return counted(8)


def test_flops_are_one_devices_by_type_with_loops_weighted(counts):
    matmul = 2 * ROWS // 8 * WIDTH * WIDTH
    assert counts.flops == {"bf16": LAYERS * matmul, "f32": matmul}
    assert str(counts.largest_arrays(1)[0]) == f"f32[{WIDTH},{WIDTH}]"


def test_a_sum_that_is_only_sliced_is_a_reduce_scatter(counts):
    outside = counts.outside_loop()
    assert outside.collectives_by_kind == {"all-gather": LAYERS, "reduce-scatter": 1}
    assert outside.collective_bytes_by_kind == {
        "all-gather": LAYERS * 2 * WIDTH**2,
        "reduce-scatter": 4 * WIDTH**2,
    }


def test_a_loop_that_depends_on_data_is_counted_apart(counts):
    body = counts.loop_body()
    assert (body.sorts, body.cumulative_scans, body.gathers, body.flops) == (2, 1, 0, {})
    assert body.collectives_by_kind == {"all-reduce": 1}  # The condition's maximum.
    assert counts.outside_loop().sorts == 0


def test_one_device_does_all_the_work_and_no_collective():
    counts = counted(1)
    assert counts.flops["bf16"] == LAYERS * 2 * ROWS * WIDTH * WIDTH
    assert counts.collective_bytes == 0
