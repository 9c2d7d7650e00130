"""Cross entropy with z-loss and label smoothing, for each target token."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp


class TokenLosses(NamedTuple):
    """Each is [batch, length]."""

    objective: jax.Array
    """What training minimises: smoothed cross entropy plus z-loss."""
    cross_entropy: jax.Array
    """Minus the log-probability of the target."""


def token_losses(
    logits: jax.Array, targets: jax.Array, z_loss: float = 0.0, label_smoothing: float = 0.0
) -> TokenLosses:
    """For [batch, length, vocabulary] logits and [batch, length] target ids."""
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
    return TokenLosses(objective, cross_entropy)
