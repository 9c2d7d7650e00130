"""The forward kernel: an online softmax over the key tiles of each query tile."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from tpuframe.kernels.flash.tile import Grid, Inputs, Ref, Settings, Tile, matmul

# Stands in for the peak of a query that has seen nothing, where -inf would give NaN.
LOWEST = float(jnp.finfo(jnp.float32).min)
# Totals keep a row a sublane until the end, since summing across sublanes takes shuffles.
_SUBLANES = 8


class _Running(NamedTuple):
    """A query tile's softmax so far. The sums are relative to `exp(peak)`."""

    peak: Ref
    total: Ref
    values: Ref


class _Chunk(NamedTuple):
    """Some keys' weights, before the matmul with their values, and the softmax so far."""

    heads: slice
    keys: slice
    v: jax.Array
    weights: jax.Array
    peak: jax.Array
    total: jax.Array
    decay: jax.Array  # Brings earlier sums to the new peak.


def forward(settings: Settings, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    """The output, and each query's log-sum-exp as [batch, heads, 2, length].

    The two rows are the peak and the log of the total. Adding them would round the second away
    when scores are large.
    """
    tiling = settings.tiling
    (batch, heads, _, _), value_dim = inputs.q.shape, inputs.v.shape[2]
    out = jax.ShapeDtypeStruct((batch, heads, value_dim, tiling.q.length), inputs.v.dtype)
    normalizers = jax.ShapeDtypeStruct((batch, heads, 2, tiling.q.length), jnp.float32)
    running = None
    if tiling.k.tiles > 1:
        shapes = [
            (tiling.heads_per_step, rows, tiling.q.tile) for rows in (1, _SUBLANES, value_dim)
        ]
        running = _Running(*(pltpu.VMEM(shape, jnp.float32) for shape in shapes))
    grid = Grid(settings, inputs, outer="q")
    out_specs = (grid.blocks(out, "q"), grid.blocks(normalizers, "q"))
    return grid.run("flash_forward", _kernel, (), (), (out, normalizers), out_specs, running)


def _kernel(tile: Tile, _: tuple[()], out: Ref, normalizers: Ref, running: _Running | None) -> None:
    # Selecting on the first key tile and storing on every one costs less than branching.
    first = tile.step.first_of_q
    for chunk in tile.ahead(_softmax_chunks(tile, running)):
        heads, values = chunk.heads, matmul(chunk.v, chunk.weights)
        if chunk.keys == tile.chunks[0]:
            earlier = None if running is None else jnp.where(first, 0, running.values[heads])
        earlier = values = values if earlier is None else values + chunk.decay * earlier
        if chunk.keys == tile.chunks[-1]:
            if running is not None:
                running.peak[heads], running.total[heads] = chunk.peak, chunk.total
                running.values[heads] = values
            total = chunk.total.sum(1, keepdims=True)
            total = jnp.where(total == 0, 1, total)
            out[heads] = (values * (1 / total)).astype(out.dtype)
            normalizers[heads] = jnp.concatenate([chunk.peak, jnp.log(total)], axis=1)


def _softmax_chunks(tile: Tile, running: _Running | None) -> Iterator[_Chunk]:
    first = tile.step.first_of_q
    for heads in tile.heads:
        q, k_rows = tile.inputs.q[heads], tile.grouped(tile.inputs.k, heads).mT
        v = tile.keys(tile.grouped(tile.inputs.v, heads))
        peak = LOWEST if running is None else jnp.where(first, LOWEST, running.peak[heads])
        total = None if running is None else jnp.where(first, 0, running.total[heads])
        for keys in tile.chunks:
            scores = tile.masked(heads, keys, tile.scores(heads, keys, k_rows, q))
            new_peak = jnp.maximum(scores.max(1, keepdims=True), peak)
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            added = weights.reshape(len(q), -1, _SUBLANES, tile.q.tile).sum(1)
            peak, total = new_peak, added if total is None else added + decay * total
            yield _Chunk(heads, keys, v[..., keys], weights, new_peak, total, decay)
