"""The best items of a catalogue, or documents of a corpus, that no single device holds."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

# A device scores this many of its items at a time.
BLOCK_ITEMS = 16384


class TopItems(NamedTuple):
    scores: jax.Array
    """[queries, k], best first. Minus infinity marks a place for which no item is left."""
    items: jax.Array
    log_normalizers: jax.Array
    """The logsumexp of each query's scores over all items, the excluded ones too."""
    target_scores: jax.Array


@functools.partial(jax.jit, static_argnames=("k", "num_items", "mesh", "block_items"))
def sharded_top_k(
    vectors: jax.Array,
    queries: jax.Array,
    excluded: jax.Array,
    targets: jax.Array,
    *,
    k: int,
    num_items: int,
    mesh: Mesh,
    block_items: int = BLOCK_ITEMS,
) -> TopItems:
    """Each device ranks its own items, so only k a query leave it. Ties go to the lower item.

    Args:
        vectors: [rows, width], split evenly over the devices. Rows from `num_items` on are padding.
        queries: [queries, width].
        excluded: [2, pairs]: a query, and an item that it must not be given. Item -1 is padding.
        targets: [queries]: an item whose score is wanted, or -1.
    """
    axes, count = mesh.axis_names, len(queries)

    def best_of(scores: jax.Array, items: jax.Array) -> tuple[jax.Array, jax.Array]:
        scores, places = jax.lax.top_k(scores, k)
        return scores, jnp.take_along_axis(items, places, axis=1)

    def on_device(
        vectors: jax.Array, queries: jax.Array, excluded: jax.Array, targets: jax.Array
    ) -> TopItems:
        rows = len(vectors)
        size, first = min(rows, block_items), jax.lax.axis_index(axes) * rows

        def add_block(block: jax.Array, top: TopItems) -> TopItems:
            start = jnp.minimum(block * size, rows - size)  # The last block overlaps.
            items = first + start + jnp.arange(size)
            is_new = (items >= first + block * size) & (items < num_items)
            part = jax.lax.dynamic_slice_in_dim(vectors, start, size)
            scores = jnp.where(is_new, jnp.matmul(queries, part.T, precision="highest"), -jnp.inf)
            own = jnp.where(is_new & (items == targets[:, None]), scores, 0).sum(1)
            allowed = scores.at[excluded[0], excluded[1] - items[0]].set(
                -jnp.inf, mode="drop", wrap_negative_indices=False
            )
            best, places = jax.lax.top_k(allowed, min(k, size))
            return TopItems(
                *best_of(jnp.hstack([top.scores, best]), jnp.hstack([top.items, items[places]])),
                jnp.logaddexp(top.log_normalizers, jax.nn.logsumexp(scores, axis=1)),
                top.target_scores + own,
            )

        none = jnp.full((count, k), -jnp.inf, jnp.float32)
        top = TopItems(none, jnp.full((count, k), -1, jnp.int32), none[:, 0], jnp.zeros(count))
        top = jax.lax.fori_loop(0, -(-rows // size), add_block, top)
        return TopItems(
            *best_of(*(jax.lax.all_gather(x, axes, axis=1, tiled=True) for x in top[:2])),
            jax.nn.logsumexp(jax.lax.all_gather(top.log_normalizers, axes), axis=0),
            jax.lax.psum(top.target_scores, axes),
        )

    whole = PartitionSpec()
    specs = (PartitionSpec(axes), whole, whole, whole)
    run = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
    return run(vectors, queries, excluded, targets)
