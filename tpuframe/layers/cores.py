"""Attention cores: from queries, keys and values to the output. They have no parameters."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from tpuframe import kernels
from tpuframe.kernels import attention
from tpuframe.kernels.relative_bias import dense_bias
from tpuframe.layers.config import LayerConfig


def import_pallas() -> None:
    """Makes a broken Pallas fail where a fused spec is built, not in the middle of a step."""
    importlib.import_module("jax.experimental.pallas.tpu")


class AttentionCore(nnx.Module):
    """Attention in plain XLA, and the base of other cores.

    q, k and v are [batch, length, heads, head_dim]; the options are `kernels.flash_attention`'s.
    """

    def __init__(self, config: LayerConfig, *, rngs: nnx.Rngs | None = None) -> None:
        self.config = config

    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
        return checkpoint_name(attention.xla_attention(q, k, v, **options), "attention_core")

    def decode(
        self, q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None, visible: jax.Array
    ) -> jax.Array:
        """One step of generation, too small for a kernel to help.

        k and v are cached as [batch, heads, k, head_dim]; `bias` and `visible` broadcast to
        [batch, heads, q, k].
        """
        precision = attention.matmul_precision(q.dtype)
        scores = jnp.einsum(
            "bqhd,bhkd->bhqk", q, k, precision=precision, preferred_element_type=jnp.float32
        )
        weights = jax.nn.softmax(scores if bias is None else scores + bias, where=visible)
        return jnp.einsum("bhqk,bhkd->bqhd", weights.astype(v.dtype), v, precision=precision)


class FlashCore(AttentionCore):
    """The Pallas flash kernel: compiled on a TPU, interpreted elsewhere."""

    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
        return kernels.flash_attention(q, k, v, implementation="pallas", **options)


class FusedSoftmaxCore(AttentionCore):
    """Two XLA matmuls around a Pallas softmax."""

    def __call__(  # type: ignore[override]
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        *,
        relative_bias: jax.Array | None = None,
        causal: bool = False,
        max_distance: int = 128,
        dropout_rate: float = 0.0,
        dropout_key: jax.Array | None = None,
        q_segment_ids: jax.Array | None = None,
        kv_segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        precision = attention.matmul_precision(q.dtype)
        scores = jnp.einsum(
            "bqhd,bkhd->bhqk", q, k, precision=precision, preferred_element_type=jnp.float32
        )
        lengths = q.shape[1], k.shape[1]
        if relative_bias is not None:
            offset = attention.query_offset(*lengths, causal)
            scores += dense_bias(
                relative_bias,
                *lengths,
                bidirectional=not causal,
                max_distance=max_distance,
                q_offset=offset,
            )
        if q_segment_ids is not None or kv_segment_ids is not None:
            seen = attention.visible(*lengths, causal, q_segment_ids, kv_segment_ids)
            hidden = jnp.logical_not(seen)  # type: ignore[arg-type]
            weights = kernels.scaled_masked_softmax(scores, hidden, 1.0, implementation="pallas")
        elif causal:
            weights = kernels.scaled_aligned_causal_masked_softmax(
                scores, 1.0, implementation="pallas"
            )
        else:
            weights = kernels.scaled_softmax(scores, 1.0, implementation="pallas")
        values = attention.drop_values(v, dropout_rate, dropout_key)
        output = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), values, precision=precision)
        return checkpoint_name(output, "attention_core")
