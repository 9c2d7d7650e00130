"""The KV cache, and attention over it.

With continuous batching, the inputs of a batch start at different steps, so each is at its own
position. Writing each row at its position would be a scatter, which a TPU is reported to run one
row after another. The cache is a ring buffer instead: at every step all rows write the same column,
and a key's distance from the query follows from how long ago its column was written. For example,
at step 5 a cache of length 4 writes column 1. An input at position 2 then attends to columns 3, 0
and 1, and column 2, which an earlier input left behind, is masked out.

Beam search never reorders the cache. Each beam writes to its own row, and `Cursor.beam_indices`
says in which row each of its earlier tokens lies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from tpuframe.kernels.attention import matmul_precision
from tpuframe.kernels.relative_bias import bias_at
from tpuframe.parallel.sharding import constrain

CoreDecode = Callable[[jax.Array, jax.Array, jax.Array, jax.Array | None, jax.Array], jax.Array]
"""An attention core's `decode(q, k, v, bias, visible)`."""
Tree = TypeVar("Tree")
PerInput = TypeVar("PerInput")


class KeyValues(NamedTuple):
    """Cached keys and values, each [rows, key-value heads, length, head_dim]."""

    keys: jax.Array
    values: jax.Array


class ByPosition(NamedTuple):
    """Wraps the cache of a user's own `decode`, which is indexed by position and is not a ring."""

    cache: Any


class Cursor(NamedTuple):
    """Where a step writes to the cache, and which entries each hypothesis may read."""

    position: jax.Array
    """int32[batch]: how many of each input's tokens are cached. Older columns are stale."""
    step: jax.Array
    """int32[]: how many steps the batch has taken. This one writes the column `step % length`."""
    beam_indices: jax.Array | None = None
    """int32[batch, hypotheses, length]: which of the input's rows holds each token of a beam.

    The last entry is for this step's token, and the one before it for the step before. None if
    every hypothesis keeps to its own row."""


def as_cursor(position: Cursor | ArrayLike, batch: int) -> Cursor:
    """A scalar position stands for inputs that all started together, at column 0."""
    if isinstance(position, Cursor):
        return position
    step = jnp.asarray(position, jnp.int32)
    return Cursor(jnp.broadcast_to(step, (batch,)), step)


def empty(rows: int, heads: int, length: int, head_dim: int, dtype: DTypeLike) -> KeyValues:
    zeros = _sharded(jnp.zeros((rows, heads, length, head_dim), dtype))
    return KeyValues(zeros, zeros)


def write(cache: KeyValues, k: jax.Array, v: jax.Array, cursor: Cursor) -> KeyValues:
    """Stores one token of each hypothesis; k and v are [batch, hypotheses, heads, head_dim]."""

    def store(ring: jax.Array, new: jax.Array) -> jax.Array:
        new = new.reshape(-1, *new.shape[2:]).astype(ring.dtype)
        return _sharded(jax.lax.dynamic_update_index_in_dim(ring, new, column, axis=2))

    column = cursor.step % cache.keys.shape[2]
    return KeyValues(store(cache.keys, k), store(cache.values, v))


def resized(cache: Tree, shapes: Tree, step: jax.Array) -> Tree:
    """A model's cache at another length, before `step` is taken. `shapes` has the same structure.

    A ring keeps its newest columns. Any other array is cut, or padded with zeros, at its end.
    """

    def resize(part: Any, wanted: Any) -> Any:
        if not isinstance(part, KeyValues) or part.keys.shape[2] == wanted.keys.shape[2]:
            return jax.tree.map(padded_or_cut, part, wanted)
        written_at = step - _ages(step, wanted.keys.shape[2])
        return jax.tree.map(lambda ring: ring[:, :, written_at % ring.shape[2]], part)

    return jax.tree.map(
        resize, cache, shapes, is_leaf=lambda x: isinstance(x, KeyValues | ByPosition)
    )


def padded_or_cut(x: jax.Array, wanted: jax.ShapeDtypeStruct) -> jax.Array:
    """`x` in the wanted shape, with zeros added or entries dropped at the end of each axis."""
    changes = [(0, new - old, 0) for old, new in zip(x.shape, wanted.shape, strict=True)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), changes)


def attend(
    q: jax.Array,
    cache: KeyValues | None = None,
    cursor: Cursor | None = None,
    *,
    memory: KeyValues | None = None,
    memory_segment_ids: jax.Array | None = None,
    memory_is_prompt: bool = False,
    relative_bias: jax.Array | None = None,
    max_distance: int = 128,
    window: int | None = None,
    scale: float = 1.0,
    soft_cap: float | None = None,
    core: CoreDecode | None = None,
) -> jax.Array:
    """Attention for one step, with a single softmax over a cache, a memory, or both.

    Args:
        q: [batch, hypotheses, heads, head_dim], as is the result. Keys may have fewer heads.
        cache: Self attention's ring, a row for each hypothesis, with this step's token written.
        memory: The keys and values of the encoder's output or of a prompt, a row for each input.
        memory_segment_ids: int32[batch, memory length], where 0 is padding.
        memory_is_prompt: The memory's last real token comes just before the cache's first, so
            `window` and `relative_bias` apply to the memory too.
        relative_bias: The learned table, [buckets, heads].
        window: How many tokens back a query sees.
        core: A user's own `decode`. It gets a copy of each hypothesis's keys and values, and
            applies any soft cap itself.
    """
    batch, hypotheses = q.shape[:2]
    q = q if scale == 1 else q * scale

    def by_distance(keys: KeyValues, distance: jax.Array, visible: jax.Array) -> _KeySource:
        if window is not None:
            visible &= distance <= window
        if relative_bias is None:
            return _KeySource(keys, visible)
        bias = bias_at(relative_bias, -distance, bidirectional=False, max_distance=max_distance)
        return _KeySource(keys, visible, bias.swapaxes(0, 1))

    sources = []
    if memory is not None:
        length = memory.keys.shape[2]
        is_real = jnp.ones((batch, length), bool)
        is_real = is_real if memory_segment_ids is None else memory_segment_ids != 0
        if memory_is_prompt:
            assert cursor is not None
            distance = (cursor.position + is_real.sum(-1))[:, None] - jnp.arange(length)
            sources.append(by_distance(memory, distance, is_real))
        else:
            sources.append(_KeySource(memory, is_real))
    if cache is not None:
        assert cursor is not None
        length, position = cache.keys.shape[2], cursor.position[:, None]
        beam_rows: jax.Array | None
        if cursor.beam_indices is not None:
            beam_rows = jnp.roll(cursor.beam_indices, cursor.step + 1, axis=-1)
        else:
            beam_rows = jnp.arange(hypotheses)[None, :, None] if hypotheses > 1 else None
        distance = _ages(cursor.step, length)[None]
        if core is not None:  # A user's core may count on the first token being the first key.
            distance = position - jnp.arange(length)
            columns = (cursor.step - distance) % length
            cache, beam_rows = _in_position_order(cache, beam_rows, columns)
        visible = (distance >= 0) & (distance <= position)
        sources.append(by_distance(cache, distance, visible)._replace(beam_rows=beam_rows))
    if core is not None:
        return _through_core(core, q, sources)

    # One softmax over all sources, without concatenating their keys.
    scores = [source.scores(q, soft_cap) for source in sources]
    top = jnp.stack([x.max(-1, keepdims=True) for x in scores]).max(0)
    weights = [jnp.exp(x - top) for x in scores]
    total = sum(x.sum(-1, keepdims=True) for x in weights)
    output = sum(s.weighted_values(x / total) for s, x in zip(sources, weights, strict=True))
    return jnp.swapaxes(output, 1, 2).astype(q.dtype)


def reorder_beams(cache: Tree, cursor: Cursor) -> Tree:
    """For state that `attend` does not read: copies each beam's from its parent's row.

    An input that has just started gets zeros.
    """
    batch = len(cursor.position)

    def inherit(rows: jax.Array) -> jax.Array:
        grouped = rows.reshape(batch, -1, *rows.shape[1:])
        if cursor.beam_indices is not None:
            parents = cursor.beam_indices[..., -2]
            grouped = jax.vmap(lambda x, chosen: x[chosen])(grouped, parents)
        is_new = jnp.expand_dims(cursor.position == 0, range(1, grouped.ndim))
        return jnp.where(is_new, jnp.zeros_like(grouped), grouped).reshape(rows.shape)

    return jax.tree.map(inherit, cache)


def input_by_input(
    decode: Callable[[jax.Array, PerInput, Tree, jax.Array], tuple[jax.Array, Tree]],
    x: jax.Array,
    per_input: PerInput,
    cache: Tree,
    cursor: Cursor,
) -> tuple[jax.Array, Tree]:
    """Maps a user's `decode(x, per_input, cache, position)` over the inputs of a batch.

    That function takes a scalar position and knows nothing of beams, so it sees a batch of one
    input. x is [batch, hypotheses, d_model]. The arrays of `per_input` have a row for each input,
    and those of `cache` a row for each hypothesis.
    """

    def grouped(rows: jax.Array) -> jax.Array:
        return rows.reshape(len(x), -1, *rows.shape[1:])

    x, per_input, cache = jax.tree.map(grouped, (x, per_input, reorder_beams(cache, cursor)))
    results = jax.vmap(decode)(x, per_input, cache, cursor.position)
    return jax.tree.map(lambda rows: rows.reshape(-1, *rows.shape[2:]), results)


class _KeySource(NamedTuple):
    """One set of keys and values that a query attends to: the cache, or the memory.

    It has a row for each input or, given `beam_rows`, for each hypothesis. The einsums name their
    axes r for those rows, h for heads, q for queries, k for keys and d for head_dim. They take the
    cache in its own shape: to reshape it after the write, XLA's CPU backend would copy it.
    """

    cached: KeyValues
    visible: jax.Array
    """bool[batch, length]"""
    bias: jax.Array | None = None
    """float32[batch or 1, heads, length]"""
    beam_rows: jax.Array | None = None
    """int32[batch, hypotheses, length]: which of its input's rows a beam reads in each column."""

    def scores(self, q: jax.Array, soft_cap: float | None) -> jax.Array:
        """The masked attention logits, float32[batch, heads, hypotheses, length]."""
        batch, hypotheses, heads, head_dim = q.shape
        keys = self.cached.keys
        rows, kv_heads, length, _ = keys.shape
        # Each beam scores the rows of all its siblings, which costs less than gathering its own.
        queries = q.swapaxes(1, 2).reshape(batch, kv_heads, -1, head_dim)
        scores = _contract("rhqd,rhkd->rhqk", queries.repeat(rows // batch, axis=0), keys)
        scores = scores.reshape(batch, -1, heads, hypotheses, length)
        scores = self._mask_other_beams(scores).sum(1)
        if self.bias is not None:
            scores += self.bias[:, :, None]
        if soft_cap is not None:
            scores = soft_cap * jnp.tanh(scores / soft_cap)
        return jnp.where(self.visible[:, None, None], scores, jnp.finfo(jnp.float32).min)

    def weighted_values(self, weights: jax.Array) -> jax.Array:
        """From weights shaped as `scores` to float32[batch, heads, hypotheses, head_dim]."""
        values = self.cached.values
        spread = self._mask_other_beams(weights[:, None].astype(values.dtype))
        spread = spread.reshape(*values.shape[:2], -1, values.shape[2])
        from_each_row = self._by_input(_contract("rhqk,rhkd->rhqd", spread, values))
        return from_each_row.sum(1).reshape(*weights.shape[:3], -1)

    def gathered(self, rows: jax.Array, hypotheses: int) -> jax.Array:
        """A copy of keys or values with each hypothesis's own in its row."""
        if self.beam_rows is None:
            return jnp.repeat(rows, hypotheses, axis=0)
        chosen = self.beam_rows[:, :, None, :, None]
        return jnp.take_along_axis(self._by_input(rows), chosen, axis=1).reshape(rows.shape)

    def _by_input(self, rows: jax.Array) -> jax.Array:
        return rows.reshape(len(self.visible), -1, *rows.shape[1:])

    def _mask_other_beams(self, x: jax.Array) -> jax.Array:
        """Zeroes [batch, rows, heads, hypotheses, length] outside the rows that each beam reads."""
        if self.beam_rows is None:
            return x
        rows = jnp.arange(self.beam_rows.shape[1])[:, None, None, None]
        return jnp.where(self.beam_rows[:, None, None] == rows, x, 0)


def _ages(step: jax.Array, length: int) -> jax.Array:
    """int32[length]: how many steps before `step` each column of a ring was written."""
    return (step - jnp.arange(length)) % length


def _in_position_order(
    cache: KeyValues, beam_rows: jax.Array | None, columns: jax.Array
) -> tuple[KeyValues, jax.Array | None]:
    """Copies in which each input has its columns in the order of `columns`, [batch, length]."""
    by_row = columns.repeat(len(cache.keys) // len(columns), axis=0)[:, None, :, None]
    cache = jax.tree.map(lambda ring: jnp.take_along_axis(ring, by_row, axis=2), cache)
    if beam_rows is not None and beam_rows.shape[2] > 1:
        beam_rows = jnp.take_along_axis(beam_rows, columns[:, None], axis=2)
    return cache, beam_rows


def _through_core(core: CoreDecode, q: jax.Array, sources: list[_KeySource]) -> jax.Array:
    """Joins the sources into the plain k, v, bias and mask that a user's `decode` expects."""
    batch, hypotheses, heads, head_dim = q.shape
    # Hypotheses that share all their keys act as the queries of one row.
    copies = hypotheses if any(source.beam_rows is not None for source in sources) else 1

    def joined(arrays: list[jax.Array]) -> jax.Array:
        rows = jnp.concatenate(
            [s.gathered(x, copies) for s, x in zip(sources, arrays, strict=True)], 2
        )
        return jnp.repeat(rows, heads // rows.shape[1], axis=1)

    k, v = joined([s.cached.keys for s in sources]), joined([s.cached.values for s in sources])
    visible = jnp.concatenate([s.visible for s in sources], -1).repeat(copies, 0)[:, None, None]
    bias = None
    if any(source.bias is not None for source in sources):
        biases = [
            jnp.broadcast_to(0.0 if s.bias is None else s.bias, (batch, heads, s.visible.shape[1]))
            for s in sources
        ]
        bias = jnp.concatenate(biases, -1).repeat(copies, 0)[:, :, None]
    return core(q.reshape(batch * copies, -1, heads, head_dim), k, v, bias, visible).reshape(
        q.shape
    )


def _contract(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum of `a`, [r, h, q, ...], with keys or values `b`, [r, h, k, d]."""

    def by_matmul() -> jax.Array:
        precision = matmul_precision(b.dtype)
        return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=jnp.float32)

    def by_summing_products() -> jax.Array:
        if equation.endswith("k"):
            return (a * b).sum(3)[:, :, None]
        return (a.mT * b).sum(2, keepdims=True)

    # For a single query, a CPU's reduction is faster than its matmul. In JAX 0.10 it is slower.
    is_single = a.shape[2] == 1 and a.dtype == b.dtype == jnp.float32
    if not is_single or jax.version.__version_info__ < (0, 12):
        return by_matmul()
    return jax.lax.platform_dependent(cpu=by_summing_products, default=by_matmul)


def _sharded(rows: jax.Array) -> jax.Array:
    return constrain(rows, "batch", "heads", None, None)
