"""The all-to-all exchange: a device asks the owners for the distinct rows of its own examples.

It goes in rounds, each with room for `slots` rows from every device to every other. A round takes,
for each owner, the rows below a cut-off that all devices agree on, so all the gradients of a row
arrive together. A skewed batch takes more rounds, and loses nothing.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from tpuframe.embedding import rows
from tpuframe.embedding.entries import Entries
from tpuframe.embedding.optimizers import Arrays
from tpuframe.embedding.rows import PADDING, Rule, ShardEntries

# With rounds no larger than this, a large batch pays for its distinct rows and not its padding.
_ROWS_A_ROUND = 16384
_FEWEST_SLOTS = 32


class RoutedEntries(struct.PyTreeNode):
    """Each device's distinct positions in order, and its entries, which index them."""

    distinct: Any
    indices: Any
    samples: Any
    gains: Any
    slots: int = struct.field(pytree_node=False)


def _fullest_route(entries: int, shards: int) -> int:
    """The most rows that one device is likely to want of another: Bernstein's bound."""
    mean, tail = entries / shards, 2 * math.log(shards)
    return min(entries, math.ceil(mean + math.sqrt(2 * mean * tail) + tail / 3))


def moves_fewer_bytes(entries: int, samples: int, shards: int, dim: int) -> bool:
    """Than showing every device the whole batch, for so many entries and samples a device."""
    return _fullest_route(entries, shards) * (2 * dim + 2) < 2 * dim * samples + 3 * entries


def slots_for(entries: int, shards: int) -> int:
    return min(_fullest_route(entries, shards), max(_ROWS_A_ROUND // shards, _FEWEST_SLOTS))


def pack(entries: Entries, devices: int, samples_each: int, capacity: int) -> list[np.ndarray]:
    """A host's share of the arrays of `RoutedEntries`, from entries whose ids are positions."""
    device, samples = np.divmod(entries.samples, samples_each)
    keys = device.astype(np.int64) << 32 | entries.ids
    order = np.argsort(keys)
    keys, device = keys[order], device[order]
    firsts = np.searchsorted(keys, np.arange(devices, dtype=np.int64) << 32)[device]
    ranks = np.cumsum(np.diff(keys, prepend=-1) != 0)
    indices, places = ranks - ranks[firsts], np.arange(len(keys)) - firsts

    def spread(at: np.ndarray, values: np.ndarray, fill: Any) -> np.ndarray:
        result = np.full(devices * capacity, fill)
        result[device * capacity + at] = values
        return result

    padding = np.int32(PADDING)
    return [
        spread(indices, entries.ids[order], padding),
        spread(places, indices, padding),
        spread(places, samples[order], padding),
        spread(places, entries.gains[order], np.float32(0)),
    ]


@dataclass(frozen=True)
class Router:
    """One device's side of the exchange, inside `shard_map`."""

    axes: tuple[str, ...]
    shards: int
    rows_per_shard: int
    dim: int
    slots: int

    def lookup(self, tables: Arrays, packed: RoutedEntries, num_samples: int) -> jax.Array:
        fetched = _fetch(self, tables, packed.distinct)
        entries = ShardEntries(packed.indices, packed.samples, packed.gains)
        return rows.sum_bags(num_samples, (fetched,), entries)

    def update(
        self,
        states: Sequence[Arrays],
        rules: Sequence[Rule],
        packed: RoutedEntries,
        gradients: jax.Array,
        enabled: jax.Array,
    ) -> list[Arrays]:
        by_row = ShardEntries(packed.samples, packed.indices, packed.gains)
        sums = rows.sum_bags(len(packed.distinct), (gradients,), by_row)

        def step(states: list[Arrays], sent: jax.Array, received: ShardEntries) -> list[Arrays]:
            return rows.update_rows(
                states, rules, received, self.swap(rows.take(sums, sent)), enabled
            )

        return self.in_rounds(packed.distinct, step, list(states))

    def swap(self, x: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(x, self.axes, 0, 0, tiled=True)

    def in_rounds(self, distinct: jax.Array, function: Callable[..., Any], value: Any) -> Any:
        """Folds `function(value, sent, received)` over the rounds.

        `sent` has the index into `distinct` of each slot, and `received` the rows that other
        devices have named here, with their slots as samples.
        """
        first_rows = jnp.arange(self.shards + 1, dtype=jnp.int32) * self.rows_per_shard
        bounds = jnp.searchsorted(distinct, first_rows).astype(jnp.int32)

        def one_round(carry: tuple[Any, jax.Array, Any]) -> tuple[Any, jax.Array, Any]:
            _, starts, value = carry
            at = starts[:, None] + jnp.arange(self.slots + 1, dtype=jnp.int32)
            wanted = rows.take(distinct, at) - first_rows[:-1, None]
            wanted = jnp.where(at < bounds[1:, None], wanted, PADDING)
            cut_offs = jax.lax.pmin(wanted[:, -1], self.axes)
            goes = wanted[:, :-1] < cut_offs[:, None]
            named = self.swap(jnp.where(goes, wanted[:, :-1], PADDING).ravel())
            named, slots = jax.lax.sort((named, jnp.arange(len(named))), num_keys=1)
            received = ShardEntries(named, slots, jnp.ones(len(named), jnp.float32))
            value = function(value, jnp.where(goes, at[:, :-1], PADDING).ravel(), received)
            return (cut_offs != PADDING).any(), starts + goes.sum(1, dtype=jnp.int32), value

        return jax.lax.while_loop(lambda carry: carry[0], one_round, (True, bounds[:-1], value))[2]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fetch(router: Router, tables: Arrays, distinct: jax.Array) -> jax.Array:
    """The row of each distinct position, from whichever shard has it."""

    def step(fetched: jax.Array, sent: jax.Array, received: ShardEntries) -> jax.Array:
        answers = rows.sum_bags(len(sent), tables, received)[:, : router.dim]
        return fetched.at[sent].set(router.swap(answers), mode="drop", wrap_negative_indices=False)

    return router.in_rounds(distinct, step, jnp.zeros((len(distinct), router.dim), jnp.float32))


@_fetch.defjvp
def _fetch_jvp(router: Router, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """In one exchange of everything, since a loop of unknown length cannot be transposed."""
    wanted = jax.lax.all_gather(primals[1], router.axes, tiled=True)
    own = wanted - jax.lax.axis_index(router.axes) * router.rows_per_shard
    entries = ShardEntries(own, jnp.arange(len(own)), jnp.ones(len(own), jnp.float32))
    answers = rows.sum_bags_at_once(len(own), tangents[0], entries)[:, : router.dim]
    return _fetch(router, *primals), jax.lax.psum_scatter(answers, router.axes, tiled=True)
