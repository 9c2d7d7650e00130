"""Decides, inside the compiled step, whether a gradient is far larger than the recent ones.

The recent norms are part of the training state, so the host never waits for the answer, and a
resumed run makes the same decisions as an unbroken one.
"""

import jax
import jax.numpy as jnp

from tpuframe.training.weights import Arrays

SPIKES = "spikes"
"""The key of the history in the state. Only a run with `train.skip_spikes` has it."""

WINDOW = 64
MIN_HISTORY = 8
# However steady the norms have been, one that is less than this multiple of their mean is normal.
MIN_RATIO = 2.0


def empty_history() -> Arrays:
    return {
        "norms": jnp.zeros(WINDOW, jnp.float32),  # Newest first. Zeros are the unused places.
        "skipped": jnp.zeros((), jnp.int32),
    }


def detect_spike(
    history: Arrays, grad_norm: jax.Array, is_finite: jax.Array, sigmas: float
) -> tuple[jax.Array, Arrays]:
    """Whether this step is a spike, and the history for the next one."""
    norms = history["norms"]
    is_used = norms > 0
    mean, deviation = jnp.mean(norms, where=is_used), jnp.std(norms, where=is_used)
    limit = jnp.maximum(mean + sigmas * deviation, MIN_RATIO * mean)
    is_spike = is_finite & (is_used.sum() >= MIN_HISTORY) & (grad_norm > limit)
    # A spike is remembered as the limit. At its own size it would hide the next one, and if it were
    # left out, a lasting rise of the norms would be skipped for ever.
    newest = jnp.where(is_spike, limit, grad_norm).astype(norms.dtype)
    shifted = jnp.concatenate([newest[None], norms[:-1]])
    return is_spike, {
        "norms": jnp.where(is_finite & (grad_norm > 0), shifted, norms),
        "skipped": history["skipped"] + is_spike,
    }
