"""T5 attention in plain JAX: the definition that fused paths match, and the parts they share."""

import functools

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from tpuframe.kernels.relative_bias import dense_bias

_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
_check_shape = functools.partial(chex.assert_shape, exception_type=ValueError)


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
) -> jax.Array:
    """`softmax(scale * q k + bias) v` with all the scores in memory; see `flash_attention`."""
    check_operands(q, k, v, relative_bias, q_segment_ids, kv_segment_ids, scale)
    q_length, k_length = q.shape[1], k.shape[1]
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
    mask = visible(q_length, k_length, causal, q_segment_ids, kv_segment_ids)
    weights = _softmax(scores, mask).astype(v.dtype)
    values = drop_values(v, dropout_rate, dropout_key)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, values, precision=precision)


def query_offset(q_length: int, k_length: int, causal: bool) -> int:
    """The position of query 0: causal attention lines the last query up with the last key."""
    return k_length - q_length if causal else 0


def visible(
    q_length: int,
    k_length: int,
    causal: bool = False,
    q_segment_ids: jax.Array | None = None,
    kv_segment_ids: jax.Array | None = None,
) -> jax.Array | None:
    """Which keys each query sees, broadcastable to [batch, heads, q, k]; None when it sees all."""
    _check_both_or_neither(q_segment_ids, kv_segment_ids)
    mask = None
    if causal:
        offset = query_offset(q_length, k_length, causal)
        mask = jnp.tri(q_length, k_length, offset, dtype=bool)[None, None]
    if q_segment_ids is not None and kv_segment_ids is not None:
        queries, keys = q_segment_ids[:, None, :, None], kv_segment_ids[:, None, None, :]
        same_segment = jnp.logical_and(queries == keys, queries != 0)
        mask = same_segment if mask is None else mask & same_segment
    return mask


def drop_values(v: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    """Attention dropout, folded into the [batch, k, heads, head_dim] values.

    As in T5X, all queries share one mask, so dropping a weight is dropping its key's value. Call
    this outside `shard_map`, and the mask is the same on every mesh.
    """
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
    if rate == 0:
        return v
    if key is None:
        raise ValueError(f"dropout_rate={rate} needs a dropout_key; use dropout_rate=0 to evaluate")
    keep = jax.random.bernoulli(key, 1 - rate, v.shape[:-1])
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
    rule = "q, k and v must agree in batch and heads, q and k in head_dim, and k and v in length"
    _check_shape(k, (batch, None, heads, head_dim), custom_message=f"k: {rule}")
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


def _check_both_or_neither(
    q_segment_ids: jax.Array | None, kv_segment_ids: jax.Array | None
) -> None:
    if (q_segment_ids is None) != (kv_segment_ids is None):
        raise ValueError(
            "give both q_segment_ids and kv_segment_ids, or neither: the same ids twice for "
            "self-attention, or ones for a side with one segment and no padding"
        )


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
