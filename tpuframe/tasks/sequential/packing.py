"""Packs histories into rows of one length, several to a row."""

import collections
from typing import NamedTuple

import numpy as np

from tpuframe.data.ragged import Ragged, positions_in

PADDING = -1


class Slots(NamedTuple):
    """Places for sequences, in order of row and then of column."""

    rows: np.ndarray
    columns: np.ndarray
    lengths: np.ndarray

    @property
    def num_rows(self) -> int:
        return int(self.rows[-1]) + 1

    def occupants(self, lengths: np.ndarray, order: np.ndarray) -> np.ndarray:
        """The sequence in each slot. Those of one length take its slots in `order`."""
        found = np.empty(len(order), np.int64)
        by_length = order[np.argsort(lengths[order], kind="stable")]
        found[np.argsort(self.lengths, kind="stable")] = by_length
        return found

    def in_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slots of some rows, and for each the index into `rows`."""
        starts = np.searchsorted(self.rows, rows)
        counts = np.searchsorted(self.rows, rows, side="right") - starts
        return np.repeat(starts, counts) + positions_in(counts), np.arange(len(rows)).repeat(counts)


def find_slots(lengths: np.ndarray, width: int) -> Slots:
    """First-fit decreasing, worked on the counts of each length and not on the sequences."""
    left = np.bincount(lengths, minlength=width + 1)
    patterns, repeats = [], []
    while left.any():
        pattern, room, available = [], width, left.copy()
        while len(fitting := np.flatnonzero(available[: room + 1])):
            pattern.append(fitting[-1])
            available[fitting[-1]] -= 1
            room -= fitting[-1]
        count = min(left[length] // uses for length, uses in collections.Counter(pattern).items())
        left -= count * (left - available)
        patterns.append(np.array(pattern))
        repeats.append(count)
    per_row = np.repeat([len(pattern) for pattern in patterns], repeats)
    pairs = list(zip(patterns, repeats, strict=True))
    return Slots(
        np.arange(len(per_row)).repeat(per_row),
        np.concatenate([np.tile(pattern.cumsum() - pattern, count) for pattern, count in pairs]),
        np.concatenate([np.tile(pattern, count) for pattern, count in pairs]),
    )


def fill_rows(
    sequences: Ragged, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """The items and the segment ids of rows that hold each sequence at its row and column."""
    lengths = sequences.lengths
    items, segment_ids = np.full(shape, PADDING, np.int32), np.zeros(shape, np.int32)
    places = rows.repeat(lengths), columns.repeat(lengths) + positions_in(lengths)
    items[places], segment_ids[places] = sequences.values, columns.repeat(lengths) + 1
    return items, segment_ids
