"""One transformer layer: self attention, optional cross attention, and an MLP."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import jax
from flax import nnx

from tpuframe.layers import residual
from tpuframe.layers.attention import Attention, AttentionSubmodules
from tpuframe.layers.config import AttentionContext, LayerConfig
from tpuframe.layers.cores import SpecName, core_named
from tpuframe.layers.dropout import dropout, split_layer_key
from tpuframe.layers.kv_cache import Cursor, KeyValues
from tpuframe.layers.mlp import MLP, MLPSubmodules
from tpuframe.layers.norm import RMSNorm
from tpuframe.layers.spec import Buildable, ModuleSpec, build_module


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerLayerSubmodules:
    """A `post_` norm acts on a part's result, before that joins the stream."""

    input_layernorm: Buildable
    self_attention: Buildable
    post_self_attn_layernorm: Buildable | None = None
    pre_cross_attn_layernorm: Buildable | None = None
    cross_attention: Buildable | None = None
    post_cross_attn_layernorm: Buildable | None = None
    pre_mlp_layernorm: Buildable
    mlp: Buildable
    post_mlp_layernorm: Buildable | None = None


class LayerCache(NamedTuple):
    self_attention: KeyValues
    """Rows are hypotheses, those of one input together."""
    cross_attention: KeyValues | None
    """The memory's keys, or a prompt's. Rows are inputs; generation never changes it."""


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
        self.post_self_attn_layernorm = build(submodules.post_self_attn_layernorm)
        self.pre_cross_attn_layernorm = build(submodules.pre_cross_attn_layernorm)
        self.cross_attention = build(submodules.cross_attention)
        self.post_cross_attn_layernorm = build(submodules.post_cross_attn_layernorm)
        self.pre_mlp_layernorm = build(submodules.pre_mlp_layernorm)
        self.mlp = build(submodules.mlp)
        self.post_mlp_layernorm = build(submodules.post_mlp_layernorm)

    def __call__(
        self,
        x: jax.Array,
        context: AttentionContext | None = None,
        dropout_key: jax.Array | None = None,
    ) -> jax.Array:
        keys = split_layer_key(dropout_key, 6)
        update = self.self_attention(self.input_layernorm(x), context, keys[0])
        x = self._add(x, update, self.post_self_attn_layernorm, keys[1], context)
        if self.cross_attention is not None:
            update = self.cross_attention(self.pre_cross_attn_layernorm(x), context, keys[2])
            x = self._add(x, update, self.post_cross_attn_layernorm, keys[3], context)
        update = self._feed_forward(x, context, keys[4])
        return self._add(x, update, self.post_mlp_layernorm, keys[5], context)

    @property
    def reads_memory(self) -> bool:
        return self.cross_attention is not None or getattr(self.self_attention, "merged", False)

    def start_cache(self, context: AttentionContext, rows: int, length: int) -> LayerCache:
        own = self.self_attention.start_cache(context, rows, length)
        if self.cross_attention is not None:
            return LayerCache(own, self.cross_attention.start_cache(context, rows, length))
        fixed = self.self_attention.cached(context.memory) if self.reads_memory else None
        return LayerCache(own, fixed)

    def decode(
        self,
        x: jax.Array,
        context: AttentionContext,
        cache: LayerCache,
        position: jax.Array | Cursor,
    ) -> tuple[jax.Array, LayerCache]:
        """A decoder layer at one position; x is [batch, hypotheses, d_model]."""
        own, fixed = cache
        earlier = [fixed] if self.cross_attention is None and fixed is not None else []
        normed = self.input_layernorm(x)
        update, own = self.self_attention.decode(normed, context, own, position, *earlier)
        x = self._add(x, update, self.post_self_attn_layernorm)
        if self.cross_attention is not None:
            normed = self.pre_cross_attn_layernorm(x)
            update, _ = self.cross_attention.decode(normed, context, fixed, position)
            x = self._add(x, update, self.post_cross_attn_layernorm)
        x = self._add(x, self._feed_forward(x, context, None), self.post_mlp_layernorm)
        return x, LayerCache(own, fixed)

    def _feed_forward(
        self, x: jax.Array, context: AttentionContext | None, key: jax.Array | None
    ) -> jax.Array:
        if "context" in inspect.signature(self.mlp.__call__).parameters:
            return self.mlp(self.pre_mlp_layernorm(x), key, context=context or AttentionContext())
        return self.mlp(self.pre_mlp_layernorm(x), key)

    def _add(
        self,
        x: jax.Array,
        update: jax.Array,
        norm: Any = None,
        key: jax.Array | None = None,
        context: AttentionContext | None = None,
    ) -> jax.Array:
        update = residual.scattered(update)
        update = dropout(update if norm is None else norm(update), self.dropout_rate, key, context)
        return residual.pinned(x + update.astype(x.dtype))


def has_stock_decode(layer: Any) -> bool:
    """Whether no user's `decode`, a core's aside, takes part in decoding this layer."""
    if getattr(type(layer), "decode", None) is not TransformerLayer.decode:
        return False
    parts = (part for part in (layer.self_attention, layer.cross_attention) if part is not None)
    return all(getattr(type(part), "decode", None) is Attention.decode for part in parts)


def layer_spec(
    core: SpecName = "auto", *, cross_attention: bool = False, **self_attention: Any
) -> ModuleSpec:
    """A layer with T5's norms and MLP. Other arguments go to its self `Attention`."""
    parts = AttentionSubmodules(core_attention=core_named(core))
    submodules = TransformerLayerSubmodules(
        input_layernorm=RMSNorm,
        self_attention=ModuleSpec(Attention, {"causal": False} | self_attention, parts),
        pre_cross_attn_layernorm=RMSNorm if cross_attention else None,
        cross_attention=ModuleSpec(Attention, {"cross": True}, parts) if cross_attention else None,
        pre_mlp_layernorm=RMSNorm,
        mlp=ModuleSpec(MLP, submodules=MLPSubmodules()),
    )
    return ModuleSpec(TransformerLayer, submodules=submodules)
