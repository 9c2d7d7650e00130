"""A recommender's examples as arrays, and as rows of words for a file."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from tpuframe.data.ragged import Ragged, offsets_of, positions_in
from tpuframe.embedding import Bags


class Widths(NamedTuple):
    dense: int
    bags: int
    has_weights: bool


@dataclasses.dataclass(frozen=True)
class Examples:
    labels: np.ndarray
    dense: np.ndarray
    """[examples, width], NaN where a value is missing."""
    bag_sizes: np.ndarray
    """[examples, bags], for the fields of all tables in order."""
    ids: np.ndarray
    """Example after example, and within one bag after bag."""
    weights: np.ndarray | None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def widths(self) -> Widths:
        return Widths(self.dense.shape[1], self.bag_sizes.shape[1], self.weights is not None)

    def tables(self, num_features: list[int]) -> list[Bags]:
        """The `enqueue` inputs of tables that have these numbers of bags."""
        starts = offsets_of(self.bag_sizes.ravel())[:-1].reshape(self.bag_sizes.shape)
        found = []
        for stop, count in zip(np.cumsum(num_features), num_features, strict=True):
            sizes = self.bag_sizes[:, stop - count : stop].ravel()
            places = starts[:, stop - count : stop].ravel().repeat(sizes) + positions_in(sizes)
            weights = np.ones(len(places), "f") if self.weights is None else self.weights[places]
            found.append(Bags(np.arange(len(sizes)).repeat(sizes), self.ids[places], weights))
        return found

    def to_rows(self) -> Ragged:
        """A row's int32 words: its label, dense values and bag sizes, then each id and weight."""
        head = np.hstack([self.labels[:, None], self.dense.view(np.int32), self.bag_sizes])
        columns = [self.ids] if self.weights is None else [self.ids, self.weights.view(np.int32)]
        offsets = offsets_of(head.shape[1] + len(columns) * self.bag_sizes.sum(1))
        words, in_head = np.empty(offsets[-1], np.int32), _in_head(offsets, head.shape[1])
        words[in_head], words[~in_head] = head.ravel(), np.stack(columns, axis=1).ravel()
        return Ragged(words, offsets)

    @classmethod
    def from_rows(cls, rows: Ragged, widths: Widths) -> Self:
        head_size = 1 + widths.dense + widths.bags
        in_head = _in_head(rows.offsets, head_size)
        head = rows.values[in_head].reshape(-1, head_size)
        tail = rows.values[~in_head].reshape(-1, 1 + widths.has_weights)
        labels, dense, sizes = (x.copy() for x in np.split(head, [1, 1 + widths.dense], axis=1))
        weights = tail[:, 1].view(np.float32) if widths.has_weights else None
        return cls(labels.ravel(), dense.view(np.float32), sizes, tail[:, 0], weights)

    def take(self, numbers: np.ndarray) -> Self:
        return self.from_rows(self.to_rows().take(numbers), self.widths)


def _in_head(offsets: np.ndarray, head_size: int) -> np.ndarray:
    in_head = np.zeros(offsets[-1], bool)
    in_head[offsets[:-1, None] + np.arange(head_size)] = True
    return in_head
