"""The forward and the backward pass of attention over a split row, on one device.

T5's bias is the same for all keys beyond `max_distance`. So a device first attends to its own shard
and a halo of that many keys on each side, with the real bias. All other keys come round the ring,
and need only one number for each head and direction. Under a sliding window, the halo is all that
a device can see. Where one side of the attention is short, gathering it is quicker than any ring.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from tpuframe.kernels.flash.backward import Gradients
from tpuframe.kernels.relative_bias import bias_at
from tpuframe.kernels.ring.block import Block, Keys, Queries, Softmax
from tpuframe.kernels.ring.exchange import Ring, Sides, Totals
from tpuframe.parallel.mesh_config import GATHERED_LENGTH


@dataclasses.dataclass(frozen=True)
class GatheredQueries:
    """Short targets that read a long input: every device answers all queries from its own keys."""

    ring: Ring
    block: Block

    def forward(self, queries: Queries, keys: Keys, _table: None) -> Softmax:
        ring = self.ring
        out, logsumexp = self.block.forward(ring.gathered(queries), keys, None)
        peak = jax.lax.pmax(logsumexp, ring.axis)
        weight = jnp.exp(logsumexp - peak)
        total = jax.lax.psum(weight, ring.axis)
        return Softmax(
            ring.scattered(out * (weight / total)), ring.own_shard(peak + jnp.log(total))
        )

    def backward(self, queries: Queries, keys: Keys, _table: None) -> Gradients:
        found = self.block.backward(self.ring.gathered(queries), keys, None)
        return found._replace(q=self.ring.scattered(found.q.astype(jnp.float32)))


@dataclasses.dataclass(frozen=True)
class NearKeys:
    """Attention to the device's own keys and those of a halo."""

    ring: Ring
    block: Block
    halo: tuple[int, int]
    """How many positions before and after its shard a device reads."""

    def forward(self, queries: Queries, keys: Keys, table: jax.Array | None) -> Softmax:
        return self._near_block.forward(queries, jax.tree.map(self._widened, keys), table)

    def backward(self, queries: Queries, keys: Keys, table: jax.Array | None) -> Gradients:
        found = self._near_block.backward(queries, jax.tree.map(self._widened, keys), table)

        def sent_back(x: jax.Array, gradient: jax.Array) -> jax.Array:
            return jax.vjp(self._widened, x.astype(jnp.float32))[1](gradient.astype(jnp.float32))[0]

        return found._replace(k=sent_back(keys.k, found.k), v=sent_back(keys.v, found.v))

    @property
    def _near_block(self) -> Block:
        return dataclasses.replace(self.block, q_offset=self.halo[0])

    def _widened(self, x: jax.Array) -> jax.Array:
        return self.ring.with_halo(x, self.halo)


@dataclasses.dataclass(frozen=True)
class GatheredKeys(NearKeys):
    """Attention to all keys of a short row.

    The kernels need the queries at the same offset on every device. So if positions matter, the
    row is placed in a halo that is wide enough for the first device and for the last.
    """

    def _widened(self, x: jax.Array) -> jax.Array:
        row = self.ring.gathered(x)
        if not any(self.halo):
            return row
        padded = jnp.pad(row, [(0, 0)] * (x.ndim - 1) + [self.halo])
        return self.ring.own_shard(padded, margin=sum(self.halo))


@dataclasses.dataclass(frozen=True)
class CirculatedKeys(NearKeys):
    """Attention to the halo, and then to all other keys, a shard at a time."""

    def forward(self, queries: Queries, keys: Keys, table: jax.Array | None) -> Softmax:
        near, far_bias = super().forward(queries, keys, table), self._far_bias(table)

        def work(queries: Queries, keys: Keys, is_before: jax.Array) -> Totals:
            return Totals(self._far_block.forward(queries, keys, _side(far_bias, is_before)))

        far = self._circulate(queries, keys, work, Softmax.merged, Totals(near.empty_like()))
        return near.merged(far.queries)

    def backward(self, queries: Queries, keys: Keys, table: jax.Array | None) -> Gradients:
        found = super().backward(queries, keys, table)
        far_bias, to_table = jax.vjp(self._far_bias, table)

        def work(queries: Queries, keys: Keys, is_before: jax.Array) -> Totals:
            bias, to_both_sides = jax.vjp(lambda both: _side(both, is_before), far_bias)
            dq, dk, dv, dbias = self._far_block.backward(queries, keys, bias)
            return Totals(dq, (dk, dv), *to_both_sides(dbias))

        shapes = Totals(found.q, (found.k, found.v), far_bias)
        zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), shapes)
        far = self._circulate(queries, keys, work, _added, zeros)
        return _added(found, Gradients(far.queries, *far.keys, *to_table(far.bias)))

    @property
    def _far_block(self) -> Block:
        return dataclasses.replace(self.block, options=self.block.options._replace(causal=False))

    def _far_bias(self, table: jax.Array | None) -> jax.Array | None:
        """[heads, 2]: the bias of the keys before the halo, and of those after it."""
        if table is None:
            return None
        bidirectional, reach = self.block.options.bidirectional, self.block.options.max_distance
        distances = np.array([-reach, reach])
        return bias_at(table, distances, bidirectional=bidirectional, max_distance=reach)

    def _circulate(self, queries: Queries, keys: Keys, *how: Any) -> Totals:
        return self.ring.circulate(Sides(queries, keys), self.halo, self.block.options.causal, *how)


def _side(far_bias: jax.Array | None, is_before: jax.Array) -> jax.Array | None:
    return None if far_bias is None else jnp.where(is_before, far_bias[:, 0], far_bias[:, 1])


def _added(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


Method = GatheredQueries | NearKeys


def choose_method(ring: Ring, block: Block, q_shard: int, k_shard: int, has_bias: bool) -> Method:
    """For shards of these lengths, which are equal if a bias or a mask goes by position."""
    options, others = block.options, (ring.size - 1) * k_shard
    has_few_keys = ring.size * k_shard <= GATHERED_LENGTH

    def halo(before: int, after: int) -> tuple[int, int]:
        return min(before, others), 0 if options.causal else min(after, others)

    if options.window:
        return NearKeys(ring, block, halo(*options.window))
    if not (has_bias or options.causal):
        has_few_queries = ring.size * q_shard <= max(GATHERED_LENGTH, k_shard)
        if has_few_queries and q_shard < k_shard:
            return GatheredQueries(ring, block)
        return (GatheredKeys if has_few_keys else CirculatedKeys)(ring, block, (0, 0))
    reach = options.max_distance if has_bias else 0
    if has_few_keys or reach >= others:
        return GatheredKeys(ring, block, halo(others, others))
    return CirculatedKeys(ring, block, halo(reach, reach))


# Autodiff would keep every visiting shard for the backward pass, which is the whole row.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(method: Method, queries: Queries, keys: Keys, table: Any) -> Softmax:
    """This device's shard of the result. The log-sum-exp is None unless the options ask for it."""
    return _forward(method, queries, keys, table)[0]


def _forward(method: Method, queries: Queries, keys: Keys, table: Any) -> tuple[Softmax, Any]:
    out, logsumexp = method.forward(queries, keys, table)
    result = Softmax(
        *(checkpoint_name(x, "attention_core") for x in (out.astype(keys.v.dtype), logsumexp))
    )
    returned = result if method.block.options.return_logsumexp else Softmax(result.out, None)
    return returned, (queries._replace(result=result), keys, table)


def _backward(method: Method, saved: Any, cotangent: Softmax) -> tuple[Any, Any, Any]:
    queries, keys, table = saved
    found = method.backward(queries._replace(cotangent=cotangent), keys, table)
    dq, dk, dv = (x.astype(queries.q.dtype) for x in found[:3])
    no_ids: Any = None
    return Queries(dq, no_ids), Keys(dk, dv, no_ids), found.bias


attend.defvjp(_forward, _backward)
