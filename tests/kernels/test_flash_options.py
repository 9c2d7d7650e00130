"""Grouped queries, windows, soft caps, masks and the log-sum-exp, against float64."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.pallas import tpu as pltpu

from tpuframe import create_mesh
from tpuframe.kernels import flash_attention, flax_attention_fn
from tpuframe.kernels.flash import tiling
from tpuframe.kernels.flash.steps import step_table
from tpuframe.parallel.chips import CHIPS

fast = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def definition(q, k, v, dout, dlse, seen, scale, cap):
    """The output, the log-sum-exp, and the gradients of q, k and v."""
    group = q.shape[2] // k.shape[2]
    k, v = np.repeat(k, group, 2), np.repeat(v, group, 2)
    scores = scale * np.einsum("bqhd,bkhd->bhqk", q, k)
    slope = 1 / np.cosh(scores / cap) ** 2 if cap else 1
    powers = np.exp(cap * np.tanh(scores / cap) if cap else scores) * seen
    total = powers.sum(-1, keepdims=True)
    weights = powers / np.where(total, total, 1)
    dweights = np.einsum("bqhd,bkhd->bhqk", dout, v)
    mean = (weights * dweights).sum(-1, keepdims=True)
    dscores = weights * (dweights - mean + dlse.mT[..., None]) * slope * scale
    dk, dv = np.einsum("bhqk,bqhd->bkhd", dscores, q), np.einsum("bhqk,bqhd->bkhd", weights, dout)
    with np.errstate(divide="ignore"):
        lse = np.log(total[..., 0]).mT
    return (
        np.einsum("bhqk,bkhd->bqhd", weights, v),
        lse,
        np.einsum("bhqk,bkhd->bqhd", dscores, k),
        *(x.reshape(*x.shape[:2], -1, group, x.shape[3]).sum(3) for x in (dk, dv)),
    )


def check(lengths, heads, implementation="pallas", packed=False, mask_shape=None, **options):
    random, batch = np.random.default_rng(sum(lengths)), 2
    q, dout = random.normal(size=(2, batch, lengths[0], heads[0], 8))
    k, v = random.normal(size=(2, batch, lengths[1], heads[1], 8))
    dlse = random.normal(size=q.shape[:3])
    causal, (left, right) = options.get("causal"), options.get("window", (np.inf, np.inf))
    ahead = np.arange(lengths[1]) - np.arange(lengths[0])[:, None]
    ahead -= lengths[1] - lengths[0] if causal else 0
    seen = (-left <= ahead) & (ahead <= (0 if causal else right))
    if packed:
        q_ids, kv_ids = (-np.sort(-random.integers(0, 4, (batch, n))) for n in lengths)
        options |= {"q_segment_ids": q_ids, "kv_segment_ids": kv_ids}
        seen = seen & ((q_ids[:, :, None] == kv_ids[:, None]) & (kv_ids[:, None] != 0))[:, None]
    if mask_shape:
        options["mask"] = random.random(mask_shape) < 0.5
        seen = seen & options["mask"]

    @fast
    def run(q, k, v, dout, dlse):
        attend = functools.partial(flash_attention, implementation=implementation, scale=0.5)
        outputs, pull = jax.vjp(lambda *x: attend(*x, return_logsumexp=True, **options), q, k, v)
        return *outputs, *pull((dout, dlse))

    found = run(*(x.astype(np.float32) for x in (q, k, v, dout, dlse)))
    expected = definition(q, k, v, dout, dlse, seen, 0.5, options.get("soft_cap"))
    for name, a, b in zip(("out", "lse", "dq", "dk", "dv"), found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=5e-5, err_msg=name)


CASES = {
    "band": {"lengths": (390, 390), "heads": (4, 2), "window": (70, 9), "soft_cap": 2.0},
    "packed": {"lengths": (600, 600), "heads": (2, 1), "window": (130, 130), "packed": True},
    "causal": {"lengths": (150, 500), "heads": (6, 2), "window": (40, 5), "causal": True},
    "past the keys": {"lengths": (400, 130), "heads": (1, 1), "window": (0, 0), "soft_cap": 9},
    "mask": {"lengths": (140, 200), "heads": (4, 1), "mask_shape": (2, 4, 140, 200)},
}


@pytest.fixture
def small_tiles(monkeypatch):
    """Several tiles a side, and steps that take fewer heads than a group has."""
    monkeypatch.setattr(tiling, "_LARGEST_TILE", 128)
    monkeypatch.setattr(tiling, "_MOST_HEADS", 2)


@pytest.mark.parametrize("implementation", ["pallas", "xla"])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, implementation, small_tiles):
    check(implementation=implementation, **CASES[case])


def test_the_strict_interpreter_finds_no_uninitialised_read(small_tiles):
    everything = {"window": (20, 3), "soft_cap": 3.0, "packed": True, "mask_shape": (130, 260)}
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(uninitialized_memory="nan")):
        check((130, 260), (2, 1), **everything)


@pytest.mark.parametrize("heads", [(8, 2), (4, 1)])
def test_a_tensor_axis_wider_than_the_key_heads(heads):
    with jax.set_mesh(create_mesh(axes={"data": 2, "tensor": 4})):
        check((9, 12), heads, window=(2, 1), mask_shape=(2, 1, 1, 12))


def test_a_window_skips_the_tiles_outside_it():
    plan = tiling.choose_tiling(CHIPS["v5e"], tiling.AttentionShape(1, 64, 8192, 8192, 2, 0))
    assert step_table(plan, False, None, None, "q").size == 16 * 16
    assert step_table(plan, False, None, None, "q", (512, 512)).size == 16 + 2 * 15
    assert step_table(plan, True, None, None, "k", (512, 512)).size == 16 + 15


@pytest.mark.parametrize(("window", "causal"), [((255, 256), False), ((511, 0), True)])
def test_most_scores_of_a_narrow_windows_tiles_are_useful(window, causal):
    length, keys = 8192, sum(window) + 1
    shape = tiling.AttentionShape(4, 256, length, length, 2, 0, window_keys=keys)
    plan = tiling.choose_tiling(CHIPS["v5e"], shape)
    computed = step_table(plan, causal, None, None, "q", window).size * plan.q.tile * plan.k.tile
    assert length * keys / computed > 0.66


def test_a_narrow_window_over_its_own_small_tiles():
    check((600, 600), (1, 1), window=(100, 30))


@pytest.mark.parametrize(
    "options", [{"window": (1, -1)}, {"window": 1.5}, {"soft_cap": 0}, {"mask": np.ones((3, 3))}]
)
@pytest.mark.parametrize("implementation", ["pallas", "xla"])
def test_a_bad_option_is_named(options, implementation):
    x = np.ones((1, 2, 1, 8), np.float32)
    with pytest.raises(ValueError, match=next(iter(options))):
        flash_attention(x, x, x, implementation=implementation, **options)


KERNEL = functools.partial(flax_attention_fn, implementation="pallas")
X = np.random.default_rng(0).normal(size=(2, 1, 6, 8)).astype(np.float32)
IS_REAL = np.arange(6) < np.array([6, 4])[:, None, None]
MASK = nn.combine_masks(nn.make_causal_mask(IS_REAL), nn.make_attention_mask(IS_REAL, IS_REAL))


def test_stock_linen_attention_gives_the_same_values_and_gradients():
    @functools.partial(fast, static_argnums=0)
    def run(attention_fn):
        layer = nn.MultiHeadDotProductAttention(2, attention_fn=attention_fn)
        weights = layer.init(jax.random.key(0), X)
        return jax.value_and_grad(lambda x: jnp.sin(layer.apply(weights, x, mask=MASK)).sum())(X)

    for found, expected in zip(run(KERNEL), run(nn.dot_product_attention), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)


def test_stock_nnx_attention_gives_the_same_values():
    @functools.partial(fast, static_argnums=0)
    def run(attention_fn):
        options = {"decode": False, "attention_fn": attention_fn, "rngs": nnx.Rngs(0)}
        return nnx.MultiHeadAttention(2, 8, **options)(X[:, 0], mask=MASK[:, 0])

    np.testing.assert_allclose(run(KERNEL), run(nnx.dot_product_attention), atol=1e-5)


def test_what_the_kernel_cannot_do_for_flax_raises():
    for options in ({"bias": X}, {"module": object()}):
        with pytest.raises(ValueError, match="flax_attention_fn"):
            flax_attention_fn(X, X, X, **options)
