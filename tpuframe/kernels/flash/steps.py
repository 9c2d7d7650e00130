"""The tiles that a kernel visits, as a table that its grid walks through.

Tiles that the causal mask or the window hides are left out when the table is built. Those that
segments hide depend on the data, so they move to the end of their row, where they cost no work and
no transfer.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpuframe.kernels.attention import Window, query_offset
from tpuframe.kernels.flash.tiling import Axis, Tiling

Ref = Any
Index = int | jax.Array
Flag = bool | jax.Array

# An entry is one int32: two tile indices, then three flags.
_INDEX_BITS = 14
_FIRST_OF_Q, _FIRST_OF_K, _RUNS = (1 << bit for bit in range(2 * _INDEX_BITS, 2 * _INDEX_BITS + 3))

# The table lives in scalar memory, which holds 2**18 entries.
_MAX_ENTRIES = 2**17 + 2**16
# With fewer tiles than this, segments seldom hide a whole one.
_MIN_TILES_TO_SKIP = 8


class Step(NamedTuple):
    """One grid step. Fields that are the same on every step are Python values."""

    q_tile: Index
    k_tile: Index
    first_of_q: Flag
    first_of_k: Flag
    runs: Flag


def step_table(
    tiling: Tiling,
    causal: bool,
    q_ids: jax.Array | None,
    kv_ids: jax.Array | None,
    outer: Literal["q", "k"],
    window: Window | None = None,
    q_offset: int | None = None,
) -> jax.Array:
    """The steps of each batch row, [batch or 1, steps]; those of one `outer` tile are adjacent."""
    q, k = tiling.q, tiling.k
    q_tile, k_tile = np.indices((q.tiles, k.tiles), np.int32)
    listed = np.ones(q_tile.shape, bool)
    q_offset = query_offset(q.length, k.length, causal) if q_offset is None else q_offset
    first_query = q_tile * q.tile + q_offset
    if causal or window:
        ahead = window[1] if window and not causal else 0
        listed &= k_tile * k.tile < first_query + q.tile + ahead
    if window:
        listed &= (k_tile + 1) * k.tile > first_query - window[0]
    listed = _visiting_all(listed, np.ones_like(listed))
    steps = int(listed.sum())
    if steps > _MAX_ENTRIES:
        raise ValueError(
            f"flash attention over {q.length} x {k.length} positions needs {steps} tiles, and the "
            f"TPU's scalar memory lists at most {_MAX_ENTRIES}; split the rows over more devices "
            "with mesh.context, or attend to shorter sequences"
        )

    def entries(runs: Any) -> Any:
        first_of_q, first_of_k = runs.cumsum(-1) == 1, runs.cumsum(-2) == 1
        flags = first_of_q * _FIRST_OF_Q + first_of_k * _FIRST_OF_K + runs * _RUNS
        return (flags + (k_tile << _INDEX_BITS) + q_tile).astype(np.int32)

    def in_order(x: Any) -> Any:
        return (x if outer == "q" else x.mT).reshape(*x.shape[:-2], -1)

    if (
        q_ids is None
        or kv_ids is None
        or min(q.tiles, k.tiles) == 1
        or not _MIN_TILES_TO_SKIP <= steps <= _MAX_ENTRIES // len(q_ids)
    ):
        return jnp.asarray(in_order(entries(listed))[in_order(listed)][None])

    (q_low, q_high), (k_low, k_high) = _id_ranges(q_ids, q), _id_ranges(kv_ids, k)
    runs = listed & (q_low[:, :, None] <= k_high[:, None]) & (k_low[:, None] <= q_high[:, :, None])
    runs = _visiting_all(runs, listed)
    return _move_idle_steps_last(in_order(entries(runs)), in_order(runs))[:, :steps]


def read_step(table: Ref, tiling: Tiling, row: Index, step: Index) -> Step:
    """Decode an entry, in a kernel or an index map."""
    entry = table[row if table.shape[0] > 1 else 0, step]
    index_mask = (1 << _INDEX_BITS) - 1
    one_q, one_k = tiling.q.tiles == 1, tiling.k.tiles == 1
    return Step(
        q_tile=0 if one_q else entry & index_mask,
        k_tile=0 if one_k else (entry >> _INDEX_BITS) & index_mask,
        first_of_q=one_k or entry & _FIRST_OF_Q != 0,
        first_of_k=one_q or entry & _FIRST_OF_K != 0,
        runs=one_q or one_k or entry & _RUNS != 0,
    )


def _visiting_all(runs: Any, listed: np.ndarray) -> Any:
    """Each tile of each axis needs a visit, which writes its zeros if nothing is visible."""
    first_key = listed & (listed.cumsum(-1) == 1)
    last_query = listed & (listed.cumsum(-2) == listed.sum(-2))
    runs = runs | (~runs.any(-1, keepdims=True) & first_key)
    return runs | (~runs.any(-2, keepdims=True) & last_query)


def _id_ranges(ids: jax.Array, axis: Axis) -> tuple[jax.Array, jax.Array]:
    """The lowest and highest segment id in each tile; an empty range where all is padding."""
    tiles = jnp.pad(ids, ((0, 0), (0, 0), (0, axis.padded - axis.length)))
    tiles = tiles.reshape(-1, axis.tiles, axis.tile)
    limits = jnp.iinfo(ids.dtype)
    return (
        tiles.min(-1, where=tiles != 0, initial=limits.max),
        tiles.max(-1, where=tiles != 0, initial=limits.min),
    )


def _move_idle_steps_last(entries: jax.Array, runs: jax.Array) -> jax.Array:
    """Idle steps then point at the last tile that ran, so that no block is fetched or flushed."""
    _, entries = jax.lax.sort((~runs, entries), num_keys=1, is_stable=True)
    position, count = jnp.arange(runs.shape[-1]), runs.sum(-1, keepdims=True)
    last = jnp.where(position == count - 1, entries, 0).sum(-1, keepdims=True, dtype=jnp.int32)
    return jnp.where(position < count, entries, last - _RUNS)
