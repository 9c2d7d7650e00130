"""The relative bias as a few blocks that serve every tile.

Cut the [key, query] bias into 128 x 128 blocks. All blocks on one diagonal are equal, and so are
all those beyond the last bucket's edge on either side: five distinct blocks for T5, at any length.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpuframe.kernels.dispatch import pallas_call
from tpuframe.kernels.flash.steps import Index, Ref
from tpuframe.kernels.flash.tiling import LANES
from tpuframe.kernels.relative_bias import bias_at, bucket_starts


@dataclasses.dataclass(frozen=True)
class BiasLayout:
    """The block diagonals, key block minus query block, that differ from each other."""

    first: int
    last: int
    q_offset: int
    bidirectional: bool
    max_distance: int

    @classmethod
    def covering(
        cls,
        q_length: int,
        k_length: int,
        q_offset: int,
        num_buckets: int,
        bidirectional: bool,
        max_distance: int,
    ) -> "BiasLayout":
        reach = bucket_starts(num_buckets, bidirectional, max_distance)[-1]
        # Diagonal d holds the relative positions within 127 of `128 * d - q_offset`.
        constant_below = (q_offset - reach - (LANES - 1)) // LANES
        constant_above = -(-(q_offset + (reach if bidirectional else 0) + LANES - 1) // LANES)
        lowest, highest = -((q_length - 1) // LANES), (k_length - 1) // LANES
        first, last = (min(max(d, lowest), highest) for d in (constant_below, constant_above))
        return cls(first, last, q_offset, bidirectional, max_distance)

    @property
    def blocks(self) -> int:
        return self.last - self.first + 1

    def block_of(self, diagonal: Index) -> Index:
        """The block that holds a diagonal's bias."""
        if isinstance(diagonal, int):
            return min(max(diagonal, self.first), self.last) - self.first
        return jnp.minimum(jnp.maximum(diagonal, self.first), self.last) - self.first


def bias_blocks(table: jax.Array, layout: BiasLayout) -> jax.Array:
    """Expand a float32 [buckets, heads] table to [heads, block, key, query]."""
    positions = (layout.last + 1) * LANES - layout.q_offset - np.arange((layout.blocks + 1) * LANES)
    line = bias_at(
        table, positions[None], bidirectional=layout.bidirectional, max_distance=layout.max_distance
    )
    return _expand(line)


# XLA needs several passes through HBM to shift each row by a different amount, which would cost a
# third as much as the attention itself. These two kernels do it in registers.
@jax.custom_vjp
def _expand(line: jax.Array) -> jax.Array:
    """From each head's bias at falling relative positions, [heads, 1, width], to its blocks."""
    blocks = line.shape[-1] // LANES - 1
    return _for_each_head("flash_bias", _expand_kernel, line, (blocks, LANES, LANES))


def _collapse(_: None, blocks: jax.Array) -> tuple[jax.Array]:
    width = (blocks.shape[1] + 1) * LANES
    return (_for_each_head("flash_bias_backward", _collapse_kernel, blocks, (1, width)),)


_expand.defvjp(lambda line: (_expand(line), None), _collapse)


def _expand_kernel(line: Ref, blocks: Ref) -> None:
    rows = line[...]
    while len(rows) < LANES:
        rows = jnp.concatenate([rows, pltpu.roll(rows, len(rows), axis=1)])
    for block in range(blocks.shape[0]):
        start = (blocks.shape[0] - block) * LANES
        blocks[block] = rows[:, start : start + LANES]


def _collapse_kernel(blocks: Ref, line: Ref) -> None:
    pieces = [blocks[block] for block in reversed(range(blocks.shape[0]))]
    rows = jnp.concatenate([jnp.zeros_like(pieces[0]), *pieces], axis=1)
    while half := len(rows) // 2:
        rows = rows[:half] + pltpu.roll(rows[half:], rows.shape[1] - half, axis=1)
    line[...] = rows


def _for_each_head(
    name: str, kernel: Callable[[Ref, Ref], None], x: jax.Array, out_shape: tuple[int, ...]
) -> jax.Array:
    def one_head(shape: tuple[int, ...]) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda head: (head, *[0] * len(shape)))

    return pallas_call(
        kernel,
        jax.ShapeDtypeStruct((len(x), *out_shape), jnp.float32),
        name=name,
        grid=(len(x),),
        in_specs=[one_head(x.shape[1:])],
        out_specs=one_head(out_shape),
    )(x)
