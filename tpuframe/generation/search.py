"""One step of greedy, sampled or beam search, written for one input and mapped over a batch."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpuframe.generation.decoding import LogitsHook, SearchValues
from tpuframe.generation.logits import argmax, log_sum_exp, penalised, sample, top_k
from tpuframe.generation.trie import masked


class FinishedBeams(NamedTuple):
    """The finished hypotheses of one input, best first. Greedy search and sampling have one."""

    input_index: jax.Array
    """int32[]: which input this is, or -1 where there is none."""
    is_active: jax.Array
    """bool[]: whether the search goes on, so that the rest may still change."""
    ids: jax.Array
    """int32[beams, length]"""
    lengths: jax.Array
    """int32[beams]"""
    scores: jax.Array
    """float32[beams]: -inf where no hypothesis has finished yet."""


class SearchState(NamedTuple):
    """The search for one input's output. The live hypotheses are ordered best first."""

    finished: FinishedBeams
    position: jax.Array
    """int32[]: how many ids each live hypothesis has."""
    last_ids: jax.Array
    """int32[beams]: what the decoder reads next."""
    ids: jax.Array
    """int32[beams, length]"""
    log_probs: jax.Array
    """float32[beams]: the sum of the log-probabilities of each live hypothesis's ids."""
    beam_indices: jax.Array | None
    """int32[beams, length], as in `kv_cache.Cursor`. None without beam search."""
    nodes: jax.Array | None
    """int32[beams]: where each live hypothesis is in the trie. None if any output is allowed."""


class Prefix(NamedTuple):
    """The ids before the output, which penalties count too: a prompt, or the start id."""

    ids: jax.Array
    """int32[prefix length], padded."""
    length: jax.Array
    """int32[]"""


@dataclasses.dataclass(frozen=True)
class Search:
    """The settings that shape a compiled search. The others arrive as `SearchValues`."""

    length: int
    """The padded length of each output."""
    start_id: int
    stop_ids: tuple[int, ...]
    beams: int = 1
    top_k: int | None = None
    n_best: int | None = None
    """With None, greedy search and sampling do not score their output."""
    logits_hook: LogitsHook | None = None
    has_trie: bool = False

    def start(self, input_index: jax.Array) -> SearchState:
        """The state before the first step. With the index -1, it is that of an empty slot."""
        beams = self.beams
        ids, no_scores = jnp.zeros((beams, self.length), jnp.int32), jnp.full(beams, -jnp.inf, "f")
        own_rows = jnp.arange(beams, dtype=jnp.int32)
        return SearchState(
            FinishedBeams(input_index, input_index >= 0, ids, ids[:, 0], no_scores),
            position=jnp.zeros((), jnp.int32),
            last_ids=jnp.full(beams, self.start_id, jnp.int32),
            ids=ids,
            # All beams start alike, so only the first may be extended.
            log_probs=jnp.where(own_rows == 0, 0, no_scores),
            beam_indices=ids + own_rows[:, None] if beams > 1 else None,
            nodes=jnp.zeros(beams, jnp.int32) if self.has_trie else None,
        )

    def extend(
        self, state: SearchState, logits: jax.Array, prefix: Prefix, values: SearchValues
    ) -> SearchState:
        """Adds an id from `logits`, float32[beams, vocabulary], unless the search has ended."""
        extend = self._extend_one if self.beams == 1 else self._extend_beams
        extended = extend(state, logits, prefix, values)
        return jax.tree.map(functools.partial(jnp.where, state.finished.is_active), extended, state)

    def _extend_one(
        self, state: SearchState, logits: jax.Array, prefix: Prefix, values: SearchValues
    ) -> SearchState:
        """Greedy search or sampling."""
        input_index = state.finished.input_index
        scores = self._penalised(logits, state, prefix, values)[0]
        trie, nodes = values.trie, state.nodes
        if trie and nodes is not None:
            mask = trie.mask(nodes[0])
            scores = masked(scores, mask)

        def sampled(scores: jax.Array) -> jax.Array:
            key = jax.random.fold_in(jax.random.key(values.seed), input_index)
            key = jax.random.fold_in(key, state.position)
            return sample(scores, key, values, self.top_k).astype(jnp.int32)

        if values.samples is not None:
            chosen = jax.lax.cond(values.samples, sampled, argmax, scores)
        else:
            chosen = argmax(scores) if values.temperature is None else sampled(scores)
        last_ids, length = chosen.astype(jnp.int32)[None], state.position + 1
        ids, log_probs = self._appended(state.ids, last_ids, state.position), state.log_probs
        if trie and nodes is not None:
            nodes = trie.child(nodes[0], mask, last_ids[0])[None]
        if self.n_best:
            chosen_logit = logits.sum(where=jnp.arange(len(scores)) == chosen)
            log_probs += chosen_logit - jax.nn.logsumexp(logits)
        is_active = ~self._stops(chosen) & (length < values.max_new_tokens)
        score = _score(log_probs, length, values)
        finished = FinishedBeams(input_index, is_active, ids, length[None], score)
        return SearchState(finished, length, last_ids, ids, log_probs, None, nodes)

    def _extend_beams(
        self, state: SearchState, logits: jax.Array, prefix: Prefix, values: SearchValues
    ) -> SearchState:
        """Beam search, by the rules of transformers with `early_stopping=False`."""
        assert state.beam_indices is not None
        (beams, vocab_size), limit = logits.shape, values.max_new_tokens
        # Adding this turns logits into log-probabilities. It is added after `top_k`, to fewer ids.
        log_normalisers = -jax.vmap(log_sum_exp)(logits)[:, None]
        if values.has_penalties:  # For beams, transformers applies them to log-probabilities.
            logits, log_normalisers = (
                self._penalised(logits + log_normalisers, state, prefix, values),
                log_normalisers * 0,
            )
        trie, nodes = values.trie, state.nodes
        if trie and nodes is not None:  # As in transformers, the allowed ids keep their scores.
            masks = jax.vmap(trie.mask)(nodes)
            logits = jax.vmap(masked)(logits, masks)

        # Take enough candidates that `beams` of them go on, however many stop.
        candidates = (1 + len(self.stop_ids)) * beams
        per_beam = min(candidates, vocab_size)
        top, tokens = jax.vmap(lambda scores: top_k(scores, per_beam))(logits)  # [beams, per_beam]
        totals = top + log_normalisers + state.log_probs[:, None]
        log_probs, ranked = jax.lax.top_k(totals.ravel(), min(candidates, totals.size))
        # Each is [candidates], best first. A candidate is a parent beam and the id that extends it.
        parents, tokens = ranked // per_beam, tokens.ravel()[ranked]
        ids, length = self._appended(state.ids[parents], tokens, state.position), state.position + 1

        # Candidates that end compete with the finished hypotheses, and the others stay live.
        before, ends = state.finished, self._stops(tokens) | (length == limit)
        new_scores = jnp.where(ends, _score(log_probs, length, values), -jnp.inf)[:beams]
        scores, kept = jax.lax.top_k(jnp.hstack([before.scores, new_scores]), beams)
        log_probs, live = jax.lax.top_k(jnp.where(ends, -jnp.inf, log_probs), beams)

        # Log-probabilities only fall, which bounds the score that a live hypothesis can reach.
        penalty = values.length_penalty
        best_length = limit if penalty is None else jnp.where(penalty > 0, limit, length)
        best_possible = _score(log_probs[0], best_length, values)
        beats_the_worst = _score(log_probs[0], length, values) > scores[-1]
        finished = FinishedBeams(
            before.input_index,
            is_active=beats_the_worst & (best_possible > scores[(self.n_best or 1) - 1]),
            ids=jnp.vstack([before.ids, ids[:beams]])[kept],
            lengths=jnp.hstack([before.lengths, jnp.full(beams, length)])[kept],
            scores=scores,
        )
        # Each beam inherits its parent's rows of the cache, and writes the next token to its own.
        own_rows = jnp.arange(beams, dtype=jnp.int32)[:, None]
        beam_indices = jnp.hstack([state.beam_indices[parents[live]][:, 1:], own_rows])
        if trie and nodes is not None:
            nodes = jax.vmap(trie.child)(nodes[parents[live]], masks[parents[live]], tokens[live])
        return SearchState(
            finished, length, tokens[live], ids[live], log_probs, beam_indices, nodes
        )

    def _penalised(
        self, scores: jax.Array, state: SearchState, prefix: Prefix, values: SearchValues
    ) -> jax.Array:
        def penalise(scores: jax.Array, ids: jax.Array) -> jax.Array:
            history = jnp.concatenate([prefix.ids, ids])
            history = jax.lax.dynamic_update_slice(history, ids, [prefix.length])
            count = prefix.length + state.position
            return penalised(scores, history, count, state.position, values, self.stop_ids)

        return jax.vmap(penalise)(scores, state.ids) if values.has_penalties else scores

    def _stops(self, ids: jax.Array) -> jax.Array:
        return (ids[..., None] == jnp.array(self.stop_ids)).any(axis=-1)

    def _appended(self, ids: jax.Array, last: jax.Array, position: jax.Array) -> jax.Array:
        """`ids`, [beams, length], with `last`, [beams], written at `position`."""
        return jnp.where(jnp.arange(self.length) == position, last[:, None], ids)


def _score(log_probs: jax.Array, length: jax.Array, values: SearchValues) -> jax.Array:
    length, penalty = jnp.asarray(length, jnp.float32), values.length_penalty
    return log_probs / (length if penalty is None else length**penalty)
