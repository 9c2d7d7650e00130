"""`flash_attention`: its arguments, its layout and its gradient."""

import functools
import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from tpuframe.kernels import attention, dispatch
from tpuframe.kernels.flash.backward import Saved, backward
from tpuframe.kernels.flash.bias import BiasLayout, bias_blocks
from tpuframe.kernels.flash.forward import LOWEST, forward
from tpuframe.kernels.flash.tile import Inputs, Settings
from tpuframe.kernels.flash.tiling import AttentionShape, choose_tiling
from tpuframe.kernels.recording import recorded
from tpuframe.parallel.chips import Chip

_BYTES_A_LANE = 32  # In a vector register.


@recorded
def flash_attention(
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
    implementation: dispatch.Implementation = "auto",
    *,
    window: int | attention.Window | None = None,
    soft_cap: float | None = None,
    mask: jax.Array | None = None,
    return_logsumexp: bool = False,
) -> Any:
    """T5's `softmax(scale * q k + bias) v`, in memory linear in the lengths.

    Args:
        q: [batch, q_length, heads, head_dim], in float32, bfloat16 or float16.
        k: [batch, k_length, kv_heads, head_dim]. With fewer heads than `q`, each serves a group
            of consecutive query heads.
        v: [batch, k_length, kv_heads, value_dim].
        relative_bias: The learned table, [buckets, heads].
        causal: Hide later keys. When the lengths differ, the mask and the bias both line the last
            query up with the last key.
        bidirectional: Whether later keys have buckets of their own; None means `not causal`.
        max_distance: The distance from which all keys share a bucket.
        dropout_rate: The share of keys to drop, with one mask for all queries of a head.
        dropout_key: Required when `dropout_rate` is above 0.
        q_segment_ids: [batch, q_length]. A query sees only the keys of its own segment, and
            segment 0 is padding. Give the ids of both sides or of neither.
        kv_segment_ids: [batch, k_length].
        scale: Multiplies `q k` but not the bias.
        implementation: "pallas" is the kernel, interpreted when the target is no TPU; "xla" is
            plain JAX, which holds all the scores; "auto" is the kernel on TPU v4 and later.
        window: (left, right), or one number for both: a query sees that many keys on each side of
            its own position.
        soft_cap: Scores, bias included, become `soft_cap * tanh(scores / soft_cap)`.
        mask: Broadcasts to [batch, heads, q_length, k_length]; a key is hidden where it is false.
        return_logsumexp: Also return each query's log-sum-exp, float32 [batch, q_length, heads].

    Returns:
        [batch, q_length, heads, value_dim]. A query that sees no key gives zeros, and a
        log-sum-exp of -inf.
    """
    dispatch.check_implementation(implementation)
    q, k, v = (jnp.asarray(x) for x in (q, k, v))
    attention.check_operands(q, k, v, relative_bias, q_segment_ids, kv_segment_ids, scale)
    v = attention.drop_values(v, dropout_rate, dropout_key)
    chip = dispatch.target_chip(q, k, v)
    bidirectional = not causal if bidirectional is None else bidirectional
    if not dispatch.uses_flash(implementation, chip):
        return attention.xla_attention(
            *(q, k, v, relative_bias, causal, bidirectional, max_distance),
            q_segment_ids=q_segment_ids,
            kv_segment_ids=kv_segment_ids,
            scale=scale,
            window=window,
            soft_cap=soft_cap,
            mask=mask,
            return_logsumexp=return_logsumexp,
        )

    dtype = q.dtype
    q, k, v, scale = with_static_scale(q, k, v, scale)
    options = Options(
        *(chip, bool(causal), bool(bidirectional), max_distance, scale),
        attention.checked_window(window),
        attention.checked_soft_cap(soft_cap),
        bool(return_logsumexp),
    )
    mask = attention.checked_mask(mask, q, k)
    operands = (q, k, v, relative_bias, q_segment_ids, kv_segment_ids, mask)
    out, logsumexp = _attend_on_mesh(options, *operands)
    return (out.astype(dtype), logsumexp) if return_logsumexp else out.astype(dtype)


class Options(NamedTuple):
    """The arguments of a call that are no arrays, once they have been checked."""

    chip: Chip | None
    causal: bool
    bidirectional: bool
    max_distance: int
    scale: float
    window: attention.Window | None
    soft_cap: float | None
    return_logsumexp: bool


# Under jit, all the layers of a stack share one trace of the kernels.
@functools.partial(jax.jit, static_argnums=0)
def _attend_on_mesh(
    options: Options, q: jax.Array, k: jax.Array, v: jax.Array, *rest: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    dims: dispatch.Dims = ("batch", None, "heads")
    k, v = with_own_heads(q, k, v)
    rest_dims: list[dispatch.Dims] = [(None, "heads"), ("batch",), ("batch",), ("batch", "heads")]
    on_shard = functools.partial(_attend_on_shard, options)
    return dispatch.per_shard(on_shard, (q, k, v, *rest), [dims, dims, dims, *rest_dims], dims)


def _attend_on_shard(
    options: Options,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    table: jax.Array | None,
    q_ids: jax.Array | None,
    kv_ids: jax.Array | None,
    mask: jax.Array | None,
) -> tuple[jax.Array, jax.Array | None]:
    q_length, k_length, value_dim = q.shape[1], k.shape[1], v.shape[-1]
    offset = attention.query_offset(q_length, k_length, options.causal)
    layout = bias = None
    if table is not None:
        layout = BiasLayout.covering(
            q_length, k_length, offset, len(table), options.bidirectional, options.max_distance
        )
        bias = bias_blocks(table.astype(jnp.float32), layout)
    if mask is not None:  # In the narrowest type that every chip can compare.
        mask = jnp.broadcast_to(mask, (*mask.shape[:2], q_length, k_length)).mT.astype(jnp.bfloat16)
    q, k, v = (length_last(x) for x in (q, k, v))
    settings = kernel_settings(options, q, v, layout, offset, has_mask=mask is not None)
    q_ids, kv_ids = (None if x is None else x.astype(jnp.int32)[:, None] for x in (q_ids, kv_ids))
    out, logsumexp = _attend(settings, Inputs(q, k, v, bias, q_ids, kv_ids, mask))
    return in_callers_layout(out, logsumexp, value_dim)


def kernel_settings(
    options: Options,
    q: jax.Array,
    v: jax.Array,
    layout: BiasLayout | None,
    q_offset: int,
    has_mask: bool = False,
) -> Settings:
    """Chooses the tiling for one device's queries and values, which have their length last."""
    chip, causal, _, _, scale, window, soft_cap, has_logsumexp = options
    (_, heads, head_dim, q_length), (_, kv_heads, value_dim, k_length) = q.shape, v.shape
    window_keys = None
    if window is not None:
        window_keys = window[0] + 1 + (0 if causal else window[1])
        window = min(window[0], q_length + k_length), min(window[1], q_length + k_length)
    widest, blocks = max(head_dim, value_dim), layout.blocks if layout else 0
    sizes = heads, widest, q_length, k_length, q.dtype.itemsize, blocks
    tiling = choose_tiling(chip, AttentionShape(*sizes, heads // kv_heads, has_mask, window_keys))
    return Settings(tiling, layout, causal, scale, window, soft_cap, has_logsumexp, q_offset)


def with_static_scale(
    q: jax.Array, k: jax.Array, v: jax.Array, scale: ArrayLike
) -> tuple[jax.Array, jax.Array, jax.Array, float]:
    """The operands in a type that a TPU computes with, and a scale that is a Python number."""
    if q.dtype == jnp.float16:  # A TPU has no float16 arithmetic.
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    if isinstance(scale, numbers.Real):
        return q, k, v, float(scale)
    return (q * jnp.asarray(scale, jnp.float32)).astype(q.dtype), k, v, 1.0


def with_own_heads(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Repeats keys and values until each device has whole heads. A single head is shared."""
    if k.shape[2] == 1:
        return k, v
    heads = math.lcm(k.shape[2], dispatch.head_shards(q, ("batch", None, "heads")))
    return attention.repeat_heads(k, heads), attention.repeat_heads(v, heads)


def in_callers_layout(
    out: jax.Array, logsumexp: jax.Array | None, value_dim: int
) -> tuple[jax.Array, jax.Array | None]:
    if logsumexp is not None:
        logsumexp = jnp.where(logsumexp == LOWEST, -jnp.inf, logsumexp)[:, :, 0].mT
    return out[:, :, :value_dim].transpose(0, 3, 1, 2), logsumexp


def length_last(x: jax.Array) -> jax.Array:
    """The kernels' layout. XLA folds the transpose into the matmul that makes `x`."""
    padding = -x.shape[-1] % (_BYTES_A_LANE // x.dtype.itemsize)
    return jnp.pad(x.transpose(0, 2, 3, 1), ((0, 0), (0, 0), (0, padding), (0, 0)))


_Outputs = tuple[jax.Array, jax.Array | None]


def _outputs(settings: Settings, out: jax.Array, normalizers: jax.Array) -> _Outputs:
    return out, normalizers.sum(2, keepdims=True) if settings.has_logsumexp else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: Settings, inputs: Inputs) -> _Outputs:
    return _outputs(settings, *forward(settings, inputs))


def _attend_forward(
    settings: Settings, inputs: Inputs
) -> tuple[_Outputs, tuple[Inputs, jax.Array, jax.Array]]:
    out, normalizers = (checkpoint_name(x, "attention_core") for x in forward(settings, inputs))
    return _outputs(settings, out, normalizers), (inputs, out, normalizers)


def _attend_backward(
    settings: Settings, residuals: tuple[Inputs, jax.Array, jax.Array], cotangents: _Outputs
) -> tuple[Inputs]:
    inputs, out, normalizers = residuals
    gradients = backward(settings, inputs, Saved(out, normalizers, *cotangents))
    return (Inputs(*gradients, None, None, None),)


_attend.defvjp(_attend_forward, _attend_backward)
