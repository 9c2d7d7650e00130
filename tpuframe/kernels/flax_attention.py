"""Flash attention as the `attention_fn` of Flax's own attention layers."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from tpuframe.kernels.attention import repeat_heads
from tpuframe.kernels.dispatch import Implementation
from tpuframe.kernels.flash import flash_attention


def flax_attention_fn(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    is_causal: bool = False,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Flax's `dot_product_attention`, for Linen and NNX, on [batch..., length, heads, head_dim].

    Scores are scaled by `head_dim ** -0.5`. Dropout drops the same keys for all queries of a head,
    and matmuls are exact for the operands' type whatever `precision` says. What the kernel cannot
    do raises a ValueError.
    """
    if bias is not None:
        raise ValueError("flax_attention_fn takes no dense bias; use Flax's own attention_fn")
    if module is not None:
        raise ValueError("flax_attention_fn never holds the attention weights; drop sow_weights")
    rate = 0.0 if deterministic else dropout_rate
    if rate and not broadcast_dropout:
        raise ValueError("flax_attention_fn shares its dropout mask; set broadcast_dropout=True")
    *batch, q_length, heads, head_dim = query.shape
    k_length, dtype = key.shape[-3], dtype or jnp.result_type(query, key, value)
    q, k, v = (x.astype(dtype).reshape(-1, *x.shape[-3:]) for x in (query, key, value))
    if is_causal and (mask is not None or q_length != k_length):
        past = jnp.tri(q_length, k_length, dtype=bool)  # Flax lines up the first query and key.
        mask, is_causal = past if mask is None else jnp.logical_and(mask, past), False
    if mask is not None:
        mask = jnp.array(mask, bool, ndmin=query.ndim)
        if math.prod(mask.shape[:-3]) > 1:
            mask = jnp.broadcast_to(mask, (*batch, *mask.shape[-3:]))
        mask = mask.reshape(-1, *mask.shape[-3:])

    out = flash_attention(
        *(q, k, v),
        causal=is_causal,
        dropout_rate=rate,
        dropout_key=dropout_rng,
        scale=head_dim**-0.5,
        implementation=implementation,
        mask=mask,
    )
    if mask is not None:  # In Flax, a query that sees no key weighs all alike.
        sees = mask.any(-1, keepdims=True).swapaxes(1, 2)
        out = jnp.where(sees, out, repeat_heads(v.mean(1, keepdims=True), heads))
    return out.reshape(*batch, *out.shape[1:])
