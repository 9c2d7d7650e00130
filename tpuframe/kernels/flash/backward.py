"""The backward kernel: it rebuilds each tile's weights and adds to all four gradients."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpuframe.kernels.flash.steps import Flag
from tpuframe.kernels.flash.tile import Grid, Inputs, Ref, Settings, Tile, matmul
from tpuframe.kernels.flash.tiling import LANES

_ALL = slice(None)


class Saved(NamedTuple):
    """The forward pass's results, and the gradients of its outputs."""

    out: Any
    normalizers: Any
    dout: Any
    dlogsumexp: Any  # [batch, heads, 1, length] or None


class Gradients(NamedTuple):
    """One entry a gradient; None for those that a pass leaves out."""

    q: Any = None
    k: Any = None
    v: Any = None
    bias: Any = None


class _Chunk(NamedTuple):
    """The operands of the three matmuls that turn some keys' scores into gradients."""

    heads: slice
    keys: slice
    q: jax.Array
    k: jax.Array
    dout: jax.Array
    weights: jax.Array
    dscores: jax.Array


def backward(settings: Settings, inputs: Inputs, saved: Saved) -> Gradients:
    """The gradients of q, k, v and the bias blocks."""
    (batch, heads, _, _), kv_heads = inputs.q.shape, inputs.k.shape[1]
    # The kernel gives each query head's share of its group's gradient.
    k, v = (jax.ShapeDtypeStruct((batch, heads, *x.shape[2:]), x.dtype) for x in inputs[1:3])
    wanted = Gradients(inputs.q, k, v, inputs.bias)
    if settings.tiling.fused_backward:
        found = _run("flash_backward", settings, inputs, saved, wanted, outer="k")
    else:
        dq = _run("flash_backward_q", settings, inputs, saved, Gradients(q=inputs.q), outer="q").q
        rest = wanted._replace(q=None)
        found = _run("flash_backward_kv", settings, inputs, saved, rest, outer="k")._replace(q=dq)
    if kv_heads == heads:
        return found

    def summed(x: jax.Array) -> jax.Array:
        return x.reshape(batch, kv_heads, -1, *x.shape[2:]).sum(2)

    return found._replace(k=summed(found.k), v=summed(found.v))


def _run(
    name: str,
    settings: Settings,
    inputs: Inputs,
    saved: Saved,
    wanted: Gradients,
    outer: Literal["q", "k"],
) -> Gradients:
    tiling = settings.tiling
    grid = Grid(settings, inputs, outer)
    q_blocks = grid.blocks(inputs.q, "q")
    if outer == "k":
        # Every key tile comes back to the same queries, so all of their gradient stays in VMEM.
        shape = (None, tiling.heads_per_step, inputs.q.shape[2], tiling.q.padded)
        q_blocks = pl.BlockSpec(shape, lambda group, row, *_: (row, group, 0, 0))
    blocks = (q_blocks, grid.blocks(wanted.k, "k"), grid.blocks(wanted.v, "k"), grid.bias_blocks())
    specs = Gradients(*(None if x is None else b for x, b in zip(wanted, blocks, strict=True)))

    def float32_sum(spec: Any, terms: int) -> Any:
        return pltpu.VMEM(spec.block_shape[1:], jnp.float32) if spec and terms > 1 else None

    sums = Gradients(
        float32_sum(specs.q, tiling.k.tiles),
        float32_sum(specs.k, tiling.q.tiles),
        float32_sum(specs.v, tiling.q.tiles),
    )
    saved_specs = Saved(*(grid.blocks(x, "q") for x in saved))
    return grid.run(name, _kernel, saved, saved_specs, (wanted,), (specs,), sums)[0]


def _kernel(tile: Tile, saved: Saved, grads: Gradients, sums: Gradients) -> None:
    step, scale = tile.step, tile.settings.scale
    queries: Any = _ALL
    if grads.q is not None and grads.q.shape[-1] > tile.q.tile:
        start = jnp.asarray(step.q_tile * tile.q.tile)
        queries = pl.ds(pl.multiple_of(start, LANES), tile.q.tile)
    dq_terms: list[jax.Array] = []
    for chunk in tile.ahead(_score_gradients(tile, saved, grads.bias)):
        heads, keys = chunk.heads, chunk.keys
        if grads.k is not None:
            dv = matmul(chunk.dout, chunk.weights, transpose_b=True)
            _add(grads.v, sums.v, (heads, _ALL, keys), dv, step.first_of_k)
            dk = matmul(chunk.q, chunk.dscores, transpose_b=True)
            _add(grads.k, sums.k, (heads, _ALL, keys), dk, step.first_of_k, scale)
        if grads.q is not None:
            dq_terms.append(matmul(chunk.k, chunk.dscores))
            if keys == tile.chunks[-1]:
                dq, dq_terms = sum(dq_terms[1:], dq_terms[0]), []
                _add(grads.q, sums.q, (heads, _ALL, queries), dq, step.first_of_q, scale)


def _score_gradients(tile: Tile, saved: Saved, dbias: Ref | None) -> Iterator[_Chunk]:
    """Rebuild each chunk's weights, find its scores' gradient, and add that to the bias's."""
    for heads in tile.heads:
        q, dout = tile.queries(tile.inputs.q[heads]), tile.queries(saved.dout[heads])
        k = tile.keys(tile.grouped(tile.inputs.k, heads))
        k_rows, v_rows = k.mT, tile.keys(tile.grouped(tile.inputs.v, heads)).mT
        peak, log_total = (tile.queries(saved.normalizers[heads, pl.ds(row, 1)]) for row in (0, 1))
        # This equals the sum of `weights * dweights` over all keys, in this tile or not.
        products = saved.out[heads].astype(jnp.float32) * dout.astype(jnp.float32)
        mean_dweight = tile.queries(products.sum(1, keepdims=True))
        if saved.dlogsumexp is not None:  # Its derivative by a score is that score's weight.
            mean_dweight -= tile.queries(saved.dlogsumexp[heads])
        if dbias is not None:
            dbias[heads] = jnp.where(tile.starts_group, 0, dbias[heads])
        for keys in tile.chunks:
            scores = tile.scores(heads, keys, k_rows, q)
            weights = jnp.exp(tile.masked(heads, keys, scores) - peak - log_total)
            dscores = weights * (matmul(v_rows[:, keys], dout) - mean_dweight)
            if cap := tile.settings.soft_cap:
                dscores *= 1 - jnp.square(scores * (1 / cap))
            if dbias is not None:
                for row, blocks in enumerate(tile.bias_blocks(keys)):
                    for column, block in enumerate(blocks):
                        dbias[heads, block] += dscores[:, _lanes(row), _lanes(column)]
            yield _Chunk(heads, keys, q, k[..., keys], dout, weights, dscores)


def _add(
    gradient: Ref, total: Ref | None, at: Any, term: jax.Array, first: Flag, scale: float = 1
) -> None:
    """Add a term to a float32 total, and store `scale` times the total so far."""
    if total is not None:
        term += jnp.where(first, 0, total[at])
        total[at] = term
    gradient[at] = (term if scale == 1 else term * scale).astype(gradient.dtype)


def _lanes(block: int) -> slice:
    return slice(block * LANES, (block + 1) * LANES)
