"""Attention cores: from queries, keys and values to the output. They have no parameters."""

import importlib
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from tpuframe import kernels
from tpuframe.errors import ConfigError
from tpuframe.kernels import attention
from tpuframe.kernels.dispatch import flash_is_preferred, target_chip
from tpuframe.kernels.relative_bias import dense_bias
from tpuframe.layers.config import LayerConfig
from tpuframe.parallel.chips import Chip
from tpuframe.parallel.sharding import length_shards

SpecName = Literal["auto", "local", "fused_softmax", "flash"]


class AttentionCore(nnx.Module):
    """Attention in plain XLA, and the base of other cores.

    q, k and v are [batch, length, heads, head_dim]; the options are `kernels.flash_attention`'s.
    On a mesh with a `context` axis, this core and the flash one pass the keys round a ring.
    """

    def __init__(self, config: LayerConfig, *, rngs: nnx.Rngs | None = None) -> None:
        self.config = config

    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
        if _takes_ring(options):
            return kernels.ring_attention(q, k, v, implementation="xla", **options)
        results = attention.xla_attention(q, k, v, **options)
        return jax.tree.map(lambda x: checkpoint_name(x, "attention_core"), results)

    def decode(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        bias: jax.Array | None,
        visible: jax.Array,
        soft_cap: float | None = None,
    ) -> jax.Array:
        """One step of generation, too small for a kernel to help.

        k and v are cached as [batch, heads, k, head_dim]; `bias` and `visible` broadcast to
        [batch, heads, q, k].
        """
        precision = attention.matmul_precision(q.dtype)
        scores = jnp.einsum(
            "bqhd,bhkd->bhqk", q, k, precision=precision, preferred_element_type=jnp.float32
        )
        scores = _capped(scores if bias is None else scores + bias, soft_cap)
        weights = jax.nn.softmax(scores, where=visible)
        return jnp.einsum("bhqk,bhkd->bqhd", weights.astype(v.dtype), v, precision=precision)


class FlashCore(AttentionCore):
    """The Pallas flash kernel: compiled on a TPU, interpreted elsewhere."""

    decode = AttentionCore.decode

    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
        attend = kernels.ring_attention if _takes_ring(options) else kernels.flash_attention
        return attend(q, k, v, implementation="pallas", **options)


class FusedSoftmaxCore(AttentionCore):
    """Two XLA matmuls around a Pallas softmax."""

    decode = AttentionCore.decode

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
        **others: Any,
    ) -> jax.Array:
        if others:
            lacked = " or ".join(others)
            raise ValueError(f"FusedSoftmaxCore takes no {lacked}; use the local or flash core.")
        k, v = attention.repeat_heads(k, q.shape[2]), attention.repeat_heads(v, q.shape[2])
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


def fastest_spec(chip: Chip | None) -> SpecName:
    """What `auto` means on a chip; None is a CPU or a GPU."""
    return "flash" if flash_is_preferred(chip) else "local"


def core_named(name: SpecName) -> type[AttentionCore]:
    """The core for a `model.spec` word."""
    name = fastest_spec(target_chip()) if name == "auto" else name
    cores = {"local": AttentionCore, "flash": FlashCore, "fused_softmax": FusedSoftmaxCore}
    if name not in cores:
        message = f"expected auto, local, fused_softmax or flash, got {name!r}."
        raise ConfigError([("spec", message)])
    if name != "local":  # A broken Pallas should fail here, not in the middle of a step.
        importlib.import_module("jax.experimental.pallas.tpu")
    return cores[name]


def _takes_ring(options: dict[str, Any]) -> bool:
    """Whether the rows are split over devices. A dense mask needs all keys beside each query."""
    return length_shards() > 1 and "mask" not in options


def _capped(scores: jax.Array, cap: float | None) -> jax.Array:
    return scores if cap is None else cap * jnp.tanh(scores / cap)
