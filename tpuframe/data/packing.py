"""Lays examples out in the rows of a batch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpuframe.data.objectives import Examples
from tpuframe.data.ragged import offsets_of, positions_in
from tpuframe.errors import ConfigError

Batch = dict[str, np.ndarray]

# The last of each is its segment ids.
ENCODER_KEYS = ("input_ids", "input_segment_ids")
DECODER_KEYS = ("decoder_input_ids", "target_ids", "decoder_segment_ids")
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

    def __init__(self, rows: int, lengths: tuple[int, int], pad_id: int = 0) -> None:
        self.encoder = np.zeros((len(ENCODER_KEYS), rows, lengths[0]), np.int32)
        self.decoder = np.zeros((len(DECODER_KEYS), rows, lengths[1]), np.int32)
        if pad_id:
            self.encoder[:-1] = self.decoder[:-1] = pad_id

    def batch(self, rows: slice = slice(None)) -> Batch:
        arrays = (*self.encoder[:, rows], *self.decoder[:, rows])
        return dict(zip(ENCODER_KEYS + DECODER_KEYS, arrays, strict=True))


@dataclass(frozen=True)
class Rows:
    """Rows without their padding, end to end, with one line of each array for each batch key."""

    encoder: np.ndarray
    encoder_offsets: list[int]
    decoder: np.ndarray
    decoder_offsets: list[int]

    def __len__(self) -> int:
        return len(self.encoder_offsets) - 1

    def write(self, row: int, buffer: BatchBuffer, into: int) -> None:
        start, stop = self.encoder_offsets[row : row + 2]
        buffer.encoder[:, into, : stop - start] = self.encoder[:, start:stop]
        start, stop = self.decoder_offsets[row : row + 2]
        buffer.decoder[:, into, : stop - start] = self.decoder[:, start:stop]


def make_rows(
    examples: Examples, lengths: tuple[int, int], *, pack: bool, start_id: int = 0
) -> Rows:
    """Gives each example a row of its own or, with `pack`, a segment of the first it fits in."""
    per_row = np.ones(len(examples), np.int64)
    if pack:
        row_of_example = _first_fit(examples, lengths)
        examples = examples.take(np.argsort(row_of_example, kind="stable"))
        per_row = np.bincount(row_of_example)
    inputs, targets = examples.inputs, examples.targets
    segments = positions_in(per_row) + 1
    shifted = np.roll(targets.values, 1)
    shifted[targets.starts] = start_id
    row_offsets = offsets_of(per_row)
    return Rows(
        np.array([inputs.values, np.repeat(segments, inputs.lengths)], np.int32),
        inputs.offsets[row_offsets].tolist(),
        np.array([shifted, targets.values, np.repeat(segments, targets.lengths)], np.int32),
        targets.offsets[row_offsets].tolist(),
    )


def _first_fit(examples: Examples, lengths: tuple[int, int]) -> np.ndarray:
    input_room: list[int] = []
    target_room: list[int] = []
    rows = []
    sizes = zip(examples.inputs.lengths.tolist(), examples.targets.lengths.tolist(), strict=True)
    for input_size, target_size in sizes:
        for row in range(max(0, len(input_room) - _OPEN_ROWS), len(input_room)):
            if input_size <= input_room[row] and target_size <= target_room[row]:
                break
        else:
            row = len(input_room)
            input_room.append(lengths[0])
            target_room.append(lengths[1])
        input_room[row] -= input_size
        target_room[row] -= target_size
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
