"""The backend for every device: gathers and scatters in XLA, under `shard_map`.

Every shard sees all entries, sorted so that its own form one run, and walks that run in chunks.
The number of chunks is known only at run time. So there is no capacity to overflow, padding costs
almost nothing, and temporary memory is a few chunks however many ids the batch has.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import PartitionSpec as P

from tpuframe.embedding.backend import TableBackend
from tpuframe.embedding.entries import Entries
from tpuframe.embedding.layout import round_up, tpu_width
from tpuframe.embedding.optimizers import Arrays
from tpuframe.errors import UserError

PADDING = np.iinfo(np.int32).max
CHUNK_ENTRIES = 1024
UPDATE_ROWS = 128


class PackedEntries(struct.PyTreeNode):
    """Entries by `RowLayout.positions`, padded with the position `PADDING`."""

    positions: Any
    samples: Any
    gains: Any
    is_sorted: bool = struct.field(pytree_node=False)


class ShardEntries(NamedTuple):
    """All entries in sorted order, with rows counted from the first row of one shard."""

    rows: jax.Array
    samples: jax.Array
    gains: jax.Array


@dataclass(frozen=True)
class XlaBackend(TableBackend):
    def stored_width(self, width: int) -> int:
        return tpu_width(width) if self.placement.on_tpu else width

    def pack(self, entries: Entries) -> PackedEntries:
        if entries.traced:
            return self._pack_traced(entries)
        placement, count = self.placement, len(entries.ids)
        capacity = self.fixed_capacity(entries) or self.agreed_capacity(count)
        padding = (0, round_up(capacity, placement.num_local_shards) - count)
        samples = entries.samples
        if placement.num_hosts > 1:
            examples, features = np.divmod(samples, self.table.num_features)
            samples = placement.host_examples[examples] * self.table.num_features + features
        # Sorting positions with their index attached is several times faster than argsort.
        keys = self.layout.positions(entries.ids).astype(np.int64) << 32 | np.arange(count)
        keys.sort()
        order = keys & 0xFFFFFFFF
        arrays = (
            np.pad((keys >> 32).astype(np.int32), padding, constant_values=PADDING),
            np.pad(samples[order].astype(np.int32), padding),
            np.pad(entries.gains[order], padding),
        )
        positions, samples, gains = map(placement.join_hosts, arrays)
        return PackedEntries(positions, samples, gains, is_sorted=placement.num_hosts == 1)

    def _pack_traced(self, entries: Entries) -> PackedEntries:
        if self.placement.num_hosts > 1:
            raise UserError("on a pod each host enqueues its own rows, so enqueue outside jit")
        positions = self.layout.positions(entries.ids)
        return PackedEntries(positions, entries.samples, entries.gains, is_sorted=False)

    def lookup(self, rows: jax.Array, packed: PackedEntries) -> jax.Array:
        placement, shape = self.placement, self.activation_shape

        def lookup_shard(rows: jax.Array, packed: PackedEntries) -> jax.Array:
            table = rows.reshape(-1, rows.shape[-1])
            own = _sum_bags(shape[0] * shape[1], table, self._own_entries(packed))[:, : shape[2]]
            if placement.splits_examples:
                own = jax.lax.psum_scatter(own, placement.axes, tiled=True)
            elif placement.axes:
                own = jax.lax.psum(own, placement.axes)
            return own.reshape(-1, *shape[1:])

        out_spec = placement.split if placement.splits_examples else P()
        in_specs = (placement.split, P())
        return placement.per_shard(lookup_shard, in_specs, out_spec)(rows, packed)

    def update(
        self,
        state: Arrays,
        packed: PackedEntries,
        gradients: jax.Array,
        coefficients: Arrays,
        enabled: jax.Array,
    ) -> Arrays:
        def update_shard(state: Arrays, shared: tuple[Any, ...]) -> Arrays:
            packed, gradients, coefficients, enabled = shared
            return _update_rows(
                state,
                self.layout.rows_per_shard,
                self._own_entries(packed),
                gradients.reshape(-1, self.table.dim),
                functools.partial(self._step_rows, coefficients),
                enabled,
            )

        spec = self.placement.split
        run = self.placement.per_shard(update_shard, (spec, P()), spec)
        return run(state, (packed, gradients, coefficients, enabled))

    def _step_rows(
        self, coefficients: Arrays, state: Arrays, rows: jax.Array, gradients: jax.Array
    ) -> Arrays:
        """Runs the optimizer on distinct `rows`, ignoring those past the end of the shard."""
        optimizer, dim = self.table.optimizer, self.table.dim
        widths = (dim, *(slot.width for slot in optimizer.slots(dim)))
        # Unit axes are dropped only here: XLA copies an array that is reshaped on entering a loop.
        tables = [array.reshape(-1, array.shape[-1]) for array in state]
        old = tuple(_take(x, rows)[:, :width] for x, width in zip(tables, widths, strict=True))
        new = optimizer.update(gradients, old, coefficients)
        return tuple(
            _put(table, rows, values).reshape(array.shape)
            for array, table, values in zip(state, tables, new, strict=True)
        )

    def _own_entries(self, packed: PackedEntries) -> ShardEntries:
        positions, samples, gains = packed.positions, packed.samples, packed.gains
        if not packed.is_sorted:
            positions, samples, gains = jax.lax.sort((positions, samples, gains), num_keys=1)
        rows = positions - self.placement.shard_index() * self.layout.rows_per_shard
        # One spare chunk lets the last slice start anywhere, and look one entry ahead.
        spare = (0, CHUNK_ENTRIES + 1)
        rows = jnp.pad(rows, spare, constant_values=PADDING)
        return ShardEntries(rows, jnp.pad(samples, spare), jnp.pad(gains, spare))


def _own_chunks(entries: ShardEntries, num_rows: int) -> tuple[jax.Array, jax.Array]:
    """Where this shard's run of entries starts, and how many chunks cover it."""
    start = jnp.sum(entries.rows < 0, dtype=jnp.int32)
    stop = jnp.sum(entries.rows < num_rows, dtype=jnp.int32)
    return start, (stop - start + CHUNK_ENTRIES - 1) // CHUNK_ENTRIES


def _slice(values: jax.Array, start: jax.Array, size: int = CHUNK_ENTRIES) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(values, start, size, allow_negative_indices=False)


def _take(table: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[rows].get(mode="clip", wrap_negative_indices=False)


def _put(table: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    padded = jnp.pad(values, ((0, 0), (0, table.shape[1] - values.shape[1])))
    return table.at[rows].set(padded, mode="drop", wrap_negative_indices=False)


def _add_entries(sums: jax.Array, table: jax.Array, entries: ShardEntries) -> jax.Array:
    """Adds each entry's weighted row to its sample, skipping the entries of other shards."""
    own = (entries.rows >= 0) & (entries.rows < len(table))
    samples = jnp.where(own, entries.samples, len(sums))
    weighted = entries.gains[:, None] * _take(table, entries.rows)
    return sums.at[samples].add(weighted, mode="drop", wrap_negative_indices=False)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_bags(num_samples: int, table: jax.Array, entries: ShardEntries) -> jax.Array:
    """One shard's share of the activations, [samples, dim]."""
    start, num_chunks = _own_chunks(entries, len(table))

    def add_chunk(chunk: jax.Array, sums: jax.Array) -> jax.Array:
        offset = start + chunk * CHUNK_ENTRIES
        return _add_entries(sums, table, ShardEntries(*(_slice(x, offset) for x in entries)))

    zeros = jnp.zeros((num_samples, table.shape[1]), table.dtype)
    return jax.lax.fori_loop(0, num_chunks, add_chunk, zeros)


@_sum_bags.defjvp
def _sum_bags_jvp(num_samples: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Differentiates the one-chunk form, since a loop of unknown length cannot be transposed."""
    sums = _sum_bags(num_samples, *primals)
    at_once = functools.partial(_add_entries, jnp.zeros_like(sums))
    return sums, jax.jvp(at_once, primals, tangents)[1]


def _update_rows(
    state: Arrays,
    num_rows: int,
    entries: ShardEntries,
    gradients: jax.Array,
    step_rows: Callable[[Arrays, jax.Array, jax.Array], Arrays],
    enabled: jax.Array,
) -> Arrays:
    """Sums each touched row's gradients and steps it once, in the chunk of its last entry."""
    dim = gradients.shape[1]
    start, num_chunks = _own_chunks(entries, num_rows)

    def update_chunk(chunk: jax.Array, carry: tuple[Arrays, jax.Array]) -> tuple[Arrays, jax.Array]:
        state, unfinished = carry
        offset = start + chunk * CHUNK_ENTRIES
        rows, samples, gains = (_slice(values, offset) for values in entries)
        is_last = (rows != _slice(entries.rows, offset + 1)) & (rows < num_rows)
        groups = jnp.cumsum(is_last, dtype=jnp.int32) - is_last
        num_finished = jnp.sum(is_last, dtype=jnp.int32)

        sums = jnp.zeros((CHUNK_ENTRIES + 1, dim), jnp.float32).at[0].set(unfinished)
        weighted = gains[:, None] * _take(gradients, samples)
        sums = sums.at[groups].add(weighted, indices_are_sorted=True, mode="promise_in_bounds")
        places = jnp.where(is_last, groups, CHUNK_ENTRIES)
        finished = jnp.full(CHUNK_ENTRIES, num_rows, jnp.int32).at[places].set(rows, mode="drop")

        def step_block(block: jax.Array, state: Arrays) -> Arrays:
            first = block * UPDATE_ROWS
            return step_rows(state, *(_slice(x, first, UPDATE_ROWS) for x in (finished, sums)))

        num_blocks = (num_finished + UPDATE_ROWS - 1) // UPDATE_ROWS
        return jax.lax.fori_loop(0, num_blocks, step_block, state), sums[num_finished]

    carry = (state, jnp.zeros(dim, jnp.float32))
    return jax.lax.fori_loop(0, jnp.where(enabled, num_chunks, 0), update_chunk, carry)[0]
