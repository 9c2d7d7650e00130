"""The token embedding."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.layers.config import Execution, LayerConfig
from tpuframe.layers.dense import weight_matrix
from tpuframe.parallel.memory import table_stays_split
from tpuframe.parallel.sharding import (
    TokenShards,
    batch_shards,
    constrain,
    is_standard_mesh,
    length_shards,
    partition_spec,
)


class Embed(nnx.Module):
    """Ids to rows of a table. An id outside the table gives NaN, never another token's row."""

    def __init__(
        self, config: LayerConfig, vocab_size: int, *, stddev: float = 1.0, rngs: nnx.Rngs
    ) -> None:
        self.execution = config.execution
        values = jax.random.normal(rngs.params(), (vocab_size, config.d_model), jnp.float32)
        self.table = weight_matrix(values * stddev, ("vocab", "embed"), config.execution)

    @jax.named_scope("embedding")
    def __call__(self, ids: jax.Array) -> jax.Array:
        return constrain(_lookup(self.table[...], ids, self.execution), "batch", "length", None)


def _stays_split(table: jax.Array, ids: jax.Array) -> bool:
    """Whether each device of the fsdp axis reads its own columns of the table for all of them."""
    mesh = jax.sharding.get_abstract_mesh()
    if not is_standard_mesh(mesh) or mesh.shape["fsdp"] == 1 or length_shards(mesh) > 1:
        return False
    if len(ids) % batch_shards(mesh):
        return False
    has_columns = partition_spec(("vocab", "embed"), table.shape, mesh)[1] in ("fsdp", ("fsdp",))
    return has_columns and table_stays_split(ids.size / mesh.shape["data"], len(table))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _lookup(table: jax.Array, ids: jax.Array, execution: Execution) -> jax.Array:
    def rows_of(table: jax.Array, ids: jax.Array) -> jax.Array:
        return table.at[ids].get(mode="fill", wrap_negative_indices=False)

    rounded = table.astype(execution.dtype)
    if not _stays_split(table, ids):
        return rows_of(constrain(rounded, "vocab", None), ids)
    rows = rows_of(constrain(rounded, "vocab", "embed"), constrain(ids, "data", "length"))
    return constrain(rows, "data", "length", "embed")


def _forward(
    table: jax.Array, ids: jax.Array, execution: Execution
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _lookup(table, ids, execution), (table, ids)


def _backward(
    execution: Execution, saved: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, None]:
    """Adds up a token's occurrences in float32 on each device; only then may the sum be rounded."""
    table, ids = saved
    mesh = jax.sharding.get_abstract_mesh()
    by_device = TokenShards.of((len(ids), ids.size // len(ids)))
    shards = by_device.shards
    axes: tuple[Any, ...] = by_device.logical_axes, "vocab", None
    if _stays_split(table, ids):
        shards, axes = shards // mesh.shape["fsdp"], ("data", "vocab", "embed")
        ids = constrain(ids, "data", "length")
        dy = constrain(constrain(dy, "batch", "length", None), "data", "length", "embed")
    elif by_device.length_shards > 1:
        ids, dy = by_device.split(ids), by_device.split(dy)

    def add_rows(ids: jax.Array, rows: jax.Array) -> jax.Array:
        return jnp.zeros(table.shape, jnp.float32).at[ids].add(rows.astype(jnp.float32))

    if mesh.size <= 1:  # XLA can then add the rows straight into the gradient of a tied head.
        return add_rows(ids, dy).astype(execution.gradient_dtype).astype(table.dtype), None
    sums = jax.vmap(add_rows)(ids.reshape(shards, -1), dy.reshape(shards, -1, table.shape[1]))
    sums = constrain(sums, *axes).astype(execution.gradient_dtype)
    return sums.sum(0, dtype=sums.dtype).astype(table.dtype), None


_lookup.defvjp(_forward, _backward)


def check_inputs(name: str, x: jax.Array, segment_ids: jax.Array | None, width: int) -> None:
    """Inputs are ids, or the vectors that stand for them."""
    are_ids = x.ndim == 2 and jnp.issubdtype(x.dtype, jnp.integer)
    if not are_ids and not (x.shape[2:] == (width,) and jnp.issubdtype(x.dtype, jnp.floating)):
        raise ValueError(
            f"{name} must be [batch, length] integers or [batch, length, {width}] floats, "
            f"got {x.dtype}{x.shape}."
        )
    if segment_ids is not None and segment_ids.shape != x.shape[:2]:
        raise ValueError(f"{name} is {x.shape}, but its segment ids are {segment_ids.shape}.")
