"""Each head's loss, and the figures that judge its ranking."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def example_losses(head: str, logits: jax.Array, labels: jax.Array) -> jax.Array:
    if head == "binary":
        return optax.sigmoid_binary_cross_entropy(logits[:, 0], labels)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def label_ranks(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Each label's place among all items, from 1. A tie or a NaN counts against it."""
    own = jnp.take_along_axis(logits, labels[:, None], axis=1)
    return jnp.sum(~(logits < own), axis=1)


def area_under_roc(scores: np.ndarray, labels: np.ndarray) -> float:
    """The chance that a positive outscores a negative, with ties counting half."""
    negatives, positives = np.sort(scores[labels == 0]), scores[labels == 1]
    below = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))
    return float(below / (2 * len(positives) * len(negatives)))
