"""Multi-head attention as T5 has it: no biases, and no scaling of the scores."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.kernels.relative_bias import dense_bias
from tpuframe.layers.config import LayerConfig
from tpuframe.layers.cores import AttentionCore
from tpuframe.layers.dense import Dense
from tpuframe.layers.spec import Buildable, build_module
from tpuframe.parallel.sharding import constrain


class AttentionContext(NamedTuple):
    """What all layers of a stack attend with. Segment 0 is padding."""

    segment_ids: jax.Array | None = None
    relative_bias: jax.Array | None = None
    """The learned table, [buckets, heads]."""
    memory: jax.Array | None = None
    """What cross attention reads: the encoder's output."""
    memory_segment_ids: jax.Array | None = None


class KeyValues(NamedTuple):
    """Cached for generation, each [rows, heads, length, head_dim]."""

    keys: jax.Array
    values: jax.Array


@dataclasses.dataclass(frozen=True)
class AttentionSubmodules:
    linear_q: Buildable = Dense
    linear_k: Buildable = Dense
    linear_v: Buildable = Dense
    core_attention: Buildable = AttentionCore
    linear_proj: Buildable = Dense


class Attention(nnx.Module):
    """Self attention, or with `cross` attention to the context's memory."""

    def __init__(
        self,
        config: LayerConfig,
        *,
        submodules: AttentionSubmodules | None = None,
        causal: bool = False,
        cross: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        parts = submodules or AttentionSubmodules()
        self.config, self.causal, self.cross = config, causal, cross
        width = config.num_heads * config.d_kv

        def linear(spec: Buildable, variance: float = 1.0, inward: bool = True) -> Dense:
            sizes = (config.d_model, width) if inward else (width, config.d_model)
            axes = ("embed", "heads") if inward else ("heads", "embed")
            init = nnx.initializers.variance_scaling(variance, "fan_in", "normal")
            return build_module(
                spec, config, *sizes, logical_axes=axes, kernel_init=init, rngs=rngs
            )

        # T5 folds the usual 1 / sqrt(d_kv) into the queries' initial weights.
        self.linear_q = linear(parts.linear_q, variance=1 / config.d_kv)
        self.linear_k = linear(parts.linear_k)
        self.linear_v = linear(parts.linear_v)
        self.core_attention = build_module(parts.core_attention, config, rngs=rngs)
        self.linear_proj = linear(parts.linear_proj, inward=False)

    def __call__(
        self,
        x: jax.Array,
        context: AttentionContext | None = None,
        dropout_key: jax.Array | None = None,
    ) -> jax.Array:
        context = context or AttentionContext()
        source = self._memory(context) if self.cross else x
        q_ids = context.segment_ids
        kv_ids = context.memory_segment_ids if self.cross else q_ids
        if (q_ids is None) != (kv_ids is None):
            q_ids = jnp.ones(x.shape[:2], jnp.int32) if q_ids is None else q_ids
            kv_ids = jnp.ones(source.shape[:2], jnp.int32) if kv_ids is None else kv_ids
        q = self._heads(self.linear_q, x)
        k, v = self._heads(self.linear_k, source), self._heads(self.linear_v, source)
        with jax.named_scope("attention_core"):
            output = self.core_attention(
                q,
                k,
                v,
                relative_bias=None if self.cross else context.relative_bias,
                causal=self.causal,
                max_distance=self.config.relative_max_distance,
                dropout_rate=0.0 if dropout_key is None else self.config.dropout_rate,
                dropout_key=dropout_key,
                q_segment_ids=q_ids,
                kv_segment_ids=kv_ids,
            )
        return self._merge_heads(output, x.shape)

    def start_cache(self, context: AttentionContext, rows: int, length: int) -> KeyValues:
        """The memory's keys and values, or for self attention room for `length` of them."""
        if self.cross:
            return self._key_values(self._memory(context))
        shape = (rows, self.config.num_heads, length, self.config.d_kv)
        empty = constrain(
            jnp.zeros(shape, self.config.execution.dtype), "batch", "heads", None, None
        )
        return KeyValues(empty, empty)

    def decode(
        self, x: jax.Array, context: AttentionContext, cache: KeyValues, position: jax.Array
    ) -> tuple[jax.Array, KeyValues]:
        """Attends from one position of each hypothesis; x is [batch, hypotheses, d_model]."""
        if not hasattr(self.core_attention, "decode"):
            raise TypeError(
                f"{type(self.core_attention).__name__} cannot generate: give it a `decode` method, "
                "or subclass AttentionCore to inherit plain attention for it."
            )
        length, bias = cache.keys.shape[2], None
        if self.cross:
            # An input's hypotheses share its memory, so they act as the queries of one row.
            queries, ids = x, context.memory_segment_ids
            visible = jnp.ones((), bool) if ids is None else (ids != 0)[:, None, None, :]
        else:
            queries = x.reshape(-1, 1, x.shape[-1])
            write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=position, axis=2)
            cache = jax.tree.map(write, cache, self._key_values(queries))
            visible = jnp.arange(length) <= position
            if context.relative_bias is not None:
                bias = dense_bias(
                    context.relative_bias,
                    1,
                    length,
                    bidirectional=False,
                    max_distance=self.config.relative_max_distance,
                    q_offset=position,
                )
        q = self._heads(self.linear_q, queries)
        output = self.core_attention.decode(q, cache.keys, cache.values, bias, visible)
        return self._merge_heads(output, x.shape), cache

    @jax.named_scope("attention_projection")
    def _heads(self, linear: Dense, x: jax.Array) -> jax.Array:
        projected = constrain(linear(x), "batch", None, "heads")
        return projected.reshape(*x.shape[:2], self.config.num_heads, self.config.d_kv)

    @jax.named_scope("attention_projection")
    def _merge_heads(self, output: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.linear_proj(output.reshape(*shape[:2], -1))

    def _key_values(self, x: jax.Array) -> KeyValues:
        keys, values = self._heads(self.linear_k, x), self._heads(self.linear_v, x)
        return KeyValues(keys.swapaxes(1, 2), values.swapaxes(1, 2))

    @staticmethod
    def _memory(context: AttentionContext) -> jax.Array:
        if context.memory is None:
            raise ValueError(
                "cross attention needs the encoder's output: pass AttentionContext(memory=...)."
            )
        return context.memory
