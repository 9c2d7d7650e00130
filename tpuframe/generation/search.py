"""One step of greedy, sampled or beam search, written for one input and mapped over a batch."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpuframe.generation.decoding import GenerationConfig, LogitsHook
from tpuframe.generation.logits import penalised, sample, top_k


class Found(NamedTuple):
    """An input's finished hypotheses, best first."""

    number: jax.Array
    """The input's index, or -1 where there is no input."""
    is_open: jax.Array
    ids: jax.Array
    lengths: jax.Array
    scores: jax.Array


class Row(NamedTuple):
    """An input's search. The live hypotheses are ordered best first."""

    found: Found
    position: jax.Array
    last: jax.Array
    ids: jax.Array
    log_probs: jax.Array
    lineage: jax.Array | None


class Context(NamedTuple):
    """The ids before the output, which penalties count too."""

    ids: jax.Array
    length: jax.Array


@dataclasses.dataclass(frozen=True)
class Search:
    """All that a compiled search depends on, besides the model."""

    config: GenerationConfig
    length: int
    start_id: int
    stop_ids: tuple[int, ...]
    n_best: int | None = None
    """With None, a single hypothesis goes unscored."""
    logits_hook: LogitsHook | None = None

    def start(self, number: jax.Array) -> Row:
        width = self.config.beams
        ids, nothing = jnp.zeros((width, self.length), jnp.int32), jnp.full(width, -jnp.inf, "f")
        own_rows = ids + jnp.arange(width, dtype=jnp.int32)[:, None]
        return Row(
            Found(number, number >= 0, ids, ids[:, 0], nothing),
            position=jnp.zeros((), jnp.int32),
            last=jnp.full(width, self.start_id, jnp.int32),
            ids=ids,
            log_probs=nothing.at[0].set(0),  # All beams start alike, so only one may be extended.
            lineage=own_rows if width > 1 else None,
        )

    def extend(
        self, row: Row, logits: jax.Array, context: Context, seed: jax.Array, limit: jax.Array
    ) -> Row:
        """Adds an id from `logits`, [hypotheses, vocabulary], unless the search has ended."""
        if self.config.beams == 1:
            extended = self._extend_path(row, logits, context, seed, limit)
        else:
            extended = self._extend_beams(row, logits, context, limit)
        return jax.tree.map(functools.partial(jnp.where, row.found.is_open), extended, row)

    def _extend_path(
        self, row: Row, logits: jax.Array, context: Context, seed: jax.Array, limit: jax.Array
    ) -> Row:
        scores = self._penalised(logits, row, context)[0]
        if self.config.samples:
            key = jax.random.fold_in(jax.random.key(seed), row.found.number)
            chosen = sample(scores, jax.random.fold_in(key, row.position), self.config)
        else:
            chosen = top_k(scores, 1)[1][0]
        last, length = chosen.astype(jnp.int32)[None], row.position + 1
        ids, log_probs = self._with_last(row.ids, last, row.position), row.log_probs
        if self.n_best:
            log_probs += logits[0, chosen] - jax.nn.logsumexp(logits)
        goes_on = ~self._stops(chosen) & (length < limit)
        found = Found(row.found.number, goes_on, ids, length[None], self._score(log_probs, length))
        return Row(found, length, last, ids, log_probs, None)

    def _extend_beams(self, row: Row, logits: jax.Array, context: Context, limit: jax.Array) -> Row:
        """By the rules of transformers with `early_stopping=False`."""
        assert row.lineage is not None
        width, vocab_size = logits.shape
        offsets = -jax.nn.logsumexp(logits, axis=1, keepdims=True)
        if self._has_penalties:  # For beams, transformers applies them to log-probabilities.
            logits, offsets = self._penalised(logits + offsets, row, context), offsets * 0
        # Enough candidates that some are left to go on, however many stop.
        candidates = (1 + len(self.stop_ids)) * width
        each = min(candidates, vocab_size)
        top, tokens = jax.vmap(lambda scores: top_k(scores, each))(logits)
        totals = top + offsets + row.log_probs[:, None]
        log_probs, ranked = jax.lax.top_k(totals.ravel(), min(candidates, totals.size))
        parents, tokens = ranked // each, tokens.ravel()[ranked]
        ids, length = self._with_last(row.ids[parents], tokens, row.position), row.position + 1

        ends = self._stops(tokens) | (length == limit)
        new_scores = jnp.where(ends, self._score(log_probs, length), -jnp.inf)[:width]
        scores, kept = jax.lax.top_k(jnp.hstack([row.found.scores, new_scores]), width)
        log_probs, live = jax.lax.top_k(jnp.where(ends, -jnp.inf, log_probs), width)
        # Log-probabilities only fall, so past `ceiling` the hypotheses that are wanted are final.
        ceiling = self._score(log_probs[0], limit if self.config.length_penalty > 0 else length)
        goes_on = self._score(log_probs[0], length) > scores[-1]
        found = Found(
            row.found.number,
            is_open=goes_on & (ceiling > scores[(self.n_best or 1) - 1]),
            ids=jnp.vstack([row.found.ids, ids[:width]])[kept],
            lengths=jnp.hstack([row.found.lengths, jnp.full(width, length)])[kept],
            scores=scores,
        )
        own_rows = jnp.arange(width, dtype=jnp.int32)
        lineage = self._with_last(row.lineage[parents[live]], own_rows, length)
        return Row(found, length, tokens[live], ids[live], log_probs, lineage)

    @property
    def _has_penalties(self) -> bool:
        config = self.config
        return any(
            (config.repetition_penalty != 1, config.no_repeat_ngram_size, config.min_new_tokens)
        )

    def _penalised(self, scores: jax.Array, row: Row, context: Context) -> jax.Array:
        def penalise(scores: jax.Array, ids: jax.Array) -> jax.Array:
            history = jnp.concatenate([context.ids, ids])
            history = jax.lax.dynamic_update_slice(history, ids, [context.length])
            count = context.length + row.position
            return penalised(scores, history, count, row.position, self.config, self.stop_ids)

        return jax.vmap(penalise)(scores, row.ids) if self._has_penalties else scores

    def _stops(self, ids: jax.Array) -> jax.Array:
        return (ids[..., None] == jnp.array(self.stop_ids)).any(axis=-1)

    def _with_last(self, rows: jax.Array, last: jax.Array, position: jax.Array) -> jax.Array:
        return jnp.where(jnp.arange(self.length) == position, last[:, None], rows)

    def _score(self, log_probs: jax.Array, length: jax.Array) -> jax.Array:
        return log_probs / length.astype(jnp.float32) ** self.config.length_penalty
