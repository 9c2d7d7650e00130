"""The estimate of programs from the real TPU compiler."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from tpuframe import TPUConfig
from tpuframe.parallel.chips import CHIPS
from tpuframe.parallel.offline import offline_devices
from tpuframe.plan import estimate, schedules

pytestmark = [pytest.mark.slow, pytest.mark.tpu_compiler]
V5E, SIDE, GRID = CHIPS["v5e"], 256, (5, 3)


def compile_for_v5e(function, *shapes, devices=1):
    slice_ = offline_devices(TPUConfig(tpu_version="v5e", pod_topology="2x2"))
    mesh = jax.sharding.Mesh(np.array(slice_[:devices]), ("data",))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    operands = (jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding) for shape in shapes)
    with jax.set_mesh(mesh):
        return jax.jit(function).lower(*operands).compile()


def repeated_matmul(x, y, repeats, **options):
    def kernel(x, y, out):
        @pl.loop(0, repeats)
        def _(i):
            out[...] += jnp.dot(x[...] * i, y[...])

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((len(x), SIDE), x.dtype),
        name=f"repeat_{repeats}",
        grid=GRID,
        in_specs=[
            pl.BlockSpec((SIDE, SIDE), lambda i, j: (i, j)),
            pl.BlockSpec((SIDE, SIDE), lambda i, j: (j, 0)),
        ],
        out_specs=pl.BlockSpec((SIDE, SIDE), lambda i, j: (i, 0)),
        **options,
    )(x, y)


@functools.cache
def two_kernels():
    declared = pl.CostEstimate(flops=10**10, transcendentals=0, bytes_accessed=0)

    def program(x, y):
        return repeated_matmul(x, y, 10), repeated_matmul(x, y, 20, cost_estimate=declared)

    return compile_for_v5e(program, (5 * SIDE, 3 * SIDE), (3 * SIDE, SIDE))


def kernels_by_name(found):
    return {kernel.call.name: kernel for kernel, _ in found.kernel_runs}


def test_a_kernel_costs_its_bundles_over_its_grid_and_loops(monkeypatch):
    found = estimate(two_kernels(), V5E)
    assert not found.warnings
    short, long = (kernels_by_name(found)[f"repeat_{n}"] for n in (10, 20))
    assert (short.source, short.steps) == ("schedule", 15)
    # No schedule can beat the matrix units.
    floor = 15 * 10 * 2 * SIDE**3 / 131_072
    assert floor < short.cycles < 2 * floor
    assert 1.8 < long.cycles / short.cycles < 2.05
    # x is read once, y once for each row of the grid, and the result is written once.
    assert short.call.hbm_bytes == (15 + 15 + 5) * SIDE * SIDE * 4
    assert found.cycles["kernels"] == short.cycles + long.cycles

    monkeypatch.setattr(schedules, "_dump", lambda *_: pytest.fail("the cache was not used"))
    assert estimate(two_kernels(), V5E).cycles == found.cycles


def test_without_a_schedule_the_source_is_named(monkeypatch):
    monkeypatch.setattr(schedules, "_dump", lambda *_: "this libtpu dumps nothing")
    found = estimate(two_kernels(), V5E)
    plain, declared = (kernels_by_name(found)[f"repeat_{n}"] for n in (10, 20))
    assert (plain.source, plain.cycles) == ("hbm_traffic", math.ceil(plain.call.hbm_bytes / 546))
    assert declared.source == "cost_estimate"
    assert declared.cycles == pytest.approx(10**10 / 131_072, rel=0.01)
    assert len(found.warnings) == 2 and "lower bound" in found.warnings[0]


def test_a_scan_counts_each_trip():
    def layers(x, length):
        return jax.lax.scan(lambda x, _: (jnp.tanh(x - x.sum(0)), None), x, length=length)[0]

    short, long = (
        estimate(compile_for_v5e(functools.partial(layers, length=n), (64, 256), devices=4), V5E)
        for n in (10, 30)
    )
    assert long.collective_bytes_by_kind == {"all-reduce": 30 * 2 * 256 * 4}
    assert 2.5 < long.cycles["total"] / short.cycles["total"] <= 3
