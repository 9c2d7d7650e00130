"""Packs the examples of each step, one a row, into the cheapest of a few shapes that holds them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from tpuframe.data.features import Batch, with_lengths
from tpuframe.data.loader import State, TrainingBatches
from tpuframe.data.packing import BatchBuffer, Tiling
from tpuframe.data.ragged import offsets_of, positions_in
from tpuframe.data.shapes import (
    FREE_COMPILES,
    CompileCost,
    RowCost,
    Shape,
    assign_rows,
    choose_buckets,
    slots,
)
from tpuframe.data.text_rows import TextRows

#: Runs a function on every host, and gives each the results of all.
OnAllHosts = Callable[[Callable[[], Any]], Sequence[Any]]

# Assigning rows takes time that grows with the square of a pool's size.
_LARGEST_POOL = 128


class RepackedBatches:
    """The steps of unpacked `TrainingBatches`, with less padding and the same position.

    An example stays on its host and in its microbatch, which is every `microbatches`-th row. Each
    batch gains `example_ids`, [rows, slots]: the row that each segment had in the global batch.
    """

    def __init__(
        self,
        batches: TrainingBatches | TextRows,
        tiling: Tiling,
        cost: RowCost,
        microbatches: int = 1,
        on_all_hosts: OnAllHosts = lambda function: [function()],
        compiles: CompileCost = FREE_COMPILES,
    ) -> None:
        self._batches, self._on_all_hosts = batches, on_all_hosts
        self._microbatches = microbatches
        hosts, count = batches.process_count, len(batches.rows) // microbatches
        each = batches.rows_per_example
        sizes = range(each, max(each, _LARGEST_POOL) + 1, each)
        self._pool_size = max(size for size in sizes if count % size == 0)
        self._pools_per_microbatch = count // self._pool_size
        self._pools = hosts * self._pools_per_microbatch * microbatches
        multiple = tiling.rows // math.gcd(tiling.rows, hosts * self._pools_per_microbatch)
        sample = batches.sample_lengths()
        self._tokens = self._pool_size * float(sample.sum(1).mean())
        padded = Shape(self._pool_size, tuple(group.length for group in batches.groups))
        self.buckets = choose_buckets(
            sample, padded, self._pools, tiling._replace(rows=multiple), cost, compiles, each
        )
        #: The mean `cost` of a global batch.
        self.cost_per_step = self._pools * self.buckets.mean(cost)
        self._batch: Batch = {}
        self._rows_of: dict[int, np.ndarray] = {}
        self._batches_read: int = batches.get_state()["batches"]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        fits = np.all(self._on_all_hosts(self._read), axis=0)
        shape = self.buckets.shapes[int(fits.argmax())]
        return self._packed(self._batch, shape, self._rows_of[shape.rows])

    def next_unpacked(self) -> tuple[list[bool], Callable[[int], Batch]]:
        """Like `next`, for a caller that agrees with the other hosts by itself.

        Returns which of the shape buckets would hold this host's examples, and a function that
        packs them into the shape with a given index. It stays valid after later batches are read.
        """
        fits = self._read()
        batch, rows_of, shapes = self._batch, self._rows_of, self.buckets.shapes
        return fits, lambda index: self._packed(batch, shapes[index], rows_of[shapes[index].rows])

    def get_state(self) -> State:
        return self._batches.get_state()

    def set_state(self, state: State) -> None:
        self._batches.set_state(state)
        self._batches_read = state["batches"]

    merge_states = staticmethod(TrainingBatches.merge_states)

    def close(self) -> None:
        self._batches.close()

    def global_shapes(self) -> list[tuple[Shape, int]]:
        """Each bucket's shape for a global batch, and the width of its `example_ids`."""
        return [
            (shape._replace(rows=self._pools * shape.rows), slots(self._pool_size, shape.rows))
            for shape in self.buckets.shapes
        ]

    def expected_batches(self, steps_done: int, last_step: int | None) -> list[Batch]:
        """An empty batch of each shape that the rest of the run should meet, the soonest first."""
        buckets, end = self.buckets, last_step or math.inf
        expected = [
            (max(delay, steps_done) + 1 / share, shape)
            for shape, share, delay in zip(
                buckets.shapes, buckets.shares, buckets.delays, strict=True
            )
            if share
        ]
        return [self._empty(shape) for step, shape in sorted(expected) if step <= end]

    def describe(self) -> str:
        shapes = [
            f"{shape} (from step {delay + 1:,})" if delay else str(shape)
            for (shape, _), delay in zip(self.global_shapes(), self.buckets.delays, strict=True)
        ]
        fill = self._tokens / self.buckets.mean(sum)
        each = self._batches.rows_per_example
        examples = f"{self._pools * self._pool_size // each} examples"
        packed = f"each step's {examples}" if each == 1 else f"the texts of each step's {examples}"
        return (
            f"{packed} are packed into the first that holds them of {', '.join(shapes)}; "
            f"about {fill:.0%} of positions filled"
        )

    def _read(self) -> list[bool]:
        """Takes the next batch, and says which shapes would hold it and may be used by now."""
        self._batch = next(self._batches)
        self._batches_read += 1
        lengths = self._lengths(self._batch)
        groups = lengths.shape[1]
        lengths = lengths.reshape(-1, self._pool_size, self._microbatches, groups)
        pools = lengths.swapaxes(1, 2).reshape(-1, self._pool_size, groups)
        assigned: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        fits = []
        for shape, delay in zip(self.buckets.shapes, self.buckets.delays, strict=True):
            if shape.rows not in assigned:
                assigned[shape.rows] = assign_rows(pools, shape.rows)
            holds = bool((assigned[shape.rows][1] <= shape.lengths).all())
            fits.append(holds and self._batches_read > delay)
            if fits[-1] and self._batches.process_count == 1:
                break
        self._rows_of = {rows: row_of for rows, (row_of, _) in assigned.items()}
        return fits

    def _packed(self, batch: Batch, shape: Shape, row_in_pool: np.ndarray) -> Batch:
        """Moves each example to its row. `row_in_pool` is [this host's pools, pool size]."""
        part, _, microbatch = np.indices(
            (self._pools_per_microbatch, self._pool_size, self._microbatches)
        )
        row = row_in_pool.reshape(
            self._pools_per_microbatch, self._microbatches, self._pool_size
        ).swapaxes(1, 2)
        row_of = ((part * shape.rows + row) * self._microbatches + microbatch).ravel()
        packed = self._empty(shape)
        order = np.argsort(row_of, kind="stable")
        row_of, per_row = row_of[order], np.bincount(row_of, minlength=len(packed["example_ids"]))
        slot = positions_in(per_row)

        for group, sizes in zip(self._batches.groups, self._lengths(batch)[order].T, strict=True):
            in_row = np.diff(offsets_of(sizes)[offsets_of(per_row)])
            to = np.repeat(row_of, sizes), positions_in(in_row)
            source = np.repeat(order, sizes), positions_in(sizes)
            for key in group.features:
                packed[key][to] = batch[key][source]
            packed[group.segment_ids][to] = np.repeat(slot + 1, sizes)
        packed["example_ids"][row_of, slot] = self._batches.rows.start + order
        return batch | packed

    def _empty(self, shape: Shape) -> Batch:
        """This host's part of a batch that is all padding."""
        rows = self._pools_per_microbatch * shape.rows * self._microbatches
        groups = with_lengths(self._batches.groups, shape.lengths)
        example_ids = np.zeros((rows, slots(self._pool_size, shape.rows)), np.int32)
        return BatchBuffer(rows, groups, self._batches.pad_id).batch() | {
            "example_ids": example_ids
        }

    def _lengths(self, batch: Batch) -> np.ndarray:
        """The lengths of the examples of an unpacked batch: [rows, feature groups]."""
        segment_ids = (batch[group.segment_ids] for group in self._batches.groups)
        return np.stack([np.count_nonzero(ids, axis=1) for ids in segment_ids], axis=1)
