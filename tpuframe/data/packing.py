"""Lays examples out in the rows of a batch, one a row or several end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpuframe.data.features import Batch, Examples, FeatureGroup
from tpuframe.data.ragged import offsets_of, positions_in
from tpuframe.errors import ConfigError

# First fit looks at this many of the newest rows, which keeps its cost linear.
_OPEN_ROWS = 32


class Tiling(NamedTuple):
    """What the rows of a global batch, and their lengths, must be multiples of."""

    rows: int = 1
    length: int = 8


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


class BatchBuffer:
    """A batch being filled. A row that is never written stays padding."""

    def __init__(self, rows: int, groups: Sequence[FeatureGroup], pad_id: int = 0) -> None:
        self._groups = groups
        #: For each group, int32 [its features and then its segment ids, rows, length].
        self.arrays = [np.zeros((len(x.dtypes), rows, x.length), np.int32) for x in groups]
        for group, array in zip(groups, self.arrays, strict=True):
            if pad_id:
                array[: len(group.tokens)] = pad_id

    def batch(self, rows: slice = slice(None)) -> Batch:
        """The named arrays, [rows, length]. Float features were held as their int32 bits."""
        return {
            name: values[rows].view(dtype)
            for group, array in zip(self._groups, self.arrays, strict=True)
            for (name, dtype), values in zip(group.dtypes.items(), array, strict=True)
        }


@dataclass(frozen=True)
class Rows:
    """Rows without their padding, laid end to end."""

    #: For each group, int32 [its features and then its segment ids, the positions of all rows].
    arrays: list[np.ndarray]
    #: For each group, where each row starts, followed by the total.
    offsets: list[list[int]]

    def __len__(self) -> int:
        return len(self.offsets[0]) - 1

    def write(self, row: int, buffer: BatchBuffer, into: int) -> None:
        """Copies one of these rows into row `into` of the buffer, whose rest stays padding."""
        for array, offsets, padded in zip(self.arrays, self.offsets, buffer.arrays, strict=True):
            start, stop = offsets[row : row + 2]
            padded[:, into, : stop - start] = array[:, start:stop]


def make_rows(examples: Examples, groups: Sequence[FeatureGroup], *, pack: bool) -> Rows:
    """Gives each example a row of its own or, with `pack`, a segment of the first it fits in."""
    examples_per_row = np.ones(len(examples), np.int64)
    if pack:
        row_of_example = _first_fit(examples.lengths, [group.length for group in groups])
        examples = examples.take(np.argsort(row_of_example, kind="stable"))
        examples_per_row = np.bincount(row_of_example)
    segments = (positions_in(examples_per_row) + 1).astype(np.int32)
    first_examples = offsets_of(examples_per_row)
    return Rows(
        [np.vstack([x.values.T, np.repeat(segments, x.lengths)]) for x in examples.groups],
        [x.offsets[first_examples].tolist() for x in examples.groups],
    )


def _first_fit(sizes: np.ndarray, row_lengths: Sequence[int]) -> np.ndarray:
    """The row of each example, given their [examples, groups] sizes. It must fit in every group."""

    # To test all groups with one subtraction, one integer holds a row's free positions. Each group
    # has 32 bits of it, and the highest is a guard that starts at 1. Subtracting an example's sizes
    # borrows from a guard, and so clears it, exactly in the groups where the example does not fit.
    def as_integer(counts: Sequence[int]) -> int:
        return sum(count << (32 * group) for group, count in enumerate(counts))

    guards = as_integer([1 << 31] * len(row_lengths))
    empty_row = guards + as_integer(row_lengths)
    free: list[int] = []
    rows = []
    for size in map(as_integer, sizes.tolist()):
        for row in range(max(0, len(free) - _OPEN_ROWS), len(free)):
            if (free[row] - size) & guards == guards:
                break
        else:
            row = len(free)
            free.append(empty_row)
        free[row] -= size
        rows.append(row)
    return np.array(rows, np.int64)


def host_rows(batch_size: int, process_index: int, process_count: int) -> range:
    """The rows of a global batch that one host provides."""
    if batch_size < 1 or batch_size % process_count:
        raise ConfigError(
            f"train.global_batch_size: {batch_size} rows cannot be shared equally among "
            f"{process_count} hosts. Use a multiple of {process_count}"
        )
    if not 0 <= process_index < process_count:
        raise ValueError(f"there is no process {process_index} among {process_count}")
    size = batch_size // process_count
    return range(process_index * size, (process_index + 1) * size)
