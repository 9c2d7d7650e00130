"""`flash_attention`: its arguments, its layout and its gradient."""

import functools
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from tpuframe.kernels import attention, dispatch
from tpuframe.kernels.flash.backward import Saved, backward
from tpuframe.kernels.flash.bias import BiasLayout, bias_blocks
from tpuframe.kernels.flash.forward import forward
from tpuframe.kernels.flash.tile import Inputs, Settings
from tpuframe.kernels.flash.tiling import AttentionShape, choose_tiling
from tpuframe.parallel.chips import Chip

_BYTES_A_LANE = 32  # In a vector register.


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
) -> jax.Array:
    """T5's `softmax(scale * q k + bias) v`, in memory linear in the lengths.

    Args:
        q: [batch, q_length, heads, head_dim], in float32, bfloat16 or float16.
        k: [batch, k_length, heads, head_dim].
        v: [batch, k_length, heads, value_dim].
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

    Returns:
        [batch, q_length, heads, value_dim]. A query that sees no key gives zeros.
    """
    dispatch.check_implementation(implementation)
    q, k, v = (jnp.asarray(x) for x in (q, k, v))
    attention.check_operands(q, k, v, relative_bias, q_segment_ids, kv_segment_ids, scale)
    v = attention.drop_values(v, dropout_rate, dropout_key)
    chip = dispatch.target_chip(q, k, v)
    bidirectional = not causal if bidirectional is None else bidirectional
    if implementation == "xla" or (
        implementation == "auto" and not dispatch.flash_is_preferred(chip)
    ):
        return attention.xla_attention(
            *(q, k, v, relative_bias, causal, bidirectional, max_distance),
            q_segment_ids=q_segment_ids,
            kv_segment_ids=kv_segment_ids,
            scale=scale,
        )

    dtype = q.dtype
    if dtype == jnp.float16:  # A TPU has no float16 arithmetic.
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    if not isinstance(scale, numbers.Real):
        q, scale = (q * jnp.asarray(scale, jnp.float32)).astype(q.dtype), 1.0
    options = _Options(chip, bool(causal), bool(bidirectional), max_distance, float(scale))
    operands = (q, k, v, relative_bias, q_segment_ids, kv_segment_ids)
    return _attend_on_mesh(options, *operands).astype(dtype)


class _Options(NamedTuple):
    chip: Chip | None
    causal: bool
    bidirectional: bool
    max_distance: int
    scale: float


# Under jit, all the layers of a stack share one trace of the kernels.
@functools.partial(jax.jit, static_argnums=0)
def _attend_on_mesh(options: _Options, *operands: jax.Array | None) -> jax.Array:
    dims: dispatch.Dims = ("batch", None, "heads")
    in_dims: list[dispatch.Dims] = [dims, dims, dims, (None, "heads"), ("batch",), ("batch",)]
    return dispatch.per_shard(functools.partial(_attend_on_shard, options), operands, in_dims, dims)


def _attend_on_shard(
    options: _Options,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    table: jax.Array | None,
    q_ids: jax.Array | None,
    kv_ids: jax.Array | None,
) -> jax.Array:
    chip, causal, bidirectional, max_distance, scale = options
    (_, q_length, heads, _), (_, k_length, _, value_dim) = q.shape, v.shape
    layout = bias = None
    if table is not None:
        offset = attention.query_offset(q_length, k_length, causal)
        layout = BiasLayout.covering(
            q_length, k_length, offset, len(table), bidirectional, max_distance
        )
        bias = bias_blocks(table.astype(jnp.float32), layout)
    q, k, v = (_length_last(x) for x in (q, k, v))
    widest, blocks = max(q.shape[2], v.shape[2]), layout.blocks if layout else 0
    work = AttentionShape(heads, widest, q_length, k_length, q.dtype.itemsize, blocks)
    ids = (None if x is None else x.astype(jnp.int32)[:, None] for x in (q_ids, kv_ids))
    out = _attend(
        Settings(choose_tiling(chip, work), layout, causal, scale), Inputs(q, k, v, bias, *ids)
    )
    return out[:, :, :value_dim].transpose(0, 3, 1, 2)


def _length_last(x: jax.Array) -> jax.Array:
    """The kernels' layout. XLA folds the transpose into the matmul that makes `x`."""
    padding = -x.shape[-1] % (_BYTES_A_LANE // x.dtype.itemsize)
    return jnp.pad(x.transpose(0, 2, 3, 1), ((0, 0), (0, 0), (0, padding), (0, 0)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: Settings, inputs: Inputs) -> jax.Array:
    return forward(settings, inputs)[0]


def _attend_forward(
    settings: Settings, inputs: Inputs
) -> tuple[jax.Array, tuple[Inputs, jax.Array, jax.Array]]:
    out, normalizers = (checkpoint_name(x, "attention_core") for x in forward(settings, inputs))
    return out, (inputs, out, normalizers)


def _attend_backward(
    settings: Settings, residuals: tuple[Inputs, jax.Array, jax.Array], dout: jax.Array
) -> tuple[Inputs]:
    inputs, out, normalizers = residuals
    return (Inputs(*backward(settings, inputs, Saved(out, normalizers, dout)), None, None),)


_attend.defvjp(_attend_forward, _attend_backward)
