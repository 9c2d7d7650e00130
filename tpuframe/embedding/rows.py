"""What a shard does with its own rows: sums them into bags, and steps them.

It walks sorted entries in chunks, whose number is known only at run time. So there is no capacity
to overflow, padding costs almost nothing, and temporary memory is a few chunks however many ids
the batch has. The rows of a stack's tables are numbered on from one table to the next.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpuframe.embedding.optimizers import Arrays, RowOptimizer

PADDING = np.iinfo(np.int32).max
CHUNK_ENTRIES = 1024
BLOCK_ROWS = 128


class ShardEntries(NamedTuple):
    """Entries by row: first those of earlier shards, which are negative, then its own."""

    rows: jax.Array
    samples: jax.Array
    gains: jax.Array


class Rule(NamedTuple):
    optimizer: RowOptimizer
    coefficients: Arrays


def opaque(value: int) -> jax.Array:
    """A number that XLA cannot fold, so that the code for like tables is compiled only once."""
    return jax.lax.optimization_barrier(jnp.int32(value))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_bags(num_samples: int, tables: Arrays, entries: ShardEntries) -> jax.Array:
    """One shard's share of the activations, [samples, width], from [rows, width] tables."""
    num_rows = sum(map(len, tables))
    entries, start, num_chunks = _own_chunks(entries, num_rows)

    def add_chunk(chunk: jax.Array, sums: jax.Array) -> jax.Array:
        own = ShardEntries(*(_slice(x, start + chunk * CHUNK_ENTRIES) for x in entries))
        return _add_entries(sums, _read(tables, own.rows), own, num_rows)

    zeros = jnp.zeros((num_samples, tables[0].shape[1]), tables[0].dtype)
    return jax.lax.fori_loop(0, num_chunks, add_chunk, zeros)


@sum_bags.defjvp
def _sum_bags_jvp(num_samples: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Differentiates the one-chunk form, since a loop of unknown length cannot be transposed."""
    at_once = functools.partial(sum_bags_at_once, num_samples)
    return sum_bags(num_samples, *primals), jax.jvp(at_once, primals, tangents)[1]


def sum_bags_at_once(num_samples: int, tables: Arrays, entries: ShardEntries) -> jax.Array:
    """The same for entries in any order, at a cost in proportion to the tables."""
    table = jnp.concatenate(tables)
    zeros = jnp.zeros((num_samples, table.shape[1]), table.dtype)
    return _add_entries(zeros, take(table, entries.rows), entries, len(table))


def update_rows(
    states: Sequence[Arrays],
    rules: Sequence[Rule],
    entries: ShardEntries,
    gradients: jax.Array,
    enabled: jax.Array | bool,
) -> list[Arrays]:
    """Sums each touched row's gradients and steps it once, in the chunk of its last entry."""
    sizes = [state[0].shape[-2] for state in states]
    num_rows, dim = sum(sizes), gradients.shape[1]
    entries, start, num_chunks = _own_chunks(entries, num_rows)

    def update_chunk(chunk: jax.Array, carry: Any) -> tuple[list[Arrays], jax.Array]:
        states, unfinished = carry
        offset = start + chunk * CHUNK_ENTRIES
        rows, samples, gains = (_slice(values, offset) for values in entries)
        is_last = (rows != _slice(entries.rows, offset + 1)) & (rows < num_rows)
        groups = jnp.cumsum(is_last, dtype=jnp.int32) - is_last

        sums = jnp.zeros((CHUNK_ENTRIES + BLOCK_ROWS, dim), jnp.float32).at[0].set(unfinished)
        weighted = gains[:, None] * take(gradients, samples)
        sums = sums.at[groups].add(weighted, indices_are_sorted=True, mode="promise_in_bounds")
        places = jnp.where(is_last, groups, len(sums))
        finished = jnp.full(len(sums), PADDING, jnp.int32).at[places].set(rows, mode="drop")
        spans = _Spans.of(finished, sizes)
        states = [
            _step_table(rule.optimizer, rule.coefficients, state, spans, opaque(index), sums)
            for index, (state, rule) in enumerate(zip(states, rules, strict=True))
        ]
        return states, sums[jnp.sum(is_last, dtype=jnp.int32)]

    carry = (list(states), jnp.zeros(dim, jnp.float32))
    return jax.lax.fori_loop(0, jnp.where(enabled, num_chunks, 0), update_chunk, carry)[0]


def take(table: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[rows].get(mode="clip", wrap_negative_indices=False)


class _Spans(NamedTuple):
    """Sorted rows of a stack, with each table's first row and where its run of them starts."""

    rows: jax.Array
    first_rows: jax.Array
    starts: jax.Array

    @classmethod
    def of(cls, rows: jax.Array, sizes: Sequence[int]) -> "_Spans":
        first_rows = jnp.asarray(np.cumsum([0, *sizes]), jnp.int32)
        return cls(rows, first_rows, jnp.sum(rows < first_rows[:, None], 1, dtype=jnp.int32))

    def for_each_block(self, table: jax.Array, function: Callable[..., Any], value: Any) -> Any:
        """Folds `function(value, start, rows)` over a table's run. A block may overrun it."""

        def at(values: jax.Array, index: jax.Array) -> jax.Array:
            return _slice(values, index, 1)[0]

        def visit(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            start, value = carry
            rows = _slice(self.rows, start, BLOCK_ROWS) - at(self.first_rows, table)
            return start + BLOCK_ROWS, function(value, start, rows)

        first, stop = at(self.starts, table), at(self.starts, table + 1)
        return jax.lax.while_loop(lambda carry: carry[0] < stop, visit, (first, value))[1]


def _read(tables: Arrays, rows: jax.Array) -> jax.Array:
    if len(tables) == 1:
        return take(tables[0], rows)
    rows = jnp.pad(rows, (0, BLOCK_ROWS), constant_values=PADDING)
    spans = _Spans.of(rows, [len(table) for table in tables])
    values = jnp.zeros((len(rows), tables[0].shape[1]), tables[0].dtype)
    for index, table in enumerate(tables):  # Each writes over what the last one overran.
        values = _read_table(table, spans, opaque(index), values)
    return values[:-BLOCK_ROWS]


# Under jit, like tables share one trace.
@jax.jit
def _read_table(table: jax.Array, spans: _Spans, index: jax.Array, values: jax.Array) -> jax.Array:
    def read(values: jax.Array, start: jax.Array, rows: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(
            values, take(table, rows), start, 0, allow_negative_indices=False
        )

    return spans.for_each_block(index, read, values)


@functools.partial(jax.jit, static_argnums=0)
def _step_table(
    optimizer: RowOptimizer,
    coefficients: Arrays,
    state: Arrays,
    spans: _Spans,
    index: jax.Array,
    gradients: jax.Array,
) -> Arrays:
    """Runs the optimizer on the table's distinct rows, ignoring those past its end."""
    dim = gradients.shape[1]
    widths = (dim, *(slot.width for slot in optimizer.slots(dim)))

    def step(state: Arrays, start: jax.Array, rows: jax.Array) -> Arrays:
        # Unit axes are dropped only here: XLA copies an array that is reshaped on entering a loop.
        tables = [array.reshape(-1, array.shape[-1]) for array in state]
        old = tuple(take(x, rows)[:, :width] for x, width in zip(tables, widths, strict=True))
        new = optimizer.update(_slice(gradients, start, BLOCK_ROWS), old, coefficients)
        return tuple(
            _put(table, rows, values).reshape(array.shape)
            for array, table, values in zip(state, tables, new, strict=True)
        )

    return spans.for_each_block(index, step, state)


def _own_chunks(entries: ShardEntries, num_rows: int) -> tuple[ShardEntries, jax.Array, jax.Array]:
    """The entries, where this shard's run of them starts, and how many chunks cover it."""
    start = jnp.sum(entries.rows < 0, dtype=jnp.int32)
    stop = jnp.sum(entries.rows < num_rows, dtype=jnp.int32)
    # One spare chunk lets the last slice start anywhere, and look one entry ahead.
    spare = (0, CHUNK_ENTRIES + 1)
    rows = jnp.pad(entries.rows, spare, constant_values=PADDING)
    entries = ShardEntries(rows, jnp.pad(entries.samples, spare), jnp.pad(entries.gains, spare))
    return entries, start, (stop - start + CHUNK_ENTRIES - 1) // CHUNK_ENTRIES


def _slice(values: jax.Array, start: jax.Array, size: int = CHUNK_ENTRIES) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(values, start, size, allow_negative_indices=False)


def _put(table: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    padded = jnp.pad(values, ((0, 0), (0, table.shape[1] - values.shape[1])))
    return table.at[rows].set(padded, mode="drop", wrap_negative_indices=False)


def _add_entries(
    sums: jax.Array, values: jax.Array, entries: ShardEntries, num_rows: int
) -> jax.Array:
    """Adds each entry's weighted row to its sample, skipping the entries of other shards."""
    own = (entries.rows >= 0) & (entries.rows < num_rows)
    samples = jnp.where(own, entries.samples, len(sums))
    weighted = entries.gains[:, None] * values
    return sums.at[samples].add(weighted, mode="drop", wrap_negative_indices=False)
