"""Cross entropy with z-loss and label smoothing, summed over the real target tokens."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp


class LossSums(NamedTuple):
    objective: jax.Array
    """What training minimises: smoothed cross entropy plus z-loss."""
    cross_entropy: jax.Array


def loss_sums(
    logits: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
) -> LossSums:
    vocab_size = logits.shape[-1]
    log_z = jax.nn.logsumexp(logits, axis=-1)
    # A select fuses with the other passes over the logits; a gather's gradient is a scatter.
    is_target = targets[..., None] == jnp.arange(vocab_size)
    target_logit = jnp.where(is_target, logits, 0).sum(-1)
    objective = cross_entropy = log_z - target_logit
    if label_smoothing:
        # As in T5X: the rest is spread over the other ids, and a perfect model scores zero.
        high, low = 1 - label_smoothing, label_smoothing / (vocab_size - 1)
        entropy = -(high * math.log(high) + label_smoothing * math.log(low))
        objective = log_z - (high - low) * target_logit - low * logits.sum(-1) - entropy
    if z_loss:
        objective += z_loss * jnp.square(log_z)
    return LossSums(jnp.sum(objective * weights), jnp.sum(cross_entropy * weights))


def chunk_count(asked: int, vocab_size: int) -> int:
    """By default a large vocabulary gets pieces whose logits are the size of T5's whole ones."""
    return -(-vocab_size // 2**15) if asked == 1 and vocab_size > 2**16 else asked


def in_chunks(sums_of: Callable[..., LossSums], chunks: int, *arrays: jax.Array) -> LossSums:
    """`sums_of(*arrays)` over pieces of the length axis, so that only one piece's logits exist.

    The arrays are padded with zeros, so one of them must be the weights.
    """
    length = arrays[0].shape[1]
    piece = -(-length // chunks)
    chunks = -(-length // piece)
    if chunks == 1:
        return sums_of(*arrays)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, chunks * piece - length)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(x.shape[0], chunks, piece, *x.shape[2:]).swapaxes(0, 1)

    recomputed = jax.checkpoint(lambda pieces: sums_of(*pieces), prevent_cse=False)
    return jax.tree.map(jnp.sum, jax.lax.map(recomputed, [split(x) for x in arrays]))
