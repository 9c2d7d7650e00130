"""How shards move between the devices of a ring. All of it runs inside `shard_map`.

Device i holds the i-th of equal, consecutive shards of a row. Arrays have their length last.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from tpuframe.kernels.ring.block import Keys, Queries

Tree = TypeVar("Tree")


class Sides(NamedTuple):
    """Something for a shard's queries and something for its keys. Either may be None."""

    queries: Any
    keys: Any


class Totals(NamedTuple):
    """What blocks of attention add up to: for their queries, their keys and the bias."""

    queries: Any
    keys: Any = None
    bias: Any = None


Work = Callable[[Queries, Keys, jax.Array], Totals]
"""Computes one block. The last argument says whether its keys come before its queries."""


@dataclasses.dataclass(frozen=True)
class Ring:
    axis: str
    size: int

    def shifted(self, tree: Tree, by: int = 1) -> Tree:
        """What the device `by` places earlier holds."""
        pairs = [(i, (i + by) % self.size) for i in range(self.size)]
        return jax.lax.ppermute(tree, self.axis, pairs)

    def gathered(self, tree: Tree) -> Tree:
        return jax.tree.map(
            lambda x: jax.lax.all_gather(x, self.axis, axis=x.ndim - 1, tiled=True), tree
        )

    def scattered(self, x: jax.Array) -> jax.Array:
        """This device's shard of the sum of all devices' `x`."""
        return jax.lax.psum_scatter(x, self.axis, scatter_dimension=x.ndim - 1, tiled=True)

    def own_shard(self, x: jax.Array, margin: int = 0) -> jax.Array:
        """This device's part of a whole row, which has `margin` more positions than its shards."""
        length = (x.shape[-1] - margin) // self.size
        start = jax.lax.axis_index(self.axis) * length
        return jax.lax.dynamic_slice_in_dim(x, start, length + margin, axis=-1)

    def with_halo(self, x: jax.Array, halo: tuple[int, int]) -> jax.Array:
        """The shard with so many positions before and after it. Beyond the row they are zeros."""
        before = [self._neighbouring(x, halo[0], 1)] if halo[0] else []
        after = [self._neighbouring(x, halo[1], -1)] if halo[1] else []
        return jnp.concatenate([*before, x, *after], axis=-1)

    def _neighbouring(self, x: jax.Array, count: int, direction: int) -> jax.Array:
        """The `count` positions just before the shard if `direction` is 1, or after it if -1."""
        pairs = [(i, i + direction) for i in range(self.size) if 0 <= i + direction < self.size]
        nearest = slice(-count, None) if direction == 1 else slice(count)
        if count <= x.shape[-1]:
            return jax.lax.ppermute(x[..., nearest], self.axis, pairs)

        def hop(x: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            x = jax.lax.ppermute(x, self.axis, pairs)
            return x, x

        _, shards = jax.lax.scan(hop, x, length=-(-count // x.shape[-1]), reverse=direction == 1)
        return jnp.moveaxis(shards, 0, -2).reshape(*x.shape[:-1], -1)[..., nearest]

    def circulate(
        self,
        own: Sides,
        halo: tuple[int, int],
        causal: bool,
        work: Work,
        add: Callable[[Any, Any], Any],
        nothing: Totals,
    ) -> Totals:
        """Adds up `work` over all pairs of different shards, without the keys of the queries' halo.

        At step d, each device is visited by the shard of the device d places before it. Totals
        that belong to a visitor follow it, and return home at the end.

        Without a mask, keys visit and a full turn covers all pairs. Under a causal mask only the
        later shard of a pair asks, so a full turn would leave the early devices idle. Instead both
        sides of a shard travel, for half a turn. A visitor that has passed the end of the row meets
        earlier shards, and uses its queries on their keys. So every device computes one block in
        every step.

        Args:
            own: This device's `Queries` and `Keys`.
            add: Adds a block's result to a total. It is applied to each field of `Totals`.
            nothing: The totals of no block.
        """
        me, steps = jax.lax.axis_index(self.axis), self.size // 2 if causal else self.size - 1
        length = own.keys.ids.shape[-1]
        index = jnp.arange(length)

        def plus(total: Any, term: Any, where: Any = True) -> Any:
            return None if total is None else _select(where, add(total, term), total)

        def step(state: tuple[Sides, Totals, Sides], distance: jax.Array) -> tuple[Any, None]:
            visitor, kept, following = state
            # Neither transfer depends on this step's block, so both run behind it.
            upcoming, following = self.shifted((visitor, following))
            source = (me - distance) % self.size
            visitor_asks: Any = source > me if causal else False
            host_asks: Any = source < me if causal else True
            queries = _select(visitor_asks, visitor.queries, own.queries)
            keys = _select(visitor_asks, own.keys, visitor.keys)
            shards_ahead = jnp.where(visitor_asks, me - source, source - me)
            position = shards_ahead * length + index  # Of each key, from the first query.
            counts = (position < -halo[0]) | (position >= length + halo[1])
            if causal:  # Shards that lie opposite each other meet twice, and share the block.
                counts &= (2 * distance < self.size) | ((index < length // 2) == visitor_asks)
            keys = keys._replace(ids=jnp.where(counts, keys.ids, 0))
            found = work(queries, keys, shards_ahead < 0)
            kept = Totals(
                plus(kept.queries, found.queries, host_asks),
                plus(kept.keys, found.keys, visitor_asks),
                plus(kept.bias, found.bias),
            )
            following = Sides(
                plus(following.queries, found.queries, visitor_asks),
                plus(following.keys, found.keys, host_asks),
            )
            return (upcoming, kept, following), None

        def travelling(sides: Sides | Totals) -> Sides:
            return Sides(sides.queries if causal else None, sides.keys)

        start = self.shifted(travelling(own)), nothing, travelling(nothing)
        (_, kept, following), _ = jax.lax.scan(step, start, jnp.arange(1, steps + 1))
        home = self.shifted(following, -steps)
        queries = add(kept.queries, home.queries) if causal else kept.queries
        return Totals(queries, plus(kept.keys, home.keys) if causal else home.keys, kept.bias)


def _select(condition: jax.Array | bool, if_true: Tree, if_false: Tree) -> Tree:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
