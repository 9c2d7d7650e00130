"""`ring_attention`: its arguments, and how rows are cut into shards."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tpuframe.kernels import attention, dispatch
from tpuframe.kernels.flash import flash_attention
from tpuframe.kernels.flash.api import (
    Options,
    in_callers_layout,
    length_last,
    with_own_heads,
    with_static_scale,
)
from tpuframe.kernels.recording import recorded
from tpuframe.kernels.ring.block import Block, KernelBlock, Keys, PlainBlock, Queries
from tpuframe.kernels.ring.exchange import Ring
from tpuframe.kernels.ring.methods import attend, choose_method


@recorded
def ring_attention(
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
    return_logsumexp: bool = False,
    axis_name: str = "context",
) -> Any:
    """`flash_attention` with the rows split along their length, over the mesh axis `axis_name`.

    It takes whole arrays in their natural order and of any length, and has the same results and
    gradients. The arguments are those of `flash_attention`, less the dense `mask`. "xla" holds the
    scores of one pair of shards at a time. On a mesh without that axis, it is `flash_attention`.
    """
    dispatch.check_implementation(implementation)
    q, k, v = (jnp.asarray(x) for x in (q, k, v))
    mesh = dispatch.mesh_of([q, k, v])
    if axis_name in mesh.manual_axes:
        raise ValueError(
            f"ring_attention splits the rows over {axis_name!r} itself; call it on whole arrays, "
            "outside your shard_map"
        )
    if mesh.shape.get(axis_name, 1) == 1:
        return flash_attention(
            *(q, k, v, relative_bias, causal, bidirectional, max_distance),
            *(dropout_rate, dropout_key, q_segment_ids, kv_segment_ids, scale, implementation),
            window=window,
            soft_cap=soft_cap,
            return_logsumexp=return_logsumexp,
        )

    attention.check_operands(q, k, v, relative_bias, q_segment_ids, kv_segment_ids, scale)
    v = attention.drop_values(v, dropout_rate, dropout_key)
    dtype, chip = q.dtype, dispatch.target_chip(q, k, v)
    q, k, v, scale = with_static_scale(q, k, v, scale)
    window = attention.checked_window(window)
    if window and min(window[: 1 if causal else 2]) >= max(q.shape[1], k.shape[1]) - 1:
        window = None  # It hides nothing, and a halo that wide would hold the whole row.
    options = Options(
        chip=chip,
        causal=bool(causal),
        bidirectional=bool(not causal if bidirectional is None else bidirectional),
        max_distance=max_distance,
        scale=scale,
        window=window,
        soft_cap=attention.checked_soft_cap(soft_cap),
        return_logsumexp=bool(return_logsumexp),
    )
    block = (KernelBlock if dispatch.uses_flash(implementation, chip) else PlainBlock)(options)
    ring = Ring(axis_name, mesh.shape[axis_name])
    operands = q, k, v, relative_bias, q_segment_ids, kv_segment_ids
    out, logsumexp = _attend_on_mesh(ring, block, *operands)
    return (out.astype(dtype), logsumexp) if return_logsumexp else out.astype(dtype)


# Under jit, all the layers of a stack share one trace.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _attend_on_mesh(
    ring: Ring,
    block: Block,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    table: jax.Array | None,
    q_ids: jax.Array | None,
    kv_ids: jax.Array | None,
) -> tuple[jax.Array, jax.Array | None]:
    options, q_length, k_length = block.options, q.shape[1], k.shape[1]
    # Where positions matter, query i and key i must lie on the same device.
    is_aligned = table is not None or options.causal or options.window is not None
    common_length = max(q_length, k_length) if is_aligned else 0

    def padding(length: int) -> tuple[int, int]:
        """Before and after a row, to fill equal shards. Segment 0 hides it."""
        total = max(length, common_length)
        before = total - length if options.causal else 0
        return before, total + -total % ring.size - length - before

    def padded(x: jax.Array) -> jax.Array:
        sides = padding(x.shape[1])
        return jnp.pad(x, [(0, 0), sides] + [(0, 0)] * (x.ndim - 2)) if any(sides) else x

    def unpadded(x: jax.Array) -> jax.Array:
        return x[:, padding(q_length)[0] :][:, :q_length]

    q_ids, kv_ids = (
        padded(jnp.ones(x.shape[:2], jnp.int32) if ids is None else ids.astype(jnp.int32))
        for x, ids in ((q, q_ids), (k, kv_ids))
    )
    k, v = with_own_heads(q, k, v)
    dims: dispatch.Dims = ("batch", "length", "heads")
    results = dispatch.per_shard(
        functools.partial(_attend_on_shard, ring, block),
        (padded(q), padded(k), padded(v), table, q_ids, kv_ids),
        [dims, dims, dims, (None, "heads"), dims[:2], dims[:2]],
        dims,
        length_axis=ring.axis,
    )
    return jax.tree.map(unpadded, results)


def _attend_on_shard(
    ring: Ring,
    block: Block,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    table: jax.Array | None,
    q_ids: jax.Array,
    kv_ids: jax.Array,
) -> tuple[jax.Array, jax.Array | None]:
    method = choose_method(ring, block, q.shape[1], k.shape[1], table is not None)
    queries = Queries(length_last(q), q_ids[:, None])
    keys = Keys(length_last(k), length_last(v), kv_ids[:, None])
    table = None if table is None else table.astype(jnp.float32)
    return in_callers_layout(*attend(method, queries, keys, table), v.shape[-1])
