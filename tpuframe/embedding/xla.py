"""The backend for every device: gathers and scatters in XLA, under `shard_map`.

Tables of one width form a stack, whose ids, rows and gradients travel together. They are routed to
their owners where that moves fewer bytes. Otherwise every shard sees all entries, sorted so that
its own form one run.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import PartitionSpec as P

from tpuframe.embedding import routing, rows
from tpuframe.embedding.backend import SMALLEST_CAPACITY, Stack, TableBackend
from tpuframe.embedding.entries import Entries
from tpuframe.embedding.layout import round_up, tpu_width
from tpuframe.embedding.optimizers import Arrays
from tpuframe.embedding.routing import RoutedEntries, Router
from tpuframe.embedding.rows import PADDING, Rule, ShardEntries
from tpuframe.embedding.table import MAX_VOCABULARY_SIZE
from tpuframe.errors import UserError


class GatheredEntries(struct.PyTreeNode):
    """The whole batch's entries by position, padded with the position `PADDING`."""

    positions: Any
    samples: Any
    gains: Any
    is_sorted: bool = struct.field(pytree_node=False)


Packed = GatheredEntries | RoutedEntries


@dataclass(frozen=True)
class XlaBackend(TableBackend):
    def stored_width(self, width: int) -> int:
        return tpu_width(width) if self.placement.on_tpu else width

    @classmethod
    def stacks(cls, backends: Sequence[TableBackend]) -> tuple[Stack, ...]:
        groups: dict[tuple[int, bool], list[list[TableBackend]]] = {}
        for each in backends:
            alike = groups.setdefault((each.table.dim, not each.table.max_ids_per_example), [[]])
            stored = sum(b.layout.rows_per_shard for b in [*alike[-1], each])
            if alike[-1] and stored * each.placement.num_shards > MAX_VOCABULARY_SIZE:
                alike.append([])  # Positions are int32.
            alike[-1].append(each)
        return tuple(XlaStack(tuple(group)) for alike in groups.values() for group in alike)


@dataclass(frozen=True)
class XlaStack(Stack):
    """Its features, and each shard's rows, are numbered on from one table to the next."""

    @cached_property
    def _first_rows(self) -> list[int]:
        return [0, *itertools.accumulate(each.layout.rows_per_shard for each in self.members)]

    @cached_property
    def _first_features(self) -> list[int]:
        return [0, *itertools.accumulate(each.table.num_features for each in self.members)]

    def pack(self, parts: Sequence[Entries]) -> Packed:
        placement, entries = self.placement, self._joined(parts)
        if entries.traced:
            if placement.num_hosts > 1:
                raise UserError("on a pod each host enqueues its own rows, so enqueue outside jit")
            return GatheredEntries(entries.ids, entries.samples, entries.gains, is_sorted=False)
        limits = [each.fixed_capacity(part) for each, part in zip(self.members, parts, strict=True)]
        fixed = sum(filter(None, limits))
        if placement.splits_examples and (routed := self._pack_routed(entries, fixed)):
            return routed
        capacity = fixed or self.members[0].agreed_capacity(len(entries.ids))
        return self._pack_gathered(entries, capacity)

    def lookup(self, tables: Arrays, packed: Packed) -> Arrays:
        placement, dim = self.placement, self.members[0].table.dim
        samples = placement.batch_size * self._first_features[-1]

        def lookup_shard(stored: Arrays, packed: Packed) -> Arrays:
            tables = tuple(x.reshape(-1, x.shape[-1]) for x in stored)
            if isinstance(packed, RoutedEntries):
                sums = self._router(packed).lookup(tables, packed, samples // placement.num_shards)
            else:
                sums = rows.sum_bags(samples, tables, self._own_entries(packed))[:, :dim]
                if placement.splits_examples:
                    sums = jax.lax.psum_scatter(sums, placement.axes, tiled=True)
                elif placement.axes:
                    sums = jax.lax.psum(sums, placement.axes)
            return self._by_table(sums.reshape(-1, self._first_features[-1], dim))

        in_specs = (placement.split, self._spec(packed))
        return placement.per_shard(lookup_shard, in_specs, placement.by_example)(tables, packed)

    def update(
        self,
        states: Sequence[Arrays],
        packed: Packed,
        gradients: Arrays,
        step: jax.Array,
        enabled: jax.Array,
    ) -> list[Arrays]:
        placement, optimizers = self.placement, [each.table.optimizer for each in self.members]

        def update_shard(
            states: Sequence[Arrays], packed: Packed, gradients: Arrays, shared: Any
        ) -> list[Arrays]:
            coefficients, enabled = shared
            rules = [Rule(each, coefficients[distinct.index(each)]) for each in optimizers]
            joined = jnp.concatenate(gradients, axis=1).reshape(-1, gradients[0].shape[-1])
            if isinstance(packed, RoutedEntries):
                return self._router(packed).update(states, rules, packed, joined, enabled)
            if placement.splits_examples:
                joined = jax.lax.all_gather(joined, placement.axes, tiled=True)
            return rows.update_rows(states, rules, self._own_entries(packed), joined, enabled)

        distinct = list(dict.fromkeys(optimizers))
        shared = [each.coefficients(step) for each in distinct], enabled
        in_specs = (placement.split, self._spec(packed), placement.by_example, P())
        run = placement.per_shard(update_shard, in_specs, placement.split)
        return run(states, packed, gradients, shared)

    def _joined(self, parts: Sequence[Entries]) -> Entries:
        """One table's entries, with positions for ids: `shard * rows_per_shard + row`."""
        if len(parts) == 1:
            return parts[0]._replace(ids=self.members[0].layout.positions(parts[0].ids))
        xp: Any = jnp if any(part.traced for part in parts) else np
        moved = []
        firsts = zip(self._first_rows, self._first_features, strict=True)
        for each, part, (row, feature) in zip(self.members, parts, firsts, strict=False):
            shards, *_, own_rows = each.layout.index(part.ids)
            others = self._first_features[-1] - each.table.num_features
            samples = part.samples + part.samples // each.table.num_features * others + feature
            moved.append((samples, shards * self._first_rows[-1] + own_rows + row, part.gains))
        return Entries(*map(xp.concatenate, zip(*moved, strict=True)))

    def _pack_routed(self, entries: Entries, fixed: int) -> RoutedEntries | None:
        """None where the other exchange is cheaper. Every host comes to the same choice."""
        placement, dim = self.placement, self.members[0].table.dim
        shards, devices = placement.num_shards, placement.num_local_shards
        samples = placement.batch_size // shards * self._first_features[-1]
        fullest = int(np.bincount(entries.samples // samples, minlength=1).max())
        if fixed:
            expected = capacity = fixed // devices
            # The limit is a host's average, and hosts cannot tell each other of a fuller device.
            while capacity < (fixed if placement.num_hosts > 1 else fullest):
                capacity *= 2
        else:
            needed = max(placement.largest_on_any_host(fullest), SMALLEST_CAPACITY // shards, 1)
            expected = capacity = 1 << (needed - 1).bit_length()
        if not routing.moves_fewer_bytes(expected, samples, shards, dim):
            return None
        arrays = routing.pack(entries, devices, samples, capacity)
        distinct, indices, own_samples, gains = map(placement.join_hosts, arrays)
        slots = routing.slots_for(expected, shards)
        return RoutedEntries(distinct, indices, own_samples, gains, slots)

    def _pack_gathered(self, entries: Entries, capacity: int) -> GatheredEntries:
        placement, count, samples = self.placement, len(entries.ids), entries.samples
        padding = (0, round_up(capacity, placement.num_local_shards) - count)
        if placement.num_hosts > 1:
            examples, features = np.divmod(samples, self._first_features[-1])
            samples = placement.host_examples[examples] * self._first_features[-1] + features
        # Sorting positions with their index attached is several times faster than argsort.
        keys = entries.ids.astype(np.int64) << 32 | np.arange(count)
        keys.sort()
        order = keys & 0xFFFFFFFF
        arrays = (
            np.pad((keys >> 32).astype(np.int32), padding, constant_values=PADDING),
            np.pad(samples[order].astype(np.int32), padding),
            np.pad(entries.gains[order], padding),
        )
        positions, samples, gains = map(placement.join_hosts, arrays)
        return GatheredEntries(positions, samples, gains, is_sorted=placement.num_hosts == 1)

    def _spec(self, packed: Packed) -> P:
        return self.placement.split if isinstance(packed, RoutedEntries) else P()

    def _router(self, packed: RoutedEntries) -> Router:
        placement, dim = self.placement, self.members[0].table.dim
        return Router(placement.axes, placement.num_shards, self._first_rows[-1], dim, packed.slots)

    def _by_table(self, activations: jax.Array) -> Arrays:
        if len(self.members) == 1:
            return (activations,)
        return tuple(
            jax.lax.dynamic_slice_in_dim(
                activations, rows.opaque(first), stop - first, 1, allow_negative_indices=False
            )
            for first, stop in itertools.pairwise(self._first_features)
        )

    def _own_entries(self, packed: GatheredEntries) -> ShardEntries:
        positions, samples, gains = packed.positions, packed.samples, packed.gains
        if not packed.is_sorted:
            positions, samples, gains = jax.lax.sort((positions, samples, gains), num_keys=1)
        first_row = self.placement.shard_index() * self._first_rows[-1]
        return ShardEntries(positions - first_row, samples, gains)
