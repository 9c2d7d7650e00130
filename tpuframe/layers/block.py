"""A stack of layers with its relative position bias and final norm."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from tpuframe.layers import kv_cache, residual, scan
from tpuframe.layers.attention import bias_table
from tpuframe.layers.config import AttentionContext, LayerConfig
from tpuframe.layers.dropout import dropout, split_key, with_a_mask_per_token, with_origins
from tpuframe.layers.kv_cache import Cursor
from tpuframe.layers.layer import LayerCache, has_stock_decode
from tpuframe.layers.norm import RMSNorm
from tpuframe.layers.positions import segment_positions
from tpuframe.layers.spec import Buildable, ModuleSpec, build_module
from tpuframe.parallel.sharding import whole_lengths


@dataclasses.dataclass(frozen=True)
class TransformerBlockSubmodules:
    """A spec for each layer, and one for the final norm."""

    layer_specs: Sequence[Buildable]
    layer_norm: Buildable = RMSNorm
    shared_bias: bool = True
    """Whether the stack has T5's table of relative position biases for its layers."""

    def with_submodule(self, path: str, replacement: Buildable) -> "TransformerBlockSubmodules":
        """A copy with one part replaced in every layer."""
        layers = (s if isinstance(s, ModuleSpec) else ModuleSpec(s) for s in self.layer_specs)
        replaced = [layer.with_submodule(path, replacement) for layer in layers]
        return dataclasses.replace(self, layer_specs=replaced)


class TransformerBlock(nnx.Module):
    """Every layer owns its weights, scanned or not, so one checkpoint fits both."""

    def __init__(
        self, config: LayerConfig, *, submodules: TransformerBlockSubmodules, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        self.relative_bias = bias_table(config, rngs) if submodules.shared_bias else None
        self.layers = nnx.List([build_module(s, config, rngs=rngs) for s in submodules.layer_specs])
        self.final_layernorm = build_module(submodules.layer_norm, config, rngs=rngs)

    def __call__(
        self,
        x: jax.Array,
        segment_ids: jax.Array | None = None,
        memory: jax.Array | None = None,
        memory_segment_ids: jax.Array | None = None,
        dropout_key: jax.Array | None = None,
        *,
        example_ids: jax.Array | None = None,
        return_hidden_states: bool = False,
    ) -> Any:
        """[batch, length, d_model] to the same. Dropout is on when there is a key.

        `return_hidden_states` adds a list: each layer's input, and then the output.
        """
        execution, rate = self.config.execution, self.config.dropout_rate
        context = self.context(x, segment_ids)._replace(
            memory=memory, memory_segment_ids=memory_segment_ids, example_ids=example_ids
        )
        context, layers = with_origins(context), list(self.layers)
        context = with_a_mask_per_token(context) if execution.dropout_per_token else context
        attentions = (getattr(layer, "self_attention", None) for layer in layers)
        drops = rate or any(getattr(attention, "dropout_rate", 0) for attention in attentions)
        first_key, last_key, *keys = split_key(dropout_key if drops else None, len(layers) + 2)
        x = dropout(x.astype(execution.dtype), rate, first_key, context)
        x = residual.pinned(x) if residual.is_split(x) else x
        *inputs, x = scan.run_layers(layers, execution, x, context, keys, return_hidden_states)
        x = dropout(self.final_layernorm(x), rate, last_key, context)
        x = residual.for_projection(residual.gathered(x))  # Once, for all that reads it.
        return (x, [*inputs, x]) if return_hidden_states else x

    def context(self, x: jax.Array, segment_ids: jax.Array | None) -> AttentionContext:
        """What self attention over x needs."""
        table = None if self.relative_bias is None else self.relative_bias[...]
        positions = segment_positions(segment_ids, x.shape[1])
        return AttentionContext(segment_ids, table, positions=positions)

    def scanned_layers(self) -> list[list[nnx.Module]]:
        """The groups of layers whose weights the trainer should keep stacked."""
        return scan.scanned_layers(list(self.layers)) if self.config.execution.scan_layers else []

    def start_cache(self, memory: jax.Array, hypotheses: int, length: int) -> list[LayerCache]:
        """An empty cache for generating up to `length` tokens of `hypotheses` outputs an input."""
        context, rows = AttentionContext(memory=memory), memory.shape[0] * hypotheses
        return [layer.start_cache(context, rows, length) for layer in self.layers]

    @whole_lengths()
    def decode(
        self,
        x: jax.Array,
        memory_segment_ids: jax.Array,
        cache: Sequence[LayerCache],
        position: jax.Array | Cursor,
    ) -> tuple[jax.Array, list[LayerCache]]:
        """The stack at one position; x is [batch, hypotheses, d_model]."""
        context = self.context(x, None)._replace(
            memory_segment_ids=memory_segment_ids, positions=None
        )
        cursor, written = kv_cache.as_cursor(position, len(x)), []
        x = x.astype(self.config.execution.dtype)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            if has_stock_decode(layer):
                x, layer_cache = layer.decode(x, context, layer_cache, cursor)
            else:
                x, layer_cache = _decode_by_input(layer, x, context, layer_cache, cursor)
            written.append(layer_cache)
        return self.final_layernorm(x), written


def _decode_by_input(
    layer: Any, x: jax.Array, context: AttentionContext, cache: LayerCache, cursor: Cursor
) -> tuple[jax.Array, LayerCache]:
    """A user's own `decode` takes a scalar position, so its layer sees one input at a time."""

    def one(x: jax.Array, fixed: Any, own: Any, position: jax.Array) -> tuple[jax.Array, Any]:
        narrowed = context._replace(memory_segment_ids=fixed[0])
        x, written = nnx.clone(layer).decode(x, narrowed, LayerCache(own, fixed[1]), position)
        return x, written[0]

    fixed = context.memory_segment_ids, cache[1]
    x, own = kv_cache.input_by_input(one, x, fixed, cache[0], cursor)
    return x, LayerCache(own, cache[1])
