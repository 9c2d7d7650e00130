"""Attention between one shard of queries and one of keys, as a share of a larger softmax.

Every array has its length last, as the flash kernels want it, so nothing is transposed on its way
round the ring.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpuframe.kernels import attention
from tpuframe.kernels.flash.api import Options, kernel_settings
from tpuframe.kernels.flash.backward import Gradients, Saved, backward
from tpuframe.kernels.flash.bias import BiasLayout, bias_blocks
from tpuframe.kernels.flash.forward import LOWEST, forward
from tpuframe.kernels.flash.tile import Inputs, Settings
from tpuframe.kernels.flash.tiling import LANES
from tpuframe.kernels.relative_bias import dense_bias


class Softmax(NamedTuple):
    """Attention over some of the keys."""

    out: jax.Array
    """[batch, heads, value_dim, length]"""
    logsumexp: Any
    """float32[batch, heads, 1, length]. It is `LOWEST` for a query that has seen no key."""

    def empty_like(self) -> "Softmax":
        return Softmax(jnp.zeros_like(self.out, jnp.float32), jnp.full_like(self.logsumexp, LOWEST))

    def merged(self, other: "Softmax") -> "Softmax":
        """Attention over the keys of both, in float32."""
        share = jax.nn.sigmoid(self.logsumexp - other.logsumexp)
        out = share * self.out + (1 - share) * other.out
        return Softmax(out, jnp.logaddexp(self.logsumexp, other.logsumexp))


class Queries(NamedTuple):
    q: jax.Array
    """[batch, heads, head_dim, length]"""
    ids: jax.Array
    """int32[batch, 1, length]"""
    result: Any = None
    """In the backward pass, the `Softmax` over all the keys of the row."""
    cotangent: Any = None
    """In the backward pass, the gradient of `result`. That of an unused log-sum-exp is None."""


class Keys(NamedTuple):
    k: jax.Array
    """[batch, kv_heads, head_dim, length]"""
    v: jax.Array
    ids: jax.Array


@dataclasses.dataclass(frozen=True)
class KernelBlock:
    """A block on the flash kernels.

    A `bias` is T5's table, [buckets, heads], or for keys so far away that they all share a bucket,
    that bucket's [heads].
    """

    options: Options
    q_offset: int = 0
    """The index of the key that stands at the first query's position."""

    def forward(self, queries: Queries, keys: Keys, bias: jax.Array | None) -> Softmax:
        settings = self._settings(queries, keys, bias)
        out, normalizers = forward(settings, _inputs(queries, keys, _expanded(bias, settings)))
        return Softmax(out, normalizers.sum(2, keepdims=True))

    def backward(self, queries: Queries, keys: Keys, bias: jax.Array | None) -> Gradients:
        settings = self._settings(queries, keys, bias)
        blocks, to_table = jax.vjp(lambda bias: _expanded(bias, settings), bias)
        out, logsumexp = queries.result
        normalizers = jnp.concatenate([logsumexp, jnp.zeros_like(logsumexp)], axis=2)
        saved = Saved(out, normalizers, *queries.cotangent)
        found = backward(settings, _inputs(queries, keys, blocks), saved)
        return found._replace(bias=to_table(found.bias)[0])

    def _settings(self, queries: Queries, keys: Keys, bias: jax.Array | None) -> Settings:
        layout, buckets = None, (self.options.bidirectional, self.options.max_distance)
        if bias is not None and bias.ndim == 1:
            layout = BiasLayout(0, 0, 0, *buckets)
        elif bias is not None:
            lengths = queries.q.shape[-1], keys.k.shape[-1]
            layout = BiasLayout.covering(*lengths, self.q_offset, len(bias), *buckets)
        return kernel_settings(self.options, queries.q, keys.v, layout, self.q_offset)


def _expanded(bias: jax.Array | None, settings: Settings) -> jax.Array | None:
    """The bias as the kernels read it: [heads, block, key, query]."""
    if bias is None or settings.bias is None:
        return None
    if bias.ndim == 1:
        return jnp.broadcast_to(bias[:, None, None, None], (len(bias), 1, LANES, LANES))
    return bias_blocks(bias, settings.bias)


def _inputs(queries: Queries, keys: Keys, bias: jax.Array | None) -> Inputs:
    return Inputs(queries.q, keys.k, keys.v, bias, queries.ids, keys.ids, None)


@dataclasses.dataclass(frozen=True)
class PlainBlock:
    """`KernelBlock` in plain JAX, which holds the block's scores in memory."""

    options: Options
    q_offset: int = 0

    def forward(self, queries: Queries, keys: Keys, bias: jax.Array | None) -> Softmax:
        scores = self._masked(self._scores(queries.q, keys.k, bias), queries, keys)
        peak = scores.max(2, keepdims=True, initial=LOWEST)
        weights = jnp.exp(scores - peak)
        total = jnp.maximum(weights.sum(2, keepdims=True), 1)  # It is 0 where no key is seen.
        return Softmax(_values(keys.v, weights) / total, peak + jnp.log(total))

    def backward(self, queries: Queries, keys: Keys, bias: jax.Array | None) -> Gradients:
        (out, logsumexp), (dout, dlogsumexp) = queries.result, queries.cotangent
        scores, from_scores = jax.vjp(self._scores, queries.q, keys.k, bias)
        weights = jnp.exp(self._masked(scores, queries, keys) - logsumexp)
        dout = dout.astype(jnp.float32)
        dv, dweights = jax.vjp(_values, keys.v, weights)[1](dout)
        # This equals the sum of `weights * dweights` over all keys, in this block or not.
        mean_dweight = (out * dout).sum(2, keepdims=True)
        mean_dweight -= 0 if dlogsumexp is None else dlogsumexp
        dq, dk, dbias = from_scores(weights * (dweights - mean_dweight))
        return Gradients(dq, dk, dv, dbias)

    def _scores(self, q: jax.Array, k: jax.Array, bias: jax.Array | None) -> jax.Array:
        """float32[batch, heads, key, query]"""
        options = self.options
        scores = _contract("bhdk,bhdq->bhkq", k, q) * options.scale
        if bias is not None and bias.ndim == 1:
            scores += bias[:, None, None]
        elif bias is not None:
            scores += dense_bias(
                *(bias, q.shape[-1], k.shape[-1]),
                bidirectional=options.bidirectional,
                max_distance=options.max_distance,
                q_offset=self.q_offset,
            ).mT
        cap = options.soft_cap
        return scores if cap is None else cap * jnp.tanh(scores / cap)

    def _masked(self, scores: jax.Array, queries: Queries, keys: Keys) -> jax.Array:
        q_length, k_length, options = queries.q.shape[-1], keys.k.shape[-1], self.options
        q_ids, kv_ids = queries.ids[:, 0], keys.ids[:, 0]
        seen: Any = attention.visible(
            q_length, k_length, options.causal, q_ids, kv_ids, options.window, self.q_offset
        )
        return jnp.where(seen.mT, scores, -jnp.inf)


def _values(v: jax.Array, weights: jax.Array) -> jax.Array:
    return _contract("bhdk,bhkq->bhdq", v, weights.astype(v.dtype))


def _contract(equation: str, grouped: jax.Array, other: jax.Array) -> jax.Array:
    """`grouped` holds keys or values, whose heads each serve a group of the heads of `other`."""
    return jnp.einsum(
        equation,
        jnp.repeat(grouped, other.shape[1] // grouped.shape[1], axis=1),
        other,
        precision=attention.matmul_precision(grouped.dtype),
        preferred_element_type=jnp.float32,
    )


Block = KernelBlock | PlainBlock
