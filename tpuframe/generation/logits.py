"""From a step's logits to candidates: penalties as transformers defines them, top-k and top-p."""

import jax
import jax.numpy as jnp

from tpuframe.generation.decoding import SearchValues

_BLOCK = 128


def penalised(
    scores: jax.Array,
    history: jax.Array,
    count: jax.Array,
    position: jax.Array,
    values: SearchValues,
    stop_ids: tuple[int, ...],
) -> jax.Array:
    """One hypothesis's scores, float32[vocabulary], after the penalties that `values` sets.

    `history` is padded. Its first `count` ids are real: a prefix, then `position` generated ids.
    """
    # A write to an index past the end is dropped, which is how the padding is skipped.
    out_of_range, indices = len(scores), jnp.arange(len(history))
    if (penalty := values.repetition_penalty) is not None:
        seen = scores[history]
        seen = jnp.where(seen < 0, seen * penalty, seen / penalty)
        scores = scores.at[jnp.where(indices < count, history, out_of_range)].set(seen, mode="drop")
    if (size := values.no_repeat_ngram_size) is not None:
        # Ban each id that once came after the same `size - 1` ids as the history now ends with.
        def match_further(back: jax.Array, matches: jax.Array) -> jax.Array:
            return matches & (jnp.roll(history, back) == history[count - back])

        may_repeat = (size > 0) & (indices >= size - 1) & (indices < count)
        repeats = jax.lax.fori_loop(1, jnp.minimum(size, len(history)), match_further, may_repeat)
        scores = scores.at[jnp.where(repeats, history, out_of_range)].set(-jnp.inf, mode="drop")
    if values.min_new_tokens is not None:
        too_soon = jnp.where(position < values.min_new_tokens, -jnp.inf, 0)
        scores = scores.at[jnp.array(stop_ids)].add(too_soon)
    return scores


def sample(logits: jax.Array, key: jax.Array, values: SearchValues, k: int | None) -> jax.Array:
    """An id for one row of logits. Temperature applies first, then top-k, then top-p."""
    assert values.temperature is not None
    scores = (logits - logits.max()) / values.temperature
    ids = jnp.arange(len(scores))
    if k:
        scores, ids = top_k(scores, min(k, len(scores)))
    if (top_p := values.top_p) is not None:
        # Rounded probabilities may reach 1 before the last id, which a top-p of 1 must keep.
        is_kept = _in_nucleus(jax.nn.softmax(scores), top_p) | (top_p == 1)
        scores = jnp.where(is_kept, scores, -jnp.inf)
    return ids[jax.random.categorical(key, scores)]


def argmax(scores: jax.Array) -> jax.Array:
    """The best id of one row. A CPU finds it three times as fast by way of `top_k`'s blocks."""
    return jax.lax.platform_dependent(
        scores,
        cpu=lambda row: top_k(row, 1)[1][0],
        default=lambda row: jnp.argmax(row).astype(jnp.int32),
    )


def top_k(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """`jax.lax.top_k` of one row. The k best lie in the k blocks with the highest maxima."""
    if len(scores) <= 4 * k * _BLOCK:
        values, indices = jax.lax.top_k(scores, k)
        return values, indices
    blocks = _in_blocks(scores)
    # In their own order, so that a tie still goes to the lower id.
    chosen = jnp.sort(jax.lax.top_k(blocks.max(axis=1), k)[1])
    values, indices = jax.lax.top_k(blocks[chosen].ravel(), k)
    return values, chosen[indices // _BLOCK] * _BLOCK + indices % _BLOCK


def log_sum_exp(scores: jax.Array) -> jax.Array:
    """`jax.nn.logsumexp` of one row. It shares the blocks' maxima with `top_k`, to save a pass."""
    maxima = _in_blocks(scores).max(axis=1)
    highest = jnp.maximum(maxima, jnp.finfo(maxima.dtype).min).max()  # -inf - -inf would be NaN.
    return highest + jnp.log(jnp.exp(scores - highest).sum())


def _in_blocks(scores: jax.Array) -> jax.Array:
    padded = jnp.pad(scores, (0, -len(scores) % _BLOCK), constant_values=-jnp.inf)
    return padded.reshape(-1, _BLOCK)


def _in_nucleus(probs: jax.Array, top_p: jax.Array) -> jax.Array:
    """bool[vocabulary]: the smallest set of most likely ids whose probabilities sum to `top_p`.

    A binary search for the lowest probability in that set avoids sorting the vocabulary. It runs
    over the 30 bits of a float from 0 to 1, since such floats are ordered as their bits are.
    """
    bits = jax.lax.bitcast_convert_type(probs, jnp.int32)

    def try_next_bit(step: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << (29 - step))
        return jnp.where(jnp.where(bits >= higher, probs, 0).sum() >= top_p, higher, threshold)

    threshold = jax.lax.fori_loop(0, 30, try_next_bit, jnp.zeros((), jnp.int32))
    above, ties = bits > threshold, bits == threshold
    needed = (top_p - jnp.where(above, probs, 0).sum()) / jnp.where(ties, probs, 0).max()
    return above | (ties & (ties.cumsum() - 1 < needed))
