"""One transformer layer: self attention, optional cross attention, and an MLP."""

import dataclasses
from typing import Any, NamedTuple

import jax
from flax import nnx

from tpuframe.layers.attention import AttentionContext, KeyValues
from tpuframe.layers.config import LayerConfig
from tpuframe.layers.dropout import dropout, split_key
from tpuframe.layers.spec import Buildable, build_module
from tpuframe.parallel.sharding import constrain


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerLayerSubmodules:
    input_layernorm: Buildable
    self_attention: Buildable
    pre_cross_attn_layernorm: Buildable | None = None
    cross_attention: Buildable | None = None
    pre_mlp_layernorm: Buildable
    mlp: Buildable


class LayerCache(NamedTuple):
    self_attention: KeyValues
    """Rows are hypotheses, those of one input together."""
    cross_attention: KeyValues
    """Rows are inputs; generation never changes it."""


class TransformerLayer(nnx.Module):
    """Each part reads a normalised copy of the stream and adds its result to it."""

    def __init__(
        self, config: LayerConfig, *, submodules: TransformerLayerSubmodules, rngs: nnx.Rngs
    ) -> None:
        def build(spec: Buildable | None) -> Any:
            return None if spec is None else build_module(spec, config, rngs=rngs)

        self.dropout_rate = config.dropout_rate
        self.input_layernorm = build(submodules.input_layernorm)
        self.self_attention = build(submodules.self_attention)
        self.pre_cross_attn_layernorm = build(submodules.pre_cross_attn_layernorm)
        self.cross_attention = build(submodules.cross_attention)
        self.pre_mlp_layernorm = build(submodules.pre_mlp_layernorm)
        self.mlp = build(submodules.mlp)

    def __call__(
        self,
        x: jax.Array,
        context: AttentionContext | None = None,
        dropout_key: jax.Array | None = None,
    ) -> jax.Array:
        keys = split_key(dropout_key, 6)
        x = self._add(x, self.self_attention(self.input_layernorm(x), context, keys[0]), keys[1])
        if self.cross_attention is not None:
            normed = self.pre_cross_attn_layernorm(x)
            x = self._add(x, self.cross_attention(normed, context, keys[2]), keys[3])
        return self._add(x, self.mlp(self.pre_mlp_layernorm(x), keys[4]), keys[5])

    def start_cache(self, context: AttentionContext, rows: int, length: int) -> LayerCache:
        return LayerCache(
            self.self_attention.start_cache(context, rows, length),
            self.cross_attention.start_cache(context, rows, length),
        )

    def decode(
        self, x: jax.Array, context: AttentionContext, cache: LayerCache, position: jax.Array
    ) -> tuple[jax.Array, LayerCache]:
        """A decoder layer at one position; x is [batch, hypotheses, d_model]."""
        normed = self.input_layernorm(x)
        update, written = self.self_attention.decode(normed, context, cache[0], position)
        x = self._add(x, update)
        normed = self.pre_cross_attn_layernorm(x)
        x = self._add(x, self.cross_attention.decode(normed, context, cache[1], position)[0])
        x = self._add(x, self.mlp(self.pre_mlp_layernorm(x), None))
        return x, LayerCache(written, cache.cross_attention)

    def _add(self, x: jax.Array, update: jax.Array, key: jax.Array | None = None) -> jax.Array:
        update = dropout(update, self.dropout_rate, key).astype(x.dtype)
        return constrain(x + update, "batch", None, None)
