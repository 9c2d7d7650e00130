"""Every kernel, forward and backward, lowered for each generation.

The train steps in test_programs.py cover flash attention with one backward kernel.
"""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

from tests.lowering.support import (
    FLASH_GENERATIONS,
    FLASH_KERNELS,
    GENERATIONS,
    kernel_names,
    lower,
    tpu_mesh,
)
from tpuframe import TPUConfig, kernels
from tpuframe.kernels.dispatch import pallas_call
from tpuframe.parallel.mesh import one_device_mesh
from tpuframe.parallel.offline import offline_devices

ILLEGAL_BLOCK = "last two dimensions of your block shape"


def lower_attention(generation, length, dtype=jnp.bfloat16):
    """Causal attention and its gradients, with a bias and segments."""

    def step(x, table, ids):
        def attend(q, k, v, table):
            segments = {"q_segment_ids": ids, "kv_segment_ids": ids}
            return kernels.flash_attention(q, k, v, table, causal=True, **segments)

        out, pullback = jax.vjp(attend, x, x, x, table)
        return pullback(out)

    return lower(
        tpu_mesh(generation),
        step,
        jax.ShapeDtypeStruct((1, length, 1, 64), dtype),
        jax.ShapeDtypeStruct((32, 1), jnp.float32),
        jax.ShapeDtypeStruct((1, length), jnp.int32),
    )


def with_every_option(q, kv, mask):
    def attend(q, k, v):
        options = {"window": (600, 100), "soft_cap": 50.0, "return_logsumexp": True}
        return kernels.flash_attention(q, k, v, mask=mask, **options)

    outputs, pullback = jax.vjp(attend, q, kv, kv)
    return pullback(outputs)


def every_option_shapes(length):
    q, kv = (jax.ShapeDtypeStruct((1, length, heads, 256), jnp.bfloat16) for heads in (2, 1))
    return q, kv, jax.ShapeDtypeStruct((length, length), bool)


def lower_softmaxes(generation, shape, dtype, causal):
    def step(x, mask):
        def both(x):
            if causal:
                return kernels.scaled_aligned_causal_masked_softmax(x, 0.5, "pallas")
            x = kernels.scaled_softmax(x, 0.5, "pallas")
            return kernels.scaled_masked_softmax(x, mask, 0.5, "pallas")

        out, pullback = jax.vjp(both, x)
        return pullback(out)

    shapes = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[-2:], bool)
    return lower(tpu_mesh(generation), step, *shapes)


@pytest.mark.parametrize("generation", ["v3", "v4", "v6e"])
def test_flash_attention_lowers_in_float32_at_an_odd_length(generation):
    expected = FLASH_KERNELS if generation in FLASH_GENERATIONS else set()
    assert kernel_names(lower_attention(generation, 100, jnp.float32)) == expected


@pytest.mark.parametrize(
    ("generation", "length"), [*((name, 1100) for name in FLASH_GENERATIONS), ("v4", 2**16)]
)
def test_the_options_beyond_t5_lower(generation, length):
    lowered = lower(tpu_mesh(generation), with_every_option, *every_option_shapes(length))
    backward = {"flash_backward"} if length == 1100 else {"flash_backward_q", "flash_backward_kv"}
    assert kernel_names(lowered) == {"flash_forward", *backward}


@pytest.mark.slow
@pytest.mark.tpu_compiler
@pytest.mark.parametrize("generation", FLASH_GENERATIONS)
def test_the_options_beyond_t5_compile(generation):
    mesh = one_device_mesh(offline_devices(TPUConfig(tpu_version=generation))[0])
    placed = jax.NamedSharding(mesh, jax.P())
    with jax.set_mesh(mesh):
        shapes = (x.update(sharding=placed) for x in every_option_shapes(1100))
        assert "flash_backward" in jax.jit(with_every_option).lower(*shapes).compile().as_text()


@pytest.mark.parametrize("generation", FLASH_GENERATIONS)
def test_flash_attention_lowers_with_two_backward_kernels_when_long(generation):
    expected = FLASH_KERNELS - {"flash_backward"} | {"flash_backward_q", "flash_backward_kv"}
    assert kernel_names(lower_attention(generation, 2**17)) == expected


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("generation", GENERATIONS)
def test_the_softmaxes_lower(generation, causal):
    lowered = lower_softmaxes(generation, (2, 3, 100, 100), jnp.bfloat16, causal)
    assert kernel_names(lowered) == {"softmax", "softmax_backward"}


@pytest.mark.parametrize("generation", GENERATIONS)
def test_the_softmaxes_lower_for_rows_longer_than_a_block(generation):
    assert kernel_names(lower_softmaxes(generation, (9, 100_001), jnp.float32, causal=True)) == {
        "softmax_statistics",
        "softmax_normalise",
        "softmax_backward_statistics",
        "softmax_backward_finish",
    }


@pytest.mark.parametrize("generation", GENERATIONS)
def test_an_illegal_block_shape_is_refused(generation):
    x = jax.ShapeDtypeStruct((16, 256), jnp.float32)

    def kernel(source, target):
        target[...] = source[...]

    def lower_copy(columns):
        block = pl.BlockSpec((8, columns), lambda i, j: (i, j))
        options = {"grid": (2, 256 // columns), "in_specs": [block], "out_specs": block}
        return lower(tpu_mesh(generation), pallas_call(kernel, x, name="copy", **options), x)

    assert kernel_names(lower_copy(128)) == {"copy"}
    with pytest.raises(ValueError, match=ILLEGAL_BLOCK):
        lower_copy(64)


def test_one_of_our_kernels_is_refused_once_its_block_is_illegal(monkeypatch):
    monkeypatch.setattr("tpuframe.kernels.softmax.pallas.block_shape", lambda shape: (3, 128))
    with pytest.raises(ValueError, match=ILLEGAL_BLOCK):
        lower_softmaxes("v5e", (24, 128), jnp.float32, causal=False)
