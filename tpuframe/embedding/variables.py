"""The variables that hold a table's rows: creating, reading, writing and restoring them."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

from tpuframe.embedding.layout import ROW_ALIGNMENT, RowLayout
from tpuframe.embedding.placement import Placement
from tpuframe.errors import UserError

RELAYOUT_BLOCK_ROWS = 65536


class ShardedRows(nnx.Variable):
    """A row for each id, stored as `RowLayout` describes."""

    def relayout(self, stored: jax.Array, target: jax.ShapeDtypeStruct) -> jax.Array:
        """Rearranges a checkpoint's array, written on another mesh, into `target`'s shape."""
        size = self.vocabulary_size
        if stored.shape[2:] != target.shape[2:] or not _could_hold(stored.shape, size):
            raise UserError(
                f"table {self.table_name!r} has {size:,} rows of {target.shape[-1]} values, but "
                f"the checkpoint holds another table, of shape {stored.shape}; restore the "
                "table's size, or start a new run"
            )
        move = functools.partial(_move_rows, size=size, target=target)
        return jax.jit(move, out_shardings=target.sharding)(stored)


class EmbeddingTable(ShardedRows, nnx.Param):
    """A table's weights. `nnx.All(nnx.Param, nnx.Not(EmbeddingTable))` selects other weights."""


class UpdateCount(nnx.Variable):
    """The updates done, which schedules and Adam's bias correction follow."""


def _could_hold(shape: tuple[int, ...], size: int) -> bool:
    """Whether a table of `size` rows has this stored shape on some mesh."""
    return any(
        rows - ROW_ALIGNMENT < math.ceil(size / shards) <= rows and rows % ROW_ALIGNMENT == 0
        for rows, shards in (shape[:2], shape[1::-1])
    )


def _move_rows(stored: jax.Array, size: int, target: jax.ShapeDtypeStruct) -> jax.Array:
    """Copies block by block, because a plain reshape would gather the table on every device."""
    block_rows = min(size, RELAYOUT_BLOCK_ROWS)

    def move_block(block: jax.Array, result: jax.Array) -> jax.Array:
        ids = jnp.minimum(block * block_rows + jnp.arange(block_rows), size - 1)
        rows = stored[jnp.divmod(ids, stored.shape[1])]
        return result.at[jnp.divmod(ids, target.shape[1])].set(rows)

    empty = jnp.zeros(target.shape, target.dtype)
    return jax.lax.fori_loop(0, math.ceil(size / block_rows), move_block, empty)


def metadata(layout: RowLayout, placement: Placement) -> dict[str, Any]:
    """What the trainer reads to shard, carry and restore a `ShardedRows`."""
    axes: list[str | None] = [None] * 3
    if placement.mesh is not None:
        axes[layout.shard_axis] = "shards"
    return {
        "logical_axes": tuple(axes),
        "sparse": True,
        "table_name": layout.table.name,
        "vocabulary_size": layout.table.vocabulary_size,
    }


@functools.partial(jax.jit, static_argnums=(0, 1))
def initial_rows(layout: RowLayout, placement: Placement, key: jax.Array) -> tuple[jax.Array, ...]:
    """Creates a table and its slots in place. A row's values do not depend on the mesh."""
    table = layout.table
    stddev = table.dim**-0.5 if table.init_stddev is None else table.init_stddev

    def create_shard(key: jax.Array) -> tuple[jax.Array, ...]:
        ids = layout.ids(placement.shard_index(), jnp.arange(layout.rows_per_shard))
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, ids)
        rows = jax.vmap(lambda key: jax.random.normal(key, (table.dim,), jnp.float32))(keys)
        slots = (
            jnp.full(layout.shape(slot.width, num_shards=1), slot.initial_value, jnp.float32)
            for slot in table.optimizer.slots(table.dim)
        )
        return jnp.expand_dims(stddev * rows, layout.shard_axis), *slots

    return placement.per_shard(create_shard, (P(),), placement.spec(layout.shard_axis))(key)


def store_rows(layout: RowLayout, placement: Placement, rows: np.ndarray) -> jax.Array:
    """Shards [vocabulary, dim] values, sending each device only its own rows."""
    size, width = rows.shape
    stored = np.zeros(layout.shape(width), np.float32)
    stored.reshape(-1, width)[:size] = rows
    sharding = placement.sharding(placement.spec(layout.shard_axis))
    if sharding is None:
        return jnp.asarray(stored)
    with jax.ensure_compile_time_eval():
        return jax.make_array_from_callback(stored.shape, sharding, stored.__getitem__)


def fetch_rows(layout: RowLayout, stored: jax.Array) -> np.ndarray:
    """Copies a stored array to this host as [vocabulary, width]."""
    if not stored.is_fully_addressable:
        stored = multihost_utils.process_allgather(stored, tiled=True)
    return np.array(stored).reshape(-1, stored.shape[-1])[: layout.table.vocabulary_size]
