"""Likelihoods of given outputs, and encoder outputs, for any number of inputs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpuframe.generation.batching import (
    FIRST_BUCKET,
    Ids,
    Runner,
    batches,
    bucket,
    for_host,
    padded,
)
from tpuframe.generation.decoding import Cache, Generative
from tpuframe.layers.kv_cache import as_cursor

_CHOICES_AT_ONCE = 16
# Logits are computed for this many positions of each row at a time, to save memory.
_CHUNK_LENGTH = 16


def target_log_probs(
    model: Any,
    pairs: Sequence[tuple[Ids, Ids]],
    batch_size: int,
    compiler_options: Mapping[str, Any] | None = None,
    shortest: int = FIRST_BUCKET,
) -> np.ndarray:
    """The log-probability of the target of each (input, target) pair.

    Both are padded to at least `shortest`, which must be a multiple of 16.
    """
    runner, results = Runner(model, compiler_options), np.zeros(len(pairs))
    rows = runner.rows(len(pairs), batch_size)
    for indices in batches([(bucket(len(x)), len(y)) for x, y in pairs], rows):
        sides = ([pairs[i][side] for i in indices] for side in (0, 1))
        inputs, targets = (padded(side, rows, shortest=shortest) for side in sides)
        sums = np.asarray(runner(_force_targets, None, *inputs, *targets))
        results[indices] = sums[: len(indices)]
    return results


def choice_log_probs(
    model: Generative,
    inputs: Sequence[Ids],
    choices: Sequence[Ids],
    batch_size: int,
    compiler_options: Mapping[str, Any] | None = None,
) -> np.ndarray:
    """[inputs, choices]. The choices are decoded side by side, over one encoding of the input."""
    runner, results = Runner(model, compiler_options), np.zeros((len(inputs), len(choices)))
    rows, width = runner.rows(len(inputs), batch_size), min(len(choices), _CHOICES_AT_ONCE)
    longest = max(map(len, choices))
    for indices in batches([len(x) for x in inputs], rows):
        batch = padded([inputs[i] for i in indices], rows)
        for first in range(0, len(choices), width):
            some = choices[first : first + width]
            forced = (np.tile(x, (rows, 1, 1)) for x in padded(some, width, longest))
            sums = np.asarray(runner(_force_choices, None, *batch, *forced))
            results[indices, first : first + width] = sums[: len(indices), : len(some)]
    return results


def embeddings(
    model: Generative,
    inputs: Sequence[Ids],
    pool: str,
    batch_size: int,
    compiler_options: Mapping[str, Any] | None = None,
    shortest: int = FIRST_BUCKET,
) -> list[np.ndarray]:
    """The encoder's float32 output for each input: [width], or unpooled [length, width]."""
    runner, results = Runner(model, compiler_options), {}
    rows = runner.rows(len(inputs), batch_size)
    for indices in batches([len(x) for x in inputs], rows):
        batch = padded([inputs[i] for i in indices], rows, shortest=shortest)
        pooled = np.asarray(runner(_encode, pool, *batch))
        for index, row in zip(indices, pooled, strict=False):
            results[index] = row[: len(inputs[index])] if pool == "none" else row
    return [results[index] for index in range(len(inputs))]


def map_inputs(
    model: Any,
    function: Callable[..., jax.Array],
    static: Hashable,
    inputs: Sequence[Ids],
    batch_size: int,
    compiler_options: Mapping[str, Any] | None = None,
    shortest: int = FIRST_BUCKET,
) -> np.ndarray:
    """[inputs, ...]: what `function(model, static, ids, segment ids)` gives for each."""
    if not len(inputs):
        return np.zeros(0, np.float32)
    runner, order, results = Runner(model, compiler_options), [], []
    rows = runner.rows(len(inputs), batch_size)
    for indices in batches([len(x) for x in inputs], rows):
        batch = padded([inputs[i] for i in indices], rows, shortest=shortest)
        found = runner(function, static, *batch)
        order += indices
        results.append(np.asarray(found)[: len(indices)])
    return np.concatenate(results)[np.argsort(order)]


def _force_targets(
    model: Any,
    _static: None,
    inputs: jax.Array,
    input_segment_ids: jax.Array,
    targets: jax.Array,
    segment_ids: jax.Array,
) -> jax.Array:
    """Teacher forcing: float32[rows], the log-probability of each of `targets`, [rows, length]."""
    shifted = _shift_right(targets, model)
    hidden = model.hidden_states(inputs, shifted, input_segment_ids, segment_ids, None)

    def chunks(x: jax.Array) -> jax.Array:
        return x.reshape(len(x), -1, _CHUNK_LENGTH, *x.shape[2:]).swapaxes(0, 1)

    def total(chunk: list[jax.Array]) -> jax.Array:
        return _log_probs(model.logits(chunk[0]), *chunk[1:]).sum(axis=1)

    return for_host(jax.lax.map(total, [chunks(x) for x in (hidden, targets, segment_ids)]).sum(0))


def _force_choices(
    model: Generative,
    _static: None,
    inputs: jax.Array,
    segment_ids: jax.Array,
    choices: jax.Array,
    is_real: jax.Array,
) -> jax.Array:
    """float32[rows, choices], for `choices` and its mask `is_real`, [rows, choices, length]."""
    rows, width, length = choices.shape
    memory, cache = model.prefill(model.encode(inputs, segment_ids), segment_ids, width, length)
    shifted = _shift_right(choices, model)

    def step(cache: Cache, at: jax.Array) -> tuple[Cache, jax.Array]:
        logits, cache = model.decode_next(shifted[..., at], memory, cache, as_cursor(at, rows))
        return cache, _log_probs(logits, choices[..., at], is_real[..., at])

    return for_host(jax.lax.scan(step, cache, jnp.arange(length))[1].sum(axis=0))


def _encode(model: Generative, pool: str, inputs: jax.Array, segment_ids: jax.Array) -> jax.Array:
    encoded, is_real = model.encode(inputs, segment_ids).astype(jnp.float32), segment_ids != 0
    if pool == "mean":
        return for_host(encoded.mean(axis=1, where=is_real[..., None]))
    return for_host(encoded[:, 0] if pool == "first" else encoded)


def _shift_right(targets: jax.Array, model: Generative) -> jax.Array:
    return jnp.roll(targets, 1, axis=-1).at[..., 0].set(model.config.token_ids.start)


def _log_probs(logits: jax.Array, targets: jax.Array, is_real: jax.Array) -> jax.Array:
    chosen = jnp.where(targets[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(-1)
    return jnp.where(is_real != 0, chosen - jax.nn.logsumexp(logits, axis=-1), 0)
