"""The Pallas kernels: each reads its inputs once and writes its output once.

Rows longer than a block take two calls, the first of which gathers statistics from each column
tile. No kernel has a branch or a loop, so every grid step costs the same.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpuframe.kernels import dispatch
from tpuframe.kernels.softmax import definition

SUBLANES, LANES = 8, 128
# 512 KiB in float32: the backward kernel's six buffers and its temporaries fit every chip's VMEM.
BLOCK_ELEMENTS = 128 * 1024
MAX_BLOCK_COLUMNS = BLOCK_ELEMENTS // SUBLANES


def forward(x: jax.Array, mask: jax.Array | None, scale: jax.Array, causal: bool) -> jax.Array:
    """The softmax of `x`, of rank 2 or more. `mask` has the same rank and row length."""
    queries, keys = x.shape[-2:]
    block = block_shape(x.shape)
    call = functools.partial(_map_blocks, like=x, scale=scale)
    operands = [x] if mask is None else [x, mask]

    def scores(scale: jax.Array, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        hidden = None if mask is None else mask != 0
        if causal:
            first_row, first_column = _block_origin(block)
            hidden = definition.causally_hidden(block, keys - queries + first_row - first_column)
        return _within_row(definition.visible_scores(x, hidden, scale), keys, -jnp.inf)

    def whole_rows(scale: jax.Array, *blocks: jax.Array) -> jax.Array:
        return definition.probabilities(scores(scale, *blocks), scale)

    def statistics(scale: jax.Array, *blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
        tile = scores(scale, *blocks)
        peak = tile.max(axis=-1, keepdims=True)
        return peak, definition.weights(tile, peak, scale).sum(axis=-1, keepdims=True)

    def normalise(
        scale: jax.Array, peak: jax.Array, total: jax.Array, *blocks: jax.Array
    ) -> jax.Array:
        tile = scores(scale, *blocks)
        return definition.normalised(tile, definition.weights(tile, peak, scale), total)

    if keys <= MAX_BLOCK_COLUMNS:
        return call("softmax", whole_rows, operands)
    peaks, totals = call("softmax_statistics", statistics, operands, row_statistics=2)
    peak = peaks.max(axis=0)
    total = (totals * definition.weights(peaks, peak, scale)).sum(axis=0)
    return call("softmax_normalise", normalise, [peak, total, *operands])


def backward(grads: jax.Array, y: jax.Array, scale: jax.Array) -> jax.Array:
    """The gradient of the softmax's input, in the dtype of its output `y`."""
    keys = y.shape[-1]
    call = functools.partial(_map_blocks, like=y, scale=scale)

    def whole_rows(scale: jax.Array, grads: jax.Array, y: jax.Array) -> jax.Array:
        return definition.backward(grads, y, scale)

    def statistics(_: jax.Array, grads: jax.Array, y: jax.Array) -> tuple[jax.Array]:
        weighted = _within_row(definition.weighted_grads(grads, y), keys, 0.0)
        return (weighted.sum(axis=-1, keepdims=True),)

    def finish(scale: jax.Array, total: jax.Array, grads: jax.Array, y: jax.Array) -> jax.Array:
        return definition.input_grads(definition.weighted_grads(grads, y), y, total, scale)

    if keys <= MAX_BLOCK_COLUMNS:
        return call("softmax_backward", whole_rows, [grads, y])
    (totals,) = call("softmax_backward_statistics", statistics, [grads, y], row_statistics=1)
    return call("softmax_backward_finish", finish, [totals.sum(axis=0), grads, y])


def block_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """About `BLOCK_ELEMENTS` of an array, filled from its last axis and spread evenly."""
    *leading, rows, columns = shape
    block_columns = _even_share(columns, MAX_BLOCK_COLUMNS, LANES)
    room = BLOCK_ELEMENTS // _round_up(block_columns, LANES)
    block_rows = _even_share(rows, room, SUBLANES)
    room //= _round_up(block_rows, SUBLANES)
    block = [block_rows, block_columns]
    for size in reversed(leading):
        block.insert(0, _even_share(size, room, 1))
        room //= block[0]
    return tuple(block)


def _even_share(size: int, limit: int, multiple: int) -> int:
    """The length of the fewest equal tiles that cover `size` and are at most `limit` long."""
    limit -= limit % multiple
    if size <= limit:
        return size
    return _round_up(math.ceil(size / math.ceil(size / limit)), multiple)


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _block_origin(block: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """The first row and the first column of the current block."""
    rank = len(block)
    return pl.program_id(rank - 2) * block[-2], pl.program_id(rank - 1) * block[-1]


def _within_row(tile: jax.Array, row_length: int, fill: float) -> jax.Array:
    """Replaces what the last column tile reads past the end of the row."""
    if row_length % tile.shape[-1] == 0:
        return tile
    columns = jax.lax.broadcasted_iota(jnp.int32, tile.shape, tile.ndim - 1)
    return jnp.where(columns < row_length - _block_origin(tile.shape)[1], tile, fill)


def _map_blocks(
    name: str,
    function: Callable[..., Any],
    operands: Sequence[jax.Array],
    *,
    like: jax.Array,
    scale: jax.Array,
    row_statistics: int = 0,
) -> Any:
    """Calls `function(scale, *blocks)` on 32-bit blocks of `operands`, which broadcast to `like`.

    The result is an array like `like`, or that many `row_statistics` of shape
    [column tiles, ..., rows, 1].
    """
    block = block_shape(like.shape)
    grid = tuple(math.ceil(size / step) for size, step in zip(like.shape, block, strict=True))

    def block_spec(array: jax.Array) -> pl.BlockSpec:
        shared = [size == 1 for size in array.shape]
        return pl.BlockSpec(
            [1 if one else step for one, step in zip(shared, block, strict=True)],
            lambda *steps: tuple(0 if one else i for one, i in zip(shared, steps, strict=True)),
        )

    def kernel(scale_ref: Any, *refs: Any) -> None:
        inputs, outputs = refs[: len(operands)], refs[len(operands) :]
        results = function(scale_ref[0, 0], *(_widened(ref[...]) for ref in inputs))
        for ref, result in zip(outputs, jax.tree.leaves(results), strict=True):
            ref[...] = result.astype(ref.dtype)

    out_shape: Any = jax.ShapeDtypeStruct(like.shape, _loadable(like).dtype)
    out_specs: Any = block_spec(like)
    if row_statistics:
        statistic = jax.ShapeDtypeStruct((grid[-1], *like.shape[:-1], 1), jnp.float32)
        spec = pl.BlockSpec((None, *block[:-1], 1), lambda *steps: (steps[-1], *steps[:-1], 0))
        out_shape, out_specs = [statistic] * row_statistics, [spec] * row_statistics
    results = dispatch.pallas_call(
        kernel,
        out_shape,
        name=name,
        grid=grid,
        in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), *map(block_spec, operands)],
        out_specs=out_specs,
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"] * len(grid)),
    )(scale.reshape(1, 1), *map(_loadable, operands))
    return results if row_statistics else results.astype(like.dtype)


def _loadable(x: jax.Array) -> jax.Array:
    # No TPU generation can load float16 into a kernel.
    return x.astype(jnp.float32) if x.dtype == jnp.float16 else x


def _widened(block: jax.Array) -> jax.Array:
    return block.astype(jnp.float32 if jnp.issubdtype(block.dtype, jnp.floating) else jnp.int32)
