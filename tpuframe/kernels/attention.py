"""T5 attention in plain JAX: the definition that fused paths match, and the parts they share."""

import functools
import math
import numbers
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from tpuframe.kernels.hashing import keep_mask
from tpuframe.kernels.relative_bias import dense_bias

Window = tuple[int, int]
"""How far a query sees to its left and to its right."""

_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
_check_shape = functools.partial(chex.assert_shape, exception_type=ValueError)


class TokenOrigins(NamedTuple):
    """Where the tokens of packed rows came from, which decides their dropout masks."""

    examples: jax.Array
    """[batch, length]: the number of each token's example."""
    positions: jax.Array
    """[batch, length]: each token's place in its example."""


def xla_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    relative_bias: jax.Array | None = None,
    causal: bool = False,
    bidirectional: bool | None = None,
    max_distance: int = 128,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    q_segment_ids: jax.Array | None = None,
    kv_segment_ids: jax.Array | None = None,
    scale: ArrayLike = 1.0,
    *,
    window: int | Window | None = None,
    soft_cap: float | None = None,
    mask: jax.Array | None = None,
    return_logsumexp: bool = False,
) -> Any:
    """`softmax(scale * q k + bias) v` with all the scores in memory; see `flash_attention`."""
    check_operands(q, k, v, relative_bias, q_segment_ids, kv_segment_ids, scale)
    window, soft_cap = checked_window(window), checked_soft_cap(soft_cap)
    q_length, k_length = q.shape[1], k.shape[1]
    k, v = (repeat_heads(x, q.shape[2]) for x in (k, drop_values(v, dropout_rate, dropout_key)))
    precision = matmul_precision(q.dtype)
    scores = jnp.einsum(
        "bqhd,bkhd->bhqk", q, k, precision=precision, preferred_element_type=jnp.float32
    )
    scores *= jnp.asarray(scale, jnp.float32)
    if relative_bias is not None:
        scores += dense_bias(
            relative_bias.astype(jnp.float32),
            q_length,
            k_length,
            bidirectional=not causal if bidirectional is None else bidirectional,
            max_distance=max_distance,
            q_offset=query_offset(q_length, k_length, causal),
        )
    if soft_cap is not None:
        scores = soft_cap * jnp.tanh(scores / soft_cap)
    seen = _both(
        visible(q_length, k_length, causal, q_segment_ids, kv_segment_ids, window),
        checked_mask(mask, q, k),
    )
    weights = _softmax(scores, seen).astype(v.dtype)
    out = jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision=precision)
    return (out, _logsumexp(scores, seen).mT) if return_logsumexp else out


def repeat_heads(x: jax.Array, heads: int) -> jax.Array:
    """Gives each of `heads` heads its group's keys or values."""
    return x if x.shape[2] == heads else jnp.repeat(x, heads // x.shape[2], axis=2)


def query_offset(q_length: int, k_length: int, causal: bool) -> int:
    """The position of query 0: causal attention lines the last query up with the last key."""
    return k_length - q_length if causal else 0


def visible(
    q_length: int,
    k_length: int,
    causal: bool = False,
    q_segment_ids: jax.Array | None = None,
    kv_segment_ids: jax.Array | None = None,
    window: Window | None = None,
    q_offset: int | None = None,
) -> jax.Array | None:
    """Which keys each query sees, broadcastable to [batch, heads, q, k]; None when it sees all."""
    _check_both_or_neither(q_segment_ids, kv_segment_ids)
    offset = query_offset(q_length, k_length, causal) if q_offset is None else q_offset

    def up_to(ahead: int) -> jax.Array:
        return jnp.tri(q_length, k_length, offset + ahead, dtype=bool)[None, None]

    mask = up_to(0) if causal else None
    if window is not None:
        left, right = (min(side, q_length + k_length) for side in window)
        mask = _both(mask, up_to(right) & ~up_to(-left - 1))
    if q_segment_ids is not None and kv_segment_ids is not None:
        queries, keys = q_segment_ids[:, None, :, None], kv_segment_ids[:, None, None, :]
        mask = _both(mask, jnp.logical_and(queries == keys, queries != 0))
    return mask


def _both(a: jax.Array | None, b: jax.Array | None) -> jax.Array | None:
    return b if a is None else a if b is None else a & b


def drop_values(
    v: jax.Array, rate: float, key: jax.Array | None, origins: TokenOrigins | None = None
) -> jax.Array:
    """Attention dropout, folded into the [batch, k, heads, head_dim] values.

    As in T5X, all queries share one mask, so dropping a weight is dropping its key's value.
    With no `origins` each row is one example, so call it outside `shard_map`, where rows and heads
    have their global numbers, and the mask is the same on every mesh.
    """
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
    if rate == 0:
        return v
    if key is None:
        raise ValueError(f"dropout_rate={rate} needs a dropout_key; use dropout_rate=0 to evaluate")
    rows, places, heads = jnp.indices(v.shape[:3], sparse=True)
    examples, positions = (rows, places) if origins is None else (x[..., None] for x in origins)
    keep = keep_mask(key, rate, examples, positions, heads)
    return jnp.where(keep[..., None], v.astype(jnp.float32) / (1 - rate), 0).astype(v.dtype)


def matmul_precision(dtype: DTypeLike) -> jax.lax.Precision:
    """By default a TPU rounds matmul operands to bfloat16, which only bfloat16 can afford."""
    return jax.lax.Precision.DEFAULT if dtype == jnp.bfloat16 else jax.lax.Precision.HIGHEST


def check_operands(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    relative_bias: jax.Array | None,
    q_segment_ids: jax.Array | None,
    kv_segment_ids: jax.Array | None,
    scale: ArrayLike = 1.0,
) -> None:
    """Raise a ValueError that names the operand whose shape or dtype does not fit."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim != 4 or 0 in x.shape:
            raise ValueError(
                f"{name} must be a non-empty [batch, length, heads, head_dim] array, got {x.shape}"
            )
    if q.dtype not in _DTYPES or not q.dtype == k.dtype == v.dtype:
        raise ValueError(
            "q, k and v must share one dtype of float32, bfloat16 or float16, "
            f"got {q.dtype}, {k.dtype} and {v.dtype}"
        )
    batch, _, heads, head_dim = q.shape
    rule = "q, k and v must agree in batch, q and k in head_dim, and k and v in length and heads"
    _check_shape(k, (batch, None, None, head_dim), custom_message=f"k: {rule}")
    if heads % k.shape[2]:
        raise ValueError(f"k: its {k.shape[2]} heads must divide the {heads} heads of q")
    _check_shape(v, (*k.shape[:3], None), custom_message=f"v: {rule}")
    if relative_bias is not None:
        rule = "relative_bias must be the learned table, [buckets, heads]"
        _check_shape(relative_bias, (None, heads), custom_message=rule)
    if jnp.ndim(scale):  # chex would take a list for a scalar.
        raise ValueError(f"scale must be a scalar, got shape {jnp.shape(scale)}")
    _check_both_or_neither(q_segment_ids, kv_segment_ids)
    for name, ids, x in (
        ("q_segment_ids", q_segment_ids, q),
        ("kv_segment_ids", kv_segment_ids, k),
    ):
        if ids is not None and (ids.shape != x.shape[:2] or jnp.issubdtype(ids.dtype, jnp.inexact)):
            raise ValueError(
                f"{name} must be integers of shape [batch, length] = {x.shape[:2]}, "
                f"got {ids.dtype} of shape {ids.shape}"
            )


def checked_window(window: Any) -> Window | None:
    """One number stands for both sides."""
    if window is None:
        return None
    sides = tuple(window) if isinstance(window, tuple | list) else (window, window)
    if len(sides) != 2 or not all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in sides):
        raise ValueError(f"window must be (left, right), whole numbers from 0 up, got {window!r}")
    return int(sides[0]), int(sides[1])


def checked_soft_cap(cap: Any) -> float | None:
    if cap is not None and not (isinstance(cap, numbers.Real) and 0 < float(cap) < math.inf):
        raise ValueError(f"soft_cap must be a Python number above 0, or None, got {cap!r}")
    return None if cap is None else float(cap)


def checked_mask(mask: ArrayLike | None, q: jax.Array, k: jax.Array) -> jax.Array | None:
    """As booleans of rank 4."""
    if mask is None:
        return None
    mask, full = jnp.asarray(mask, bool), (len(q), q.shape[2], q.shape[1], k.shape[1])
    shape = (1,) * (4 - mask.ndim) + mask.shape
    if mask.ndim > 4 or any(n not in (1, size) for n, size in zip(shape, full, strict=True)):
        raise ValueError(f"mask must broadcast to [batch, heads, q, k] = {full}, got {mask.shape}")
    return mask.reshape(shape)


def _check_both_or_neither(
    q_segment_ids: jax.Array | None, kv_segment_ids: jax.Array | None
) -> None:
    if (q_segment_ids is None) != (kv_segment_ids is None):
        raise ValueError(
            "give both q_segment_ids and kv_segment_ids, or neither: the same ids twice for "
            "self-attention, or ones for a side with one segment and no padding"
        )


def _logsumexp(scores: jax.Array, mask: jax.Array | None) -> jax.Array:
    """-inf, with no gradient, for a query that sees nothing."""
    if mask is None:
        return jax.nn.logsumexp(scores, -1)
    sees = mask.any(-1, keepdims=True)
    total = jax.nn.logsumexp(jnp.where(mask | ~sees, scores, -jnp.inf), -1)
    return jnp.where(sees[..., 0], total, -jnp.inf)


@jax.custom_jvp
def _softmax(scores: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Softmax in which hidden entries are exactly zero, even when they fill a row."""
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf)
    peak = scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    return weights * (1 / jnp.where(total == 0, 1, total))


@_softmax.defjvp
def _softmax_jvp(
    primals: tuple[jax.Array, jax.Array | None], tangents: tuple[jax.Array, object]
) -> tuple[jax.Array, jax.Array]:
    weights, change = _softmax(*primals), tangents[0]
    return weights, weights * (change - (weights * change).sum(-1, keepdims=True))
