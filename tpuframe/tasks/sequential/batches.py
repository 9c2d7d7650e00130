"""Training batches of packed histories. A global batch depends on the seed and the step alone."""

import functools
from typing import Any, Self

import numpy as np

from tpuframe.data.ragged import Ragged, positions_in
from tpuframe.embedding import ShardedEmbedding, SparseBatch, bags_from_padded
from tpuframe.errors import DataError, UserError
from tpuframe.tasks.sequential.packing import PADDING, fill_rows, find_slots

STATE_FORMAT = 1
HELD_OUT = 2  # The eval event and the test event.


def enqueue(layer: ShardedEmbedding, items: np.ndarray, mode: str) -> SparseBatch:
    """[this host's rows, the table's features] item numbers as the table's input."""
    samples, ids, _ = bags_from_padded(items, PADDING)
    return layer.enqueue([samples], [ids], None, mode)


class TrainingRows:
    """Every history less its held-out events, cut from the end into windows, and packed.

    The rows' shapes are fixed. Each epoch deals the windows to them anew, and shuffles them.
    """

    def __init__(self, histories: Ragged, length: int, seed: int) -> None:
        self._items, self._length, self._seed = histories.values, length, seed
        targets = np.maximum(histories.lengths - HELD_OUT - 1, 0)
        if not targets.any():
            raise DataError(
                "no user has 4 events, so there is nothing to train on: each user's last two are "
                "held out. Check data.user_field"
            )
        counts = -(-targets // length)
        ends = targets.repeat(counts) - positions_in(counts) * length
        self._lengths = np.minimum(ends, length)
        self._starts = histories.starts.repeat(counts) + ends - self._lengths
        self._slots = find_slots(self._lengths, length)
        self._epoch = functools.lru_cache(maxsize=2)(self._deal)

    def __len__(self) -> int:
        return self._slots.num_rows

    @property
    def targets(self) -> np.ndarray:
        return Ragged.from_slices(self._items, self._starts + 1, self._lengths).values

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The inputs, targets and segment ids at rising positions of the endless sequence."""
        epochs, places = np.divmod(positions, len(self))
        parts = [self._take(int(epoch), places[epochs == epoch]) for epoch in np.unique(epochs)]
        inputs, targets, segment_ids = map(np.concatenate, zip(*parts, strict=True))
        return inputs, targets, segment_ids

    def _deal(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([self._seed, 0, epoch])
        windows = self._slots.occupants(self._lengths, rng.permutation(len(self._lengths)))
        return rng.permutation(len(self)), windows

    def _take(self, epoch: int, places: np.ndarray) -> tuple[np.ndarray, ...]:
        order, windows = self._epoch(epoch)
        slots, rows = self._slots.in_rows(order[places])
        starts, lengths = self._starts[windows[slots]], self._slots.lengths[slots]
        where = rows, self._slots.columns[slots], (len(places), self._length)
        inputs, segment_ids = fill_rows(Ragged.from_slices(self._items, starts, lengths), *where)
        targets, _ = fill_rows(Ragged.from_slices(self._items, starts + 1, lengths), *where)
        return inputs, targets, segment_ids


class Candidates:
    """The items in a step's softmax: all of them, or a sample drawn half by popularity."""

    def __init__(self, targets: np.ndarray, num_items: int, negatives: int, seed: int) -> None:
        self.count, self._seed = min(num_items, negatives), seed
        self.is_sampled = num_items > negatives
        self._chances = (
            np.bincount(targets, minlength=num_items) / len(targets) + 1 / num_items
        ) / 2
        self._cumulative = self._chances.cumsum()[:-1]

    def draw(self, step: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The items and their log weights, dealt to the rows of a global batch."""
        items, log_weights = np.arange(self.count), np.zeros(self.count)
        if self.is_sampled:
            # One draw from each of `count` equal strata has less variance than free draws.
            points = items + np.random.default_rng([self._seed, 1, step]).random(self.count)
            items = np.searchsorted(self._cumulative, points / self.count, side="right")
            log_weights = -np.log(self.count * self._chances[items])
        spare = (0, -self.count % rows)
        items = np.pad(items, spare, constant_values=PADDING).astype(np.int32)
        log_weights = np.pad(log_weights, spare, constant_values=-np.inf).astype(np.float32)
        return items.reshape(rows, -1), log_weights.reshape(rows, -1)


class HistoryBatches:
    """This host's rows of endless batches, which resume at any step at once."""

    def __init__(
        self,
        layer: ShardedEmbedding,
        rows: TrainingRows,
        candidates: Candidates,
        batch_size: int,
        own_rows: np.ndarray,
    ) -> None:
        self._layer, self._rows, self._candidates = layer, rows, candidates
        self._batch_size, self._own_rows = batch_size, own_rows
        self._step = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        size, own = self._batch_size, self._own_rows
        inputs, targets, segment_ids = self._rows.take(self._step * size + own)
        candidates, log_weights = (x[own] for x in self._candidates.draw(self._step, size))
        self._step += 1
        return {
            "ids": enqueue(self._layer, np.hstack([inputs, targets, candidates]), "training"),
            "segment_ids": segment_ids,
            "targets": targets,
            "candidates": candidates,
            "log_weights": log_weights,
        }

    def get_state(self) -> dict[str, int]:
        return {"format": STATE_FORMAT, "step": self._step}

    def set_state(self, state: dict[str, int]) -> None:
        if state["format"] != STATE_FORMAT:
            raise UserError("a newer tpuframe saved this run's data position; upgrade to resume.")
        self._step = state["step"]

    @staticmethod
    def merge_states(states: list[dict[str, int]]) -> dict[str, int]:
        """All hosts stand at the same place."""
        return states[0]
