"""What the forward and backward kernels share: their inputs, their grid and a tile's scores.

Arrays are [batch, heads, head_dim, length] and scores are [key, query]. With the length in the
lanes, any head size fills whole registers, and softmax statistics are rows that need no shuffles.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpuframe.kernels.attention import Window, matmul_precision
from tpuframe.kernels.dispatch import pallas_call
from tpuframe.kernels.flash.bias import BiasLayout
from tpuframe.kernels.flash.steps import Flag, Index, Ref, Step, read_step, step_table
from tpuframe.kernels.flash.tiling import LANES, Axis, Tiling

T = TypeVar("T")

_SCORES_AHEAD = 2**17


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything about a call that is fixed when it is traced."""

    tiling: Tiling
    bias: BiasLayout | None
    causal: bool
    scale: float
    window: Window | None
    soft_cap: float | None
    has_logsumexp: bool
    q_offset: int
    """The index of the key that stands at the first query's position."""


class Inputs(NamedTuple):
    """The arrays of a call, or their block specs, or their blocks in a kernel."""

    q: Any
    k: Any
    v: Any
    bias: Any  # [heads, block, key, query] or None
    q_ids: Any  # [batch, 1, length] or None
    kv_ids: Any
    mask: Any  # [batch or 1, heads or 1, key, query] or None


class Grid:
    """The grid (head group, batch row, step), and the blocks that follow it."""

    def __init__(self, settings: Settings, inputs: Inputs, outer: Literal["q", "k"]) -> None:
        self.settings, self.tiling, self.inputs = settings, settings.tiling, inputs
        ids = inputs.q_ids, inputs.kv_ids
        self.table = step_table(
            self.tiling, settings.causal, *ids, outer, settings.window, settings.q_offset
        )

    def blocks(self, x: Any, along: Literal["q", "k"]) -> pl.BlockSpec | None:
        """The step's heads and tile of a [batch, heads or kv_heads, features, length] array."""
        if x is None:
            return None
        axis, tile_at = self._along(along)
        sharing, heads = self.inputs.q.shape[1] // x.shape[1], self.tiling.heads_per_step
        groups_a_head = sharing // heads

        def block_at(group: Index, row: Index, step: Index, table: Ref) -> tuple[Index, ...]:
            # Floor division would bring in a sign test that Mosaic need not make.
            block = jax.lax.div(group, groups_a_head) if groups_a_head > 1 else group
            return row, block, 0, tile_at(table, row, step)

        return pl.BlockSpec((None, max(heads // sharing, 1), x.shape[2], axis.tile), block_at)

    def bias_blocks(self) -> pl.BlockSpec | None:
        if self.inputs.bias is None:
            return None
        shape = (self.tiling.heads_per_step, *self.inputs.bias.shape[1:])
        return pl.BlockSpec(shape, lambda group, *_: (group, 0, 0, 0))

    def run(
        self,
        name: str,
        kernel: Callable[..., None],
        extra_inputs: Any,
        extra_specs: Any,
        outputs: Any,
        out_specs: Any,
        scratch: Any,
    ) -> Any:
        """Call `kernel(tile, extra_inputs, *outputs, scratch)` on the blocks of every step."""
        q, k, v, _, q_ids, _, _ = self.inputs
        ids = [None if q_ids is None else self._id_blocks(along) for along in ("q", "k")]
        arrays = self.blocks(q, "q"), self.blocks(k, "k"), self.blocks(v, "k"), self.bias_blocks()
        specs = Inputs(*arrays, ids[0], ids[1], self._mask_blocks())

        def body(table: Ref, inputs: Inputs, *refs: Any) -> None:
            row, index = pl.program_id(1), pl.program_id(2)
            step = read_step(table, self.tiling, row, index)
            starts_group = (row == 0) & (index == 0)
            pl.when(step.runs)(
                lambda: kernel(Tile(self.settings, inputs, step, starts_group), *refs)
            )

        return pallas_call(
            body,
            outputs,
            name=name,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(q.shape[1] // self.tiling.heads_per_step, len(q), self.table.shape[1]),
                in_specs=(specs, extra_specs),
                out_specs=out_specs,
                scratch_shapes=(scratch,),
            ),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "arbitrary", "arbitrary"),
                vmem_limit_bytes=self.tiling.vmem_bytes,
            ),
        )(self.table, self.inputs, extra_inputs)

    def _mask_blocks(self) -> pl.BlockSpec | None:
        if self.inputs.mask is None:
            return None
        by_row, by_head = (size > 1 for size in self.inputs.mask.shape[:2])
        tiling = self.tiling

        def block_at(group: Index, row: Index, step: Index, table: Ref) -> tuple[Index, ...]:
            at = read_step(table, tiling, row, step)
            return row if by_row else 0, group if by_head else 0, at.k_tile, at.q_tile

        heads = tiling.heads_per_step if by_head else 1
        return pl.BlockSpec((None, heads, tiling.k.tile, tiling.q.tile), block_at)

    def _id_blocks(self, along: Literal["q", "k"]) -> pl.BlockSpec:
        axis, tile_at = self._along(along)
        return pl.BlockSpec(
            (None, 1, axis.tile), lambda _, row, step, table: (row, 0, tile_at(table, row, step))
        )

    def _along(self, along: Literal["q", "k"]) -> tuple[Axis, Callable[..., Index]]:
        def tile_at(table: Ref, row: Index, step: Index) -> Index:
            at = read_step(table, self.tiling, row, step)
            return at.q_tile if along == "q" else at.k_tile

        return self.tiling.q if along == "q" else self.tiling.k, tile_at


class Tile:
    """A kernel's view of one grid step: some heads, a tile of queries and a tile of keys."""

    def __init__(self, settings: Settings, inputs: Inputs, step: Step, starts_group: Flag) -> None:
        self.settings, self.inputs, self.step = settings, inputs, step
        self.starts_group = starts_group
        self.q, self.k = settings.tiling.q, settings.tiling.k
        self.heads = _slices(settings.tiling.heads_per_step, settings.tiling.heads_per_chunk)
        self.chunks = _slices(self.k.tile, settings.tiling.chunk)
        self._visible = self._mask()

    def queries(self, x: jax.Array) -> jax.Array:
        """Zero what a [..., query] block holds beyond the array's end."""
        return _zero_overhang(x, self.q, self.step.q_tile)

    def keys(self, x: jax.Array) -> jax.Array:
        """Zero what a [..., key] block holds beyond the array's end."""
        return _zero_overhang(x, self.k, self.step.k_tile)

    def grouped(self, x: Ref, heads: slice) -> jax.Array:
        """The keys or values that some of the step's query heads read."""
        sharing = self.settings.tiling.heads_per_step // x.shape[0]
        if sharing == 1:
            return x[heads]
        return jnp.concatenate([x[pl.ds(h // sharing, 1)] for h in range(heads.start, heads.stop)])

    def scores(self, heads: slice, chunk: slice, k_rows: jax.Array, q: jax.Array) -> jax.Array:
        """`scale * k q + bias` for a chunk of keys, soft-capped, as [heads, key, query]."""
        scores = matmul(k_rows[:, chunk], q)
        if self.settings.scale != 1:
            scores *= self.settings.scale
        if self.inputs.bias is not None:
            rows = self.bias_blocks(chunk)
            scores += jnp.block([[self.inputs.bias[heads, block] for block in row] for row in rows])
        if cap := self.settings.soft_cap:
            scores = cap * jnp.tanh(scores * (1 / cap))
        return scores

    def masked(self, heads: slice, chunk: slice, scores: jax.Array) -> jax.Array:
        """-inf where hidden."""
        if (mask := self.inputs.mask) is not None:
            given = mask[heads if mask.shape[0] > 1 else slice(None), chunk].astype(jnp.float32)
            scores = jnp.where(given != 0, scores, -jnp.inf)
        if self._visible is None:
            return scores
        return jnp.where(self._visible[:, chunk], scores, -jnp.inf)

    def bias_blocks(self, chunk: slice) -> list[list[Index]]:
        """Which bias block belongs to each 128 x 128 block of a chunk's scores."""
        rows, columns = range(chunk.start // LANES, chunk.stop // LANES), self.q.tile // LANES
        return [[self._diagonals[row - column] for column in range(columns)] for row in rows]

    def ahead(self, items: Iterable[T]) -> Iterator[T]:
        """Yield each chunk's item only after those of the next few chunks have been traced.

        A matrix unit takes its matmuls in program order. With the next chunks' first matmuls
        ahead of this chunk's last ones, it has work while the vector unit does the softmax.
        """
        depth = max(1, _SCORES_AHEAD // (self.chunks[0].stop * self.q.tile))
        waiting: collections.deque[T] = collections.deque()
        for item in items:
            waiting.append(item)
            if len(waiting) > depth:
                yield waiting.popleft()
        yield from waiting

    @functools.cached_property
    def _diagonals(self) -> dict[int, Index]:
        assert self.settings.bias is not None
        rows, columns = self.k.tile // LANES, self.q.tile // LANES
        corner = self.step.k_tile * rows - self.step.q_tile * columns
        return {d: self.settings.bias.block_of(corner + d) for d in range(1 - columns, rows)}

    def _mask(self) -> jax.Array | None:
        q, k, shape = self.q, self.k, (1, self.k.tile, self.q.tile)
        visible = None
        if self.inputs.q_ids is not None or q.overhangs or k.overhangs:
            q_ids = self.queries(_ids_or_ones(self.inputs.q_ids, q))
            kv_ids = self.keys(_ids_or_ones(self.inputs.kv_ids, k))
            # Padding keys get an id of their own, so that padding queries do not see them.
            kv_ids = jnp.where(kv_ids == 0, jnp.iinfo(jnp.int32).min, kv_ids)
            kv_column = jnp.broadcast_to(kv_ids, (LANES, k.tile)).T
            visible = jnp.concatenate([kv_column] * (q.tile // LANES), axis=1)[None] == q_ids[None]
        causal, window = self.settings.causal, self.settings.window
        if causal or window:
            lead = self.step.q_tile * q.tile - self.step.k_tile * k.tile
            own_key = _iota((1, 1, q.tile), 2) + (lead + self.settings.q_offset)
            keys = _iota(shape, 1)
            near = keys <= (own_key + window[1] if window and not causal else own_key)
            if window:
                near &= keys >= own_key - window[0]
            visible = near if visible is None else visible & near
        return visible


def matmul(a: jax.Array, b: jax.Array, transpose_b: bool = False) -> jax.Array:
    """`a @ b` or `a @ b.mT`, with `b` rounded to the dtype of `a`, summed in float32."""
    if a.shape[:-2] == (1,):  # Mosaic repacks bfloat16 values that are rounded at rank 3.
        return matmul(a[0], b[0], transpose_b)[None]
    return jnp.einsum(
        "...ik,...jk->...ij" if transpose_b else "...ik,...kj->...ij",
        a,
        b.astype(a.dtype),
        precision=matmul_precision(a.dtype),
        preferred_element_type=jnp.float32,
    )


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _iota(shape: tuple[int, ...], dimension: int) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, shape, dimension)


def _ids_or_ones(ids: Ref | None, axis: Axis) -> jax.Array:
    return jnp.ones((1, axis.tile), jnp.int32) if ids is None else ids[...]


def _zero_overhang(x: jax.Array, axis: Axis, tile: Index) -> jax.Array:
    if not axis.overhangs:
        return x
    return jnp.where(
        _iota(x.shape, x.ndim - 1) < axis.length - tile * axis.tile, x, jnp.zeros_like(x)
    )
