"""A stack of layers with its relative position bias and final norm."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.layers.attention import AttentionContext
from tpuframe.layers.config import LayerConfig
from tpuframe.layers.dropout import dropout, split_key
from tpuframe.layers.layer import LayerCache
from tpuframe.layers.norm import RMSNorm
from tpuframe.layers.spec import Buildable, build_module

# The `checkpoint_name`s that each remat setting keeps for the backward pass.
_KEPT = {"minimal": ("dense", "attention_core"), "attention": ("attention_core",), "full": ()}


@dataclasses.dataclass(frozen=True)
class TransformerBlockSubmodules:
    """A spec for each layer, and one for the final norm."""

    layer_specs: Sequence[Buildable]
    layer_norm: Buildable = RMSNorm


class TransformerBlock(nnx.Module):
    """Every layer owns its weights, scanned or not, so one checkpoint fits both."""

    def __init__(
        self, config: LayerConfig, *, submodules: TransformerBlockSubmodules, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        init = nnx.initializers.variance_scaling(1.0, "fan_avg", "uniform")
        table = init(rngs.params(), (config.relative_buckets, config.num_heads), jnp.float32)
        self.relative_bias = nnx.Param(table, logical_axes=(None, None))
        self.layers = nnx.List([build_module(s, config, rngs=rngs) for s in submodules.layer_specs])
        self.final_layernorm = build_module(submodules.layer_norm, config, rngs=rngs)

    def __call__(
        self,
        x: jax.Array,
        segment_ids: jax.Array | None = None,
        memory: jax.Array | None = None,
        memory_segment_ids: jax.Array | None = None,
        dropout_key: jax.Array | None = None,
    ) -> jax.Array:
        """[batch, length, d_model] to the same. Dropout is on when there is a key."""
        execution, rate = self.config.execution, self.config.dropout_rate
        context = AttentionContext(segment_ids, self.relative_bias[...], memory, memory_segment_ids)
        first_key, last_key, *keys = split_key(dropout_key if rate else None, len(self.layers) + 2)
        x = dropout(x.astype(execution.dtype), rate, first_key)
        for _, run in itertools.groupby(zip(self.layers, keys, strict=True), _structure):
            x = self._run_alike(list(run), x, context)
        return dropout(self.final_layernorm(x), rate, last_key)

    def start_cache(self, memory: jax.Array, hypotheses: int, length: int) -> list[LayerCache]:
        """An empty cache for generating up to `length` tokens of `hypotheses` outputs an input."""
        context, rows = AttentionContext(memory=memory), memory.shape[0] * hypotheses
        return [layer.start_cache(context, rows, length) for layer in self.layers]

    def decode(
        self,
        x: jax.Array,
        memory_segment_ids: jax.Array,
        cache: Sequence[LayerCache],
        position: jax.Array,
    ) -> tuple[jax.Array, list[LayerCache]]:
        """The stack at one position; x is [batch, hypotheses, d_model]."""
        context = AttentionContext(None, self.relative_bias[...], None, memory_segment_ids)
        written = []
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, layer_cache = layer.decode(x, context, layer_cache, position)
            written.append(layer_cache)
        return self.final_layernorm(x), written

    def _run_alike(
        self, layers: list[tuple[Any, jax.Array | None]], x: jax.Array, context: AttentionContext
    ) -> jax.Array:
        """Runs consecutive layers of one structure, each with its dropout key."""
        execution = self.config.execution
        scan = execution.scan_layers and len(layers) > 1
        if execution.remat == "none" and not scan:
            for layer, key in layers:
                x = layer(x, context, key)
            return x

        graph = nnx.graphdef(layers[0][0])

        def call(x: jax.Array, context: AttentionContext, state: nnx.State, key: Any) -> jax.Array:
            return nnx.merge(graph, state)(x, context, key)

        apply: Callable[..., jax.Array] = call
        if execution.remat != "none":
            policy = jax.checkpoint_policies.save_only_these_names(*_KEPT[execution.remat])
            apply = jax.checkpoint(call, policy=policy, prevent_cse=not scan)
        inputs = [(nnx.state(layer), key) for layer, key in layers]
        if not scan:
            for state, key in inputs:
                x = apply(x, context, state, key)
            return x
        stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *inputs)
        return jax.lax.scan(lambda x, one: (apply(x, context, *one), None), x, stacked)[0]


def _structure(layer_and_key: tuple[Any, jax.Array | None]) -> object:
    graph, state = nnx.split(layer_and_key[0])
    return graph, [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(state)]
