"""Flash attention on meshes of simulated devices."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.kernels.attention_reference import Case
from tpuframe.kernels import flash_attention
from tpuframe.kernels.dispatch import per_shard

pallas = functools.partial(flash_attention, implementation="pallas")


def make_mesh(axis_type=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes))


def placed(case, mesh, spec):
    specs = (spec, spec, spec, P())
    return tuple(map(jax.device_put, case.operands, (NamedSharding(mesh, s) for s in specs)))


@pytest.mark.parametrize(
    ("sizes", "shape", "shard"),
    [
        ({"data": 2, "fsdp": 2, "tensor": 2}, (8, 6), (2, 3)),
        ({"data": 2, "fsdp": 2, "tensor": 2}, (2, 3), (1, 3)),
        ({"x": 4, "model": 2}, (4, 2), (1, 1)),
        ({"data": 8}, (1, 8), (1, 8)),
    ],
)
def test_batch_and_heads_are_split_as_far_as_they_divide(sizes, shape, shard):
    def check_shard(x):
        assert x.shape == shard
        return x

    dims = ("batch", "heads")
    with jax.set_mesh(make_mesh(**sizes)):
        out = jax.eval_shape(lambda x: per_shard(check_shard, [x], [dims], dims), np.ones(shape))
    assert out.shape == shape


def test_a_standard_axis_splits_the_batch_only_by_its_rule(monkeypatch):
    def check_shard(x):
        assert x.shape == (4, 2)
        return x

    monkeypatch.setattr("tpuframe.kernels.dispatch.ALL_AXES", ("data", "fsdp", "stage", "tensor"))
    dims = ("batch", "heads")
    with jax.set_mesh(make_mesh(data=2, stage=4)):
        jax.eval_shape(lambda x: per_shard(check_shard, [x], [dims], dims), np.ones((8, 2)))


def test_an_ambient_mesh_with_an_axis_to_spare():
    case = Case(20, 20, batch=2, causal=True)
    with jax.set_mesh(make_mesh(data=2, fsdp=2, tensor=2)):
        results = case.run(pallas)
    case.check(results)
    assert results[0].addressable_shards[0].data.shape == (1, 20, 1, 16)


@pytest.mark.parametrize(
    ("axis_type", "attention"),
    [(AxisType.Auto, pallas), (AxisType.Explicit, pallas), (AxisType.Explicit, flash_attention)],
)
def test_the_mesh_of_the_operands_with_a_users_own_names(axis_type, attention):
    case, mesh = Case(20, 30, batch=4), make_mesh(axis_type, rows=4, model=2)
    results = case.run(attention, placed(case, mesh, P("rows", None, "model")))
    case.check(results)
    assert results[0].addressable_shards[0].data.shape == (1, 20, 1, 16)


def test_explicit_axes_that_split_the_length_are_gathered():
    case, mesh = Case(20, 20, buckets=None), make_mesh(AxisType.Explicit, x=2, y=2)
    operands = [
        jax.device_put(x, NamedSharding(mesh, P(None, "x", "y"))) for x in case.operands[:3]
    ]
    with jax.set_mesh(mesh):
        out = case.bind(pallas)(*operands)
    np.testing.assert_allclose(out, case.expected()[0], atol=1e-5)


@pytest.mark.parametrize(
    ("check_vma", "manual"),
    [
        (False, {"x", "model"}),
        pytest.param(True, {"x", "model"}, marks=pytest.mark.slow),
        pytest.param(False, {"x"}, marks=pytest.mark.slow),
    ],
)
def test_inside_a_users_shard_map(check_vma, manual):
    case = Case(20, 20, segments=False)

    def attention(*operands, **options):
        return jax.shard_map(
            functools.partial(pallas, **options),
            mesh=make_mesh(x=2, model=2),
            in_specs=(P("x"), P("x"), P("x"), P()),
            out_specs=P("x"),
            axis_names=manual,
            check_vma=check_vma,
        )(*operands)

    case.check(case.run(attention))


def test_the_one_shard_map_that_cannot_be_interpreted_is_refused():
    mesh, specs = make_mesh(x=2, model=2), {"in_specs": P("x"), "out_specs": P("x")}
    attention = jax.shard_map(pallas, mesh=mesh, axis_names={"x"}, **specs)
    with pytest.raises(ValueError, match="check_vma=False"):
        jax.eval_shape(attention, *Case(4, 4).operands[:3])


def test_dropout_does_not_depend_on_the_mesh():
    case = Case(8, 30, batch=4, buckets=None)
    options = {"dropout_rate": 0.5, "dropout_key": jax.random.key(0)}
    expected = jax.jit(functools.partial(flash_attention, **options))(*case.operands)
    with jax.set_mesh(make_mesh(data=4, tensor=2)):
        out = jax.jit(functools.partial(pallas, **options))(*case.operands)
    np.testing.assert_allclose(out, expected, atol=1e-5)
