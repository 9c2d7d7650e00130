"""The variables that hold a table's rows: creating, reading, writing and restoring them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

from tpuframe.embedding.backend import TableBackend
from tpuframe.embedding.layout import RowLayout, tpu_width
from tpuframe.embedding.table import MAX_VOCABULARY_SIZE
from tpuframe.errors import UserError

# Creating or moving a table takes temporary memory for only this many rows.
BLOCK_ROWS = 16384


class ShardedRows(nnx.Variable):
    """`width` values for each of `vocabulary_size` ids, stored as `RowLayout` describes."""

    def relayout(self, stored: jax.Array, target: jax.ShapeDtypeStruct) -> jax.Array:
        """Rearranges a checkpoint's array, written on another mesh, into `target`'s shape."""
        size, width = self.vocabulary_size, self.width
        layout = RowLayout.of_stored(size, stored.shape)
        if stored.shape not in (layout.shape(width), layout.shape(tpu_width(width))):
            raise UserError(
                f"table {self.table_name!r} has {size:,} rows of {width} values, but the "
                f"checkpoint holds another table, of shape {stored.shape}; restore the "
                "table's size and optimizer, or start a new run"
            )

        def move(stored: jax.Array) -> jax.Array:
            return _copy_rows(stored, jnp.zeros(target.shape, target.dtype), size, size, width)

        return jax.jit(move, out_shardings=target.sharding)(stored)


class EmbeddingTable(ShardedRows, nnx.Param):
    """A table's weights. `nnx.All(nnx.Param, nnx.Not(EmbeddingTable))` selects other weights."""


class UpdateCount(nnx.Variable):
    """The updates done, which schedules and Adam's bias correction follow."""


def _copy_rows(
    stored: jax.Array, into: jax.Array, size: int, new_size: int, width: int
) -> jax.Array:
    """`into`, a table of `new_size` ids, with the rows of the `size` ids that `stored` holds.

    It copies block by block, because a plain reshape would gather the table on every device.
    """
    old, new = RowLayout.of_stored(size, stored.shape), RowLayout.of_stored(new_size, into.shape)
    block_rows = min(size, BLOCK_ROWS)

    def copy_block(block: jax.Array, result: jax.Array) -> jax.Array:
        ids = jnp.minimum(block * block_rows + jnp.arange(block_rows), size - 1)
        rows = stored[old.index(ids)][:, :width]
        return result.at[new.index(ids)].set(jnp.pad(rows, ((0, 0), (0, into.shape[-1] - width))))

    return jax.lax.fori_loop(0, math.ceil(size / block_rows), copy_block, into)


def carry_rows(old: ShardedRows, new: ShardedRows) -> None:
    """Copies the rows of `old` to the same ids of `new`, which has at least as many."""
    into = new.get_value()
    copy = _row_copier(into.sharding)
    new.set_value(copy(old.get_value(), into, old.vocabulary_size, new.vocabulary_size, old.width))


@functools.cache
def _row_copier(sharding: jax.sharding.Sharding) -> Callable[..., jax.Array]:
    """Cached, so that a table and its slots share one compiled program."""
    mesh = getattr(sharding, "mesh", None)

    def copy(stored: jax.Array, into: jax.Array, *sizes: int) -> jax.Array:
        run = lambda stored, into: _copy_rows(stored, into, *sizes)  # noqa: E731
        if mesh is not None and mesh.explicit_axes:  # The compiler must choose how blocks travel.
            run = jax.sharding.auto_axes(run, out_sharding=sharding)
        return run(stored, into)

    return jax.jit(copy, static_argnums=(2, 3, 4), donate_argnums=1, out_shardings=sharding)


def create_variables(
    backend: TableBackend, key: jax.Array
) -> tuple[EmbeddingTable, dict[str, ShardedRows]]:
    """Creates a table and its slots on the devices that keep them."""
    table = backend.table
    # The trainer shards by `logical_axes`, and keeps `sparse` parameters away from optax.
    metadata: dict[str, Any] = {
        "sparse": True,
        "table_name": table.name,
        "vocabulary_size": table.vocabulary_size,
    }
    if backend.placement.mesh is not None:
        metadata["logical_axes"] = ("shards", *(None for _ in backend.layout.shape(1)[1:]))
    # Tables that are stored alike share one compiled program.
    stored = backend.layout.rows_per_shard * backend.layout.num_shards
    size = min(stored, MAX_VOCABULARY_SIZE)
    alike = dataclasses.replace(
        table, name="table", vocabulary_size=size, num_features=1, max_ids_per_example=None
    )
    rows, *slots = _initial_values(dataclasses.replace(backend, table=alike), key)
    return EmbeddingTable(rows, width=table.dim, **metadata), {
        slot.name: ShardedRows(values, width=slot.width, **metadata)
        for slot, values in zip(table.optimizer.slots(table.dim), slots, strict=True)
    }


@functools.partial(jax.jit, static_argnums=0)
def _initial_values(backend: TableBackend, key: jax.Array) -> tuple[jax.Array, ...]:
    """A row's values depend on its id, and not on the mesh."""
    table, layout, placement = backend.table, backend.layout, backend.placement
    stddev = table.dim**-0.5 if table.init_stddev is None else table.init_stddev
    num_rows = layout.rows_per_shard
    block_rows = min(num_rows, BLOCK_ROWS)

    def shard_shape(width: int) -> tuple[int, ...]:
        return 1, *layout.shape(backend.stored_width(width))[1:]

    def create_row(key: jax.Array, row_id: jax.Array) -> jax.Array:
        row = stddev * jax.random.normal(jax.random.fold_in(key, row_id), (table.dim,), jnp.float32)
        return jnp.pad(row, (0, backend.stored_width(table.dim) - table.dim))

    def create_shard(key: jax.Array) -> tuple[jax.Array, ...]:
        def fill_block(block: jax.Array, rows: jax.Array) -> jax.Array:
            start = jnp.minimum(block * block_rows, num_rows - block_rows)
            ids = layout.ids(placement.shard_index(), start + jnp.arange(block_rows))
            values = jax.vmap(create_row, (None, 0))(key, ids)
            values = values.reshape(*rows.shape[:-2], *values.shape)
            return jax.lax.dynamic_update_slice_in_dim(rows, values, start, axis=rows.ndim - 2)

        rows = jnp.zeros(shard_shape(table.dim), jnp.float32)
        if stddev:
            rows = jax.lax.fori_loop(0, math.ceil(num_rows / block_rows), fill_block, rows)
        slots = table.optimizer.slots(table.dim)
        return rows, *(jnp.full(shard_shape(s.width), s.initial_value, jnp.float32) for s in slots)

    return placement.per_shard(create_shard, (P(),), placement.split)(key)


def store_rows(backend: TableBackend, rows: np.ndarray) -> jax.Array:
    """Shards [vocabulary, dim] values, sending each device only its own rows."""
    size, dim = rows.shape
    stored = np.zeros(backend.layout.shape(backend.stored_width(dim)), np.float32)
    stored[..., :dim][backend.layout.index(np.arange(size))] = rows
    sharding = backend.placement.sharding(backend.placement.split)
    if sharding is None:
        return jnp.asarray(stored)
    with jax.ensure_compile_time_eval():
        return jax.make_array_from_callback(stored.shape, sharding, stored.__getitem__)


def fetch_rows(backend: TableBackend, stored: jax.Array) -> np.ndarray:
    """Copies a stored table to this host as [vocabulary, dim]."""
    if not stored.is_fully_addressable:
        stored = multihost_utils.process_allgather(stored, tiled=True)
    index = backend.layout.index(np.arange(backend.table.vocabulary_size))
    return np.asarray(stored)[..., : backend.table.dim][index]
