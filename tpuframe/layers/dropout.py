"""Dropout from an explicit key, so that it survives scan, remat and a change of mesh.

A mask is a hash of the key and of the example that each token belongs to. Unless the context
numbers its examples, a row counts as one example.
"""

import jax
import jax.numpy as jnp

from tpuframe.kernels.attention import TokenOrigins
from tpuframe.kernels.fusion import unfused_on_cpu
from tpuframe.kernels.hashing import keep_mask, random_bits
from tpuframe.layers.config import AttentionContext
from tpuframe.layers.scan import unstack

# Odd, so that the numbers of different examples' tokens seldom meet when they overflow.
_TOKEN_STRIDE = 65537


def dropout(
    x: jax.Array, rate: float, key: jax.Array | None, context: AttentionContext | None = None
) -> jax.Array:
    """Drops features of [batch, length, features]. As in T5, an example's tokens share one mask."""
    if key is None or rate == 0:
        return x
    origins = None if context is None else with_origins(context).origins
    examples = jnp.arange(len(x))[:, None] if origins is None else origins.examples
    keep = keep_mask(key, rate, examples[..., None], jnp.arange(x.shape[2]))
    return jnp.where(keep, x / (1 - rate), 0)


def with_origins(context: AttentionContext) -> AttentionContext:
    """Fills in `origins` and `memory_origins`, if the context numbers its examples."""
    ids = context.example_ids
    return context._replace(
        origins=_origins(context.segment_ids, ids, context.origins),
        memory_origins=_origins(context.memory_segment_ids, ids, context.memory_origins),
    )


def with_a_mask_per_token(context: AttentionContext) -> AttentionContext:
    """Numbers each token as an example of its own. Masks still do not depend on the packing."""
    if (origins := context.origins) is None:
        return context
    tokens = origins.examples * _TOKEN_STRIDE + origins.positions
    return context._replace(origins=origins._replace(examples=tokens))


def _origins(
    segment_ids: jax.Array | None, example_ids: jax.Array | None, known: TokenOrigins | None
) -> TokenOrigins | None:
    if segment_ids is None or example_ids is None:
        return None
    # A user's layer may have replaced the segments, as when it pools the sequence.
    if known is not None and known.examples.shape == segment_ids.shape:
        return known
    # A row has few segments, so this selects among them all: a TPU is slow to gather.
    length = segment_ids.shape[1]
    index, segments = jnp.arange(length), jnp.arange(1, example_ids.shape[1] + 1)
    belongs = segment_ids[:, None, :] == segments[:, None]  # [batch, segments, length]
    starts = jnp.where(belongs, index, length).min(2, keepdims=True)
    return TokenOrigins(
        examples=jnp.where(belongs, example_ids[..., None], 0).sum(1),
        positions=jnp.where(belongs, index - starts, 0).sum(1),
    )


def split_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    """`count` independent keys, or as many Nones when dropout is off."""
    return [None] * count if key is None else [*unstack(jax.random.split(key, count))]


def split_layer_key(key: jax.Array | None, count: int) -> list[jax.Array | None]:
    """As `split_key`, but by the masks' hash, which is cheap enough to repeat in every layer."""
    if key is None:
        return [None] * count
    words = jax.random.key_data(key).size
    data = unfused_on_cpu(random_bits(key, jnp.arange(count * words).reshape(count, words)))
    return [*jnp.unstack(jax.random.wrap_key_data(data, impl=jax.random.key_impl(key)))]
