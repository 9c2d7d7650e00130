"""Generation with a stack, after an encoder's output or after a prompt.

A stack with a part that cannot decode from a KV cache keeps its inputs instead, and runs its
forward pass over them at each step. That is slow, but the same function as in training.
"""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.layers import kv_cache
from tpuframe.layers.attention import decodes_as_it_trains
from tpuframe.layers.block import TransformerBlock
from tpuframe.layers.kv_cache import ByPosition, Cursor, KeyValues
from tpuframe.layers.layer import LayerCache, has_stock_decode

logger = logging.getLogger(__name__)

Memory = tuple[Any, jax.Array]
"""Each layer's fixed keys and values, or the source itself for `_replay`; and the segment ids."""
Cache = Any
"""A list of each layer's `KeyValues` or `ByPosition`, or the stack's inputs for `_replay`."""


def prefill(
    stack: TransformerBlock,
    source: jax.Array,
    segment_ids: jax.Array,
    hypotheses: int,
    length: int,
    is_prompt: bool = False,
) -> tuple[Memory, Cache]:
    """The memory of each input, and an empty cache for `length` tokens of each hypothesis.

    `source`, [batch, source length, width], is the encoder's output or the prompt's embeddings.
    """
    stack, rows = _eval_copy(stack), len(source) * hypotheses
    if (reason := _why_no_cache(stack, is_prompt)) is not None:
        _warn_of_replay(reason)
        inputs = jnp.zeros((rows, length, stack.config.d_model), stack.config.execution.dtype)
        return (source, segment_ids), inputs
    if is_prompt:
        x, context = source.astype(stack.config.execution.dtype), stack.context(source, segment_ids)
        caches = []
        for layer in stack.layers:
            prompt = layer.self_attention.cached(layer.input_layernorm(x), context.positions)
            caches.append(LayerCache(layer.start_cache(context, rows, length)[0], prompt))
            x = layer(x, context, None)
    else:
        caches = stack.start_cache(source, hypotheses, length)
    return ([cache[1] for cache in caches], segment_ids), _self_attention_caches(stack, caches)


def decode_next(
    stack: TransformerBlock,
    x: jax.Array,
    memory: Memory,
    cache: Cache,
    cursor: Cursor,
    is_prompt: bool = False,
) -> tuple[jax.Array, Cache]:
    """The stack's output for x, [batch, hypotheses, d_model], and the cache with x in it."""
    stack, (source, segment_ids) = _eval_copy(stack), memory
    if _why_no_cache(stack, is_prompt) is not None:
        return _replay(stack, x, source, segment_ids, cache, cursor, is_prompt)
    own = [part.cache if isinstance(part, ByPosition) else part for part in cache]
    x, caches = stack.decode(x, segment_ids, list(map(LayerCache, own, source)), cursor)
    return x, _self_attention_caches(stack, caches)


def _self_attention_caches(
    stack: TransformerBlock, caches: list[LayerCache]
) -> list[KeyValues | ByPosition]:
    return [
        cache[0] if has_stock_decode(layer) else ByPosition(cache[0])
        for layer, cache in zip(stack.layers, caches, strict=True)
    ]


def _replay(
    stack: TransformerBlock,
    x: jax.Array,
    source: jax.Array,
    source_ids: jax.Array,
    inputs: jax.Array,
    cursor: Cursor,
    is_prompt: bool,
) -> tuple[jax.Array, jax.Array]:
    """Decodes without a KV cache: adds x to `inputs`, [rows, length, d_model], and reruns all."""
    source, source_ids, at = (
        a.repeat(x.shape[1], 0) for a in (source, source_ids, cursor.position)
    )
    rows, newest = jnp.arange(len(inputs)), x.reshape(len(inputs), -1).astype(inputs.dtype)
    whole = inputs = kv_cache.reorder_beams(inputs, cursor).at[rows, at].set(newest)
    if is_prompt:
        starts = jnp.count_nonzero(source_ids, axis=1)
        whole = jnp.concatenate([source.astype(inputs.dtype), inputs], axis=1)
        place = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0)
        whole, at = jax.vmap(place)(whole, inputs, starts), starts + at
    segment_ids = (jnp.arange(whole.shape[1]) <= at[:, None]).astype(jnp.int32)
    memory = () if is_prompt else (source, source_ids)
    return stack(whole, segment_ids, *memory)[rows, at].reshape(x.shape), inputs


def _eval_copy(stack: TransformerBlock) -> TransformerBlock:
    """A copy in eval mode. Its modules may write to their state inside a compiled loop."""
    stack = nnx.clone(stack)
    stack.eval()
    return stack


def _why_no_cache(stack: TransformerBlock, is_prompt: bool) -> str | None:
    """Why a KV cache would not give the forward pass's results, or None if it would."""
    for layer in stack.layers:
        attentions = [getattr(layer, name, None) for name in ("self_attention", "cross_attention")]
        cores = [getattr(attention, "core_attention", None) for attention in attentions]
        # An MLP or a norm treats each position apart, unless it says otherwise.
        mixers = [x for _, x in nnx.iter_graph(layer) if getattr(type(x), "decode", True) is None]
        for part in (layer, *attentions, *cores, *mixers):
            if part is not None and not decodes_as_it_trains(part):
                return f"{type(part).__name__} has no `decode` to match its `__call__`"
        if not getattr(attentions[0], "causal", True):
            raise ValueError("a decoder's self attention must be causal; give it causal=True.")
        if is_prompt and not has_stock_decode(layer):
            return "a layer's or an attention's own `decode` cannot read a prompt"
    return None


@functools.cache
def _warn_of_replay(reason: str) -> None:
    logger.warning(
        "generating without a KV cache, which is slow: %s. A core that computes plain attention "
        "can set `decode = AttentionCore.decode`",
        reason,
    )
