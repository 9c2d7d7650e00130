"""Each form of ring attention, forward and backward, lowered for the chips that have the kernel."""

import jax
import jax.numpy as jnp
import pytest

from tests.lowering.support import FLASH_GENERATIONS, kernel_names, lower, tpu_mesh
from tpuframe.kernels import ring_attention

LONG = 4 * 2048
FORMS = {
    "encoder": (LONG, LONG, True, {}),
    "decoder": (LONG - 3, LONG - 3, True, {"causal": True, "soft_cap": 50.0}),
    "window": (LONG, LONG, False, {"window": (255, 256), "return_logsumexp": True}),
    "long targets": (LONG // 2, LONG, False, {}),
    "short targets": (114, LONG, False, {}),
    "few keys": (114, 114, True, {"causal": True}),
}


def cases():
    """Three of them in every run, and the rest only when all tests run."""
    usual = [("v4", "encoder"), ("v5e", "decoder"), ("v6e", "window")]
    for generation in FLASH_GENERATIONS:
        for form in FORMS:
            is_usual = (generation, form) in usual
            yield pytest.param(generation, form, marks=() if is_usual else pytest.mark.exhaustive)


@pytest.mark.slow
@pytest.mark.parametrize(("generation", "form"), list(cases()))
def test_the_ring_lowers(generation, form):
    q_length, k_length, has_bias, options = FORMS[form]

    def total(q, k, table):
        results = ring_attention(q, k, k, table if has_bias else None, **options)
        return sum(x.astype(jnp.float32).sum() for x in jax.tree.leaves(results))

    q, k = (jax.ShapeDtypeStruct((1, n, 1, 64), jnp.bfloat16) for n in (q_length, k_length))
    table = jax.ShapeDtypeStruct((32, 1), jnp.float32)
    lowered = lower(tpu_mesh(generation, context=4), jax.grad(total, (0, 1, 2)), q, k, table)
    assert {"flash_forward", "flash_backward"} <= kernel_names(lowered)
