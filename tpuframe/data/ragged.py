"""Many token sequences in one array, so that work on them costs no Python per sequence."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np


def offsets_of(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    """Where each sequence starts, followed by the total."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def positions_in(lengths: np.ndarray) -> np.ndarray:
    """Each item's position within its own sequence: [2, 3] gives [0, 1, 0, 1, 2]."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)


@dataclass(frozen=True)
class Ragged:
    """Sequences of different lengths. Sequence i is `values[offsets[i] : offsets[i + 1]]`."""

    #: [the total of all lengths, ...]
    values: np.ndarray
    #: int64 [sequences + 1]
    offsets: np.ndarray

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: np.ndarray | Sequence[int]) -> "Ragged":
        return cls(values, offsets_of(lengths))

    @classmethod
    def from_slices(cls, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> "Ragged":
        indices = np.repeat(starts, lengths) + positions_in(lengths)
        return cls.from_lengths(values.take(indices, axis=0), lengths)

    @classmethod
    def concatenate(cls, parts: Sequence["Ragged"]) -> "Ragged":
        values = np.concatenate([part.values for part in parts])
        return cls.from_lengths(values, np.concatenate([part.lengths for part in parts]))

    @property
    def starts(self) -> np.ndarray:
        return self.offsets[:-1]

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.values[a:b] for a, b in itertools.pairwise(self.offsets.tolist()))

    def take(self, indices: np.ndarray | slice) -> "Ragged":
        return Ragged.from_slices(self.values, self.starts[indices], self.lengths[indices])

    def filled_with(self, values: np.ndarray) -> "Ragged":
        """Sequences of the same lengths, in which sequence i holds only `values[i]`."""
        return Ragged(np.repeat(values, self.lengths), self.offsets)

    def truncate(self, limit: int) -> "Ragged":
        return Ragged.from_slices(self.values, self.starts, np.minimum(self.lengths, limit))

    def split(self, limit: int) -> "Ragged":
        """Cuts each sequence into pieces of at most `limit`. Empty sequences leave none."""
        counts = -(-self.lengths // limit)
        starts = np.repeat(self.starts, counts) + positions_in(counts) * limit
        return Ragged(self.values, np.append(starts, len(self.values)))

    def wrap(self, prefix: np.ndarray | Sequence[int], suffix: Sequence[int]) -> "Ragged":
        """Puts `prefix` before each sequence and `suffix` after it."""
        lengths = self.lengths + len(prefix) + len(suffix)
        positions = positions_in(lengths)
        is_own = (positions >= len(prefix)) & (
            positions < np.repeat(lengths - len(suffix), lengths)
        )
        values = np.empty(len(positions), np.int32)
        values[is_own] = self.values
        values[~is_own] = np.tile(np.array([*prefix, *suffix], np.int32), len(self))
        return Ragged.from_lengths(values, lengths)
