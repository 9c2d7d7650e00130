"""Greedy, sampled and beam decoding, each a single loop over a KV cache."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from pydantic import Field

from tpuframe.config import NonNegativeFloat, PositiveInt, Problem, Section
from tpuframe.parallel.sharding import constrain

Cache = Any
"""Arrays with a row for each hypothesis, those of one input together."""
Step = Callable[[jax.Array, Cache, jax.Array], tuple[jax.Array, Cache]]
"""From the last ids, [batch, hypotheses], the cache and the position, to the next logits."""
LogitsHook = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""Changes logits, given the ids so far, [batch, hypotheses, length], and the position."""

_Length = Annotated[int, Field(gt=0, le=2**16, description="a whole number from 1 to 65536")]
_Exponent = Annotated[float, Field(ge=-10, le=10, description="a number from -10 to 10")]
_Share = Annotated[float, Field(gt=0, le=1, description="a number above 0, up to 1")]


class TokenIds(NamedTuple):
    """The defaults are T5's."""

    pad: int = 0
    eos: int = 1
    start: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationConfig(Section):
    """Greedy by default. Setting `temperature`, `top_k` or `top_p` samples instead."""

    max_new_tokens: _Length | None = None
    beams: PositiveInt = 1
    length_penalty: _Exponent = 1.0
    """A finished beam scores its log-probability divided by its length to this power."""
    temperature: NonNegativeFloat | None = None
    top_k: PositiveInt | None = None
    top_p: _Share | None = None

    @property
    def samples(self) -> bool:
        return self.temperature != 0 and any((self.temperature, self.top_k, self.top_p))

    def problems(self) -> Iterator[Problem]:
        if self.samples and self.beams > 1:
            yield "beams", "cannot be used with temperature, top_k or top_p; drop one or the other."


class _Paths(NamedTuple):
    """One sequence for each input."""

    position: jax.Array
    is_open: jax.Array
    last: jax.Array
    ids: jax.Array
    cache: Cache


class _Beams(NamedTuple):
    """The live beams of each input, best first, and what has finished so far."""

    position: jax.Array
    is_open: jax.Array
    last: jax.Array
    ids: jax.Array
    cache: Cache
    log_probs: jax.Array
    finished_scores: jax.Array
    best_ids: jax.Array


def decode(
    step: Step,
    cache: Cache,
    is_open: jax.Array,
    keys: jax.Array,
    limit: jax.Array,
    config: GenerationConfig,
    length: int,
    token_ids: TokenIds,
    logits_hook: LogitsHook | None = None,
) -> jax.Array:
    """New ids, [batch, length]. A row ends at its first EOS, or after `limit` ids.

    `limit` is traced, and at most `length`. `keys` has a key for each row. The loop stops once
    every row has ended; `is_open` says which rows have not, at the start.
    """
    shape = len(is_open), config.beams
    start = _Paths(
        position=jnp.zeros((), jnp.int32),
        is_open=is_open,
        last=jnp.full(shape, token_ids.start, jnp.int32),
        ids=constrain(jnp.zeros((*shape, length), jnp.int32), "batch", None, None),
        cache=cache,
    )

    def goes_on(state: _Paths | _Beams) -> jax.Array:
        return (state.position < limit) & state.is_open.any()

    def next_logits(state: _Paths | _Beams) -> tuple[jax.Array, Cache]:
        logits, cache = step(state.last, state.cache, state.position)
        return logits_hook(logits, state.ids, state.position) if logits_hook else logits, cache

    def extend_paths(paths: _Paths) -> _Paths:
        logits, cache = next_logits(paths)
        chosen = _choose(logits[:, 0], keys, paths.position, config)
        last = jnp.where(paths.is_open, chosen, token_ids.pad)[:, None]
        ids = jax.lax.dynamic_update_index_in_dim(paths.ids, last, paths.position, axis=2)
        still_open = paths.is_open & (chosen != token_ids.eos)
        return _Paths(paths.position + 1, still_open, last, ids, cache)

    def extend_beams(beams: _Beams) -> _Beams:
        logits, cache = next_logits(beams)
        return _advance(
            beams._replace(cache=cache), logits, limit, config.length_penalty, token_ids.eos
        )

    if config.beams == 1:
        return jax.lax.while_loop(goes_on, extend_paths, start).ids[:, 0]
    # All beams start alike, so only the first may be extended.
    nothing = jnp.full(shape, -jnp.inf)
    beams = _Beams(*start, nothing.at[:, 0].set(0), nothing, start.ids[:, 0])
    return jax.lax.while_loop(goes_on, extend_beams, beams).best_ids


def _choose(
    logits: jax.Array, keys: jax.Array, position: jax.Array, config: GenerationConfig
) -> jax.Array:
    """Each row's next id. Temperature applies first, then top-k, then top-p."""
    if not config.samples:
        return logits.argmax(axis=-1).astype(jnp.int32)
    vocab_size = logits.shape[-1]
    scores = (logits - logits.max(axis=-1, keepdims=True)) / (config.temperature or 1.0)
    ids = None
    if config.top_k or config.top_p:
        scores, ids = jax.lax.top_k(scores, min(config.top_k or vocab_size, vocab_size))
    if config.top_p:
        shares = jax.nn.softmax(scores)
        scores = jnp.where(shares.cumsum(axis=-1) - shares < config.top_p, scores, -jnp.inf)

    def draw(key: jax.Array, row: jax.Array) -> jax.Array:
        return jax.random.categorical(jax.random.fold_in(key, position), row).astype(jnp.int32)

    drawn = jax.vmap(draw)(keys, scores)
    return drawn if ids is None else _take(ids, drawn[:, None])[:, 0]


def _advance(
    beams: _Beams, logits: jax.Array, limit: jax.Array, length_penalty: float, eos_id: int
) -> _Beams:
    """One step of beam search, by the rules of transformers with `early_stopping=False`."""
    batch, width, vocab_size = logits.shape
    # A beam ends in one way only, so twice as many candidates leave enough that go on.
    each = min(2 * width, vocab_size)
    top, tokens = jax.lax.top_k(logits.reshape(batch * width, vocab_size), each)
    offsets = beams.log_probs - jax.nn.logsumexp(logits, axis=-1)
    totals = top.reshape(batch, width, each) + offsets[..., None]
    log_probs, ranked = jax.lax.top_k(totals.reshape(batch, -1), 2 * width)
    parents, tokens = ranked // each, _take(tokens.reshape(batch, -1), ranked)
    ids = jax.lax.dynamic_update_index_in_dim(_take(beams.ids, parents), tokens, beams.position, 2)

    length = beams.position + 1
    penalty = length.astype(jnp.float32) ** length_penalty
    ends = (tokens == eos_id) | (length == limit)
    finishes = ends & (jnp.arange(2 * width) < width) & beams.is_open[:, None]
    scores = jnp.where(finishes, log_probs / penalty, -jnp.inf)
    is_better = scores.max(axis=1) > beams.finished_scores[:, 0]
    newcomer = _take(ids, scores.argmax(axis=1)[:, None])[:, 0]
    finished_scores = jax.lax.top_k(jnp.hstack([beams.finished_scores, scores]), width)[0]

    log_probs, live = jax.lax.top_k(jnp.where(ends, -jnp.inf, log_probs), width)
    return _Beams(
        position=length,
        is_open=beams.is_open & (log_probs[:, 0] / penalty > finished_scores[:, -1]),
        last=_take(tokens, live),
        ids=_take(ids, live),
        cache=_reordered(beams.cache, _take(parents, live)),
        log_probs=log_probs,
        finished_scores=finished_scores,
        best_ids=jnp.where(is_better[:, None], newcomer, beams.best_ids),
    )


def _reordered(cache: Cache, parents: jax.Array) -> Cache:
    """Gives each beam its parent's past."""

    def follow(rows: jax.Array) -> jax.Array:
        return _take(rows.reshape(*parents.shape, *rows.shape[1:]), parents).reshape(rows.shape)

    return jax.tree.map(follow, cache)


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    """`x[b, indices[b]]` for each row b, which never leaves the row's own shard."""
    return jax.vmap(lambda row, chosen: row.at[chosen].get(mode="promise_in_bounds"))(x, indices)
