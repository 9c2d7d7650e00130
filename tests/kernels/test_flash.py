"""The flash attention kernels, interpreted, against the float64 definition."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from tests.kernels.attention_reference import Case
from tpuframe.kernels import dispatch, flash_attention
from tpuframe.kernels.flash import api
from tpuframe.kernels.flash.tiling import Axis, Tiling
from tpuframe.parallel.chips import CHIPS

pallas = functools.partial(flash_attention, implementation="pallas")
xla = functools.partial(flash_attention, implementation="xla")
both_paths = pytest.mark.parametrize("attention", [pallas, xla], ids=["pallas", "xla"])
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def small_tiles(monkeypatch):
    """Many tiles at short lengths. Returns a function that sets the tiling's other fields."""

    def use(q_tile=128, k_tile=128, **fields):
        def tiling(chip, work):
            q, k = Axis(work.q_length, q_tile), Axis(work.k_length, k_tile)
            return dataclasses.replace(Tiling(q, k, 1, 1, 128, True, 2**24), **fields)

        monkeypatch.setattr(api, "choose_tiling", tiling)
        api._attend_on_mesh.clear_cache()

    yield use
    api._attend_on_mesh.clear_cache()


@pytest.mark.parametrize("seed", [*range(3), *map(slow, range(3, 5))])
def test_random_cases_match_float64(seed):
    case = Case.random(seed, longest=700)
    case.check(case.run(pallas))


@pytest.mark.parametrize("length", [1, 114, 129, 192])
def test_lengths_that_fill_no_block(length):
    case = Case(length, length, causal=length < 129, segments=length == 114, scale=0.5)
    case.check(case.run(pallas))


@pytest.mark.parametrize(
    ("q_length", "k_length", "causal", "fused"),
    [
        (600, 600, False, True),
        slow(400, 700, True, True),
        (700, 400, True, False),
        slow(100, 600, True, True),
    ],
)
def test_many_tiles_with_some_skipped(small_tiles, q_length, k_length, causal, fused):
    small_tiles(fused_backward=fused)
    case = Case(q_length, k_length, batch=3, causal=causal, bidirectional=True, value_dim=24)
    case.kv_ids[0] = 0
    case.check(case.run(pallas))


@pytest.mark.parametrize(("chip", "dtype"), [("v5e", "float32"), slow("v6e", "bfloat16")])
def test_a_chips_own_tiling_in_the_tpu_interpreter(monkeypatch, chip, dtype):
    """Uninitialised memory and whatever lies beyond an array's end read as NaN there."""
    monkeypatch.setattr(dispatch, "target_chip", lambda *arrays: CHIPS[chip])
    case = Case(130, 520, batch=1, dtype=dtype, causal=True)
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams()):
        assert "InterpretParams" in str(jax.make_jaxpr(pallas)(*case.operands))
        case.check(case.run(pallas))


@pytest.mark.parametrize("fused", [True, slow(False)])
def test_skipped_tiles_in_the_tpu_interpreter(small_tiles, fused):
    small_tiles(fused_backward=fused)
    case = Case(300, 300, heads=1, buckets=None)
    case.q_ids[0] = np.repeat([1, 0, 2], [100, 160, 40])
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams()):
        case.check(case.run(pallas))


@both_paths
def test_a_query_that_sees_nothing_gives_exact_zeros(attention):
    case = Case(12, 8, causal=True, buckets=None)
    case.q_ids[:], case.kv_ids[:] = [1] * 8 + [2, 2, 0, 0], [1] * 6 + [0, 0]
    out, dq, dk, dv, _ = results = case.run(attention)
    case.check(results)
    blind = np.r_[:4, 8:12]
    for zeros in (out[:, blind], dq[:, blind], dk[:, 6:], dv[:, 6:]):
        np.testing.assert_array_equal(zeros, 0)


@both_paths
def test_hidden_keys_stay_hidden_whatever_the_scores(attention):
    case = Case(4, 8, buckets=None, head_dim=1)
    case.q_ids[:], case.kv_ids[:] = 1, [1] * 4 + [2] * 4
    case.q[:], case.k[:, :4], case.k[:, 4:], case.v[:, 4:] = 1e15, -1e15, 1e30, 1e30
    out, _, dk, dv, _ = case.run(attention)
    expected_out, _, _, expected_dv, _ = case.expected()
    np.testing.assert_allclose(out, expected_out, atol=1e-6)
    np.testing.assert_allclose(dv, expected_dv, atol=1e-6)
    np.testing.assert_array_equal(dk[:, 4:], 0)


def test_dropout_is_the_same_on_both_paths():
    case = Case(20, 30, buckets=None, segments=False)
    options = {"dropout_rate": 0.3, "dropout_key": jax.random.key(1)}
    results = case.run(functools.partial(pallas, **options))
    expected = case.run(functools.partial(xla, **options))
    chex.assert_trees_all_close(results, expected, rtol=1e-7, atol=1e-5)
    assert np.mean(np.all(results[3] == 0, axis=-1)) == pytest.approx(0.3, abs=0.1)


@pytest.mark.slow
def test_with_64_bit_types_enabled(small_tiles):
    small_tiles()
    with jax.enable_x64():
        case = Case(300, 300, heads=1)
        case.check(case.run(pallas))


def test_a_traced_scale_has_a_gradient():
    case = Case(9, 9, buckets=None)

    def loss(attention, scale):
        return jnp.vdot(attention(*case.operands, scale=scale), case.cotangent)

    got, expected = (jax.jit(jax.grad(functools.partial(loss, f)))(0.7) for f in (pallas, xla))
    np.testing.assert_allclose(got, expected, rtol=1e-4)


@pytest.mark.slow
def test_vmap_over_operands_and_segments(small_tiles):
    small_tiles()
    cases = [Case(300, 300, batch=1, heads=1, seed=seed) for seed in range(2)]

    def run(operands, ids, cotangent):
        attention = functools.partial(pallas, q_segment_ids=ids, kv_segment_ids=ids)
        out, pullback = jax.vjp(attention, *operands)
        return out, *pullback(cotangent)

    arguments = [(case.operands, case.q_ids, case.cotangent) for case in cases]
    results = jax.jit(jax.vmap(run))(*jax.tree.map(lambda *x: np.stack(x), *arguments))
    for index, case in enumerate(cases):
        case.check([x[index] for x in results])


def test_rematerialised_layers_in_a_scan():
    case = Case(20, 20, causal=True, segments=False)

    def stack(attention, q, k, v, table, **options):
        @jax.checkpoint
        def layer(x, _):
            return attention(x, k, v, table, **options) / 4, None

        return jax.lax.scan(layer, q, length=2)[0]

    got, expected = (case.run(functools.partial(stack, f)) for f in (pallas, xla))
    chex.assert_trees_all_close(got, expected, rtol=1e-7, atol=1e-5)


@pytest.mark.parametrize(("implementation", "calls"), [("auto", 0), ("xla", 0), ("pallas", 1)])
def test_auto_means_xla_on_a_cpu(implementation, calls):
    attention = functools.partial(flash_attention, implementation=implementation)
    assert ("pallas_call" in str(jax.make_jaxpr(attention)(*Case(4, 4).operands))) == calls


def test_auto_means_the_kernel_from_v4_on():
    preferred = [name for name, chip in CHIPS.items() if dispatch.flash_is_preferred(chip)]
    assert preferred == ["v4", "v5e", "v5p", "v6e", "v7x"]


@both_paths
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.zeros((2, 4, 16), "f")}, r"q must be a non-empty \[batch, length"),
        ({"k": np.zeros((2, 0, 2, 16), "f")}, "k must be a non-empty"),
        ({"k": np.zeros((2, 6, 1, 16), "f")}, "k and v in length and heads"),
        ({"k": np.zeros((2, 6, 3, 16), "f")}, "3 heads must divide"),
        ({"v": np.zeros((2, 5, 2, 16), "f")}, "k and v in length"),
        ({"v": np.zeros((2, 6, 2, 16), "e")}, "must share one dtype"),
        ({"relative_bias": np.zeros((2, 4, 6), "f")}, "must be the learned table"),
        ({"relative_bias": np.zeros((2, 2), "f")}, "at least 4 buckets"),
        ({"max_distance": 8}, "max_distance must exceed"),
        ({"kv_segment_ids": None}, "both q_segment_ids and kv_segment_ids"),
        ({"q_segment_ids": np.ones((2, 6), "i")}, r"q_segment_ids must be .* \(2, 4\)"),
        ({"kv_segment_ids": np.ones((2, 6), "f")}, "kv_segment_ids must be integers"),
        ({"dropout_rate": 0.1}, "needs a dropout_key"),
        ({"dropout_rate": 1.0}, "below 1"),
        ({"scale": np.ones(6)}, "scale must be a scalar"),
        ({"implementation": "mosaic"}, "implementation must be"),
    ],
)
def test_bad_arguments_are_named(attention, change, message):
    case = Case(4, 6)
    arguments = dict(zip(("q", "k", "v", "relative_bias"), case.operands, strict=True))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: case.bind(attention)(**arguments | change))


@pytest.mark.parametrize(
    ("length", "max_distance", "message"),
    [(2**18, 128, "shorter sequences"), (2**16, 2**16, "lower head_dim or max_distance")],
)
def test_sizes_beyond_the_chips_memories_are_refused(length, max_distance, message):
    x = jax.ShapeDtypeStruct((1, length, 1, 64), jnp.bfloat16)
    attention = functools.partial(pallas, max_distance=max_distance)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(attention, x, x, x, np.zeros((32, 1), "f"))
