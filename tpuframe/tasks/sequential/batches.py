"""Training batches of packed histories. A global batch depends on the seed and the step alone."""

import functools
from typing import Any, Self

import numpy as np

from tpuframe.data.ragged import Ragged, offsets_of, positions_in
from tpuframe.embedding import ShardedEmbedding, SparseBatch, bags_from_padded
from tpuframe.errors import DataError, UserError
from tpuframe.tasks.sequential.item_vectors import ItemVectors
from tpuframe.tasks.sequential.packing import PADDING, fill_rows, find_slots

STATE_FORMAT = 1


def enqueue(layer: ShardedEmbedding, items: np.ndarray, mode: str) -> SparseBatch:
    """[this host's rows, the table's features] item numbers as the table's input."""
    samples, ids, _ = bags_from_padded(items, PADDING)
    return layer.enqueue([samples], [ids], None, mode)


class TrainingRows:
    """Every history less its held-out events, cut from the end into windows, and packed.

    The rows' shapes are fixed. Each epoch deals the windows to them anew, and shuffles them.

    Args:
        histories: Each user's items, oldest first.
        length: The events in a row.
        seed: Of the shuffling.
        held_out: The events to leave off the end of each history, as one number or as [users].
        learned: bool [events]: those that the model has been trained on already. Only the windows
            with any other event are kept, and as many old ones, so that it does not forget those.
    """

    def __init__(
        self,
        histories: Ragged,
        length: int,
        seed: int,
        held_out: int | np.ndarray = 2,
        learned: np.ndarray | None = None,
    ) -> None:
        self._items, self._length, self._seed = histories.values, length, seed
        targets = np.maximum(histories.lengths - held_out - 1, 0)
        if not targets.any():
            most = int(np.max(held_out))
            raise DataError(
                f"no user has {most + 2} events, so there is nothing to train on: a user's first "
                f"event is only an input, and data.held_out_events keeps {most} back. Check "
                "data.user_field"
            )
        counts = -(-targets // length)
        ends = targets.repeat(counts) - positions_in(counts) * length
        self._lengths = np.minimum(ends, length)
        self._starts = histories.starts.repeat(counts) + ends - self._lengths
        self._is_new = ~learned if learned is not None and learned.any() else None
        if self._is_new is not None:
            self._keep_new_windows(self._is_new)
        self._slots = find_slots(self._lengths, length)
        self._epoch = functools.lru_cache(maxsize=2)(self._deal)

    def __len__(self) -> int:
        return self._slots.num_rows

    @property
    def targets(self) -> np.ndarray:
        return Ragged.from_slices(self._items, self._starts + 1, self._lengths).values

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The inputs, targets and segment ids at rising positions of the endless sequence."""
        inputs, segment_ids = self._filled(self._items, positions, shift=0)
        targets, _ = self._filled(self._items, positions, shift=1)
        return inputs, targets, segment_ids

    def new_targets(self, positions: np.ndarray) -> np.ndarray | None:
        """bool [rows, length]: the targets that no earlier run learned. None if none ran."""
        if self._is_new is None:
            return None
        return self._filled(self._is_new, positions, shift=1)[0] == 1

    def _keep_new_windows(self, is_new: np.ndarray) -> None:
        new_before = offsets_of(is_new)
        is_kept = new_before[self._starts + self._lengths + 1] > new_before[self._starts + 1]
        if not is_kept.any():
            return  # With nothing new, the run goes over the whole log again.
        # The size of the log is in the seed, so that each day replays other windows.
        rng = np.random.default_rng([self._seed, 2, len(is_new)])
        is_kept[rng.permutation(np.flatnonzero(~is_kept))[: is_kept.sum()]] = True
        self._starts, self._lengths = self._starts[is_kept], self._lengths[is_kept]

    def _deal(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([self._seed, 0, epoch])
        windows = self._slots.occupants(self._lengths, rng.permutation(len(self._lengths)))
        return rng.permutation(len(self)), windows

    def _filled(self, values: np.ndarray, positions: np.ndarray, shift: int) -> list[np.ndarray]:
        """Rows of `values` [events], from `shift` events into each window, and the segment ids."""
        epochs, places = np.divmod(positions, len(self))
        parts = []
        for epoch in np.unique(epochs):
            (order, windows), own = self._epoch(int(epoch)), places[epochs == epoch]
            slots, rows = self._slots.in_rows(order[own])
            starts, lengths = self._starts[windows[slots]] + shift, self._slots.lengths[slots]
            where = rows, self._slots.columns[slots], (len(own), self._length)
            parts.append(fill_rows(Ragged.from_slices(values, starts, lengths), *where))
        return list(map(np.concatenate, zip(*parts, strict=True)))


class Candidates:
    """The items in a step's softmax: all of them, or a sample drawn half by popularity.

    `among` limits them to some items, which must include the targets.
    """

    def __init__(
        self,
        targets: np.ndarray,
        num_items: int,
        negatives: int,
        seed: int,
        among: np.ndarray | None = None,
    ) -> None:
        self._items = np.arange(num_items) if among is None else among
        self.count, self._seed = min(len(self._items), negatives), seed
        self.is_sampled = len(self._items) > negatives
        shares = np.bincount(targets, minlength=num_items)[self._items] / len(targets)
        self._chances = (shares + 1 / len(self._items)) / 2
        self._cumulative = self._chances.cumsum()[:-1]

    def draw(self, step: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The items and their log weights, dealt to the rows of a global batch."""
        places, log_weights = np.arange(self.count), np.zeros(self.count)
        if self.is_sampled:
            # One draw from each of `count` equal strata has less variance than free draws.
            points = places + np.random.default_rng([self._seed, 1, step]).random(self.count)
            places = np.searchsorted(self._cumulative, points / self.count, side="right")
            log_weights = -np.log(self.count * self._chances[places])
        items = self._items[places]
        spare = (0, -self.count % rows)
        items = np.pad(items, spare, constant_values=PADDING).astype(np.int32)
        log_weights = np.pad(log_weights, spare, constant_values=-np.inf).astype(np.float32)
        return items.reshape(rows, -1), log_weights.reshape(rows, -1)


class RowDropout:
    """Hides the learned rows of some items that are being scored, which leaves their vectors.

    A new item has nothing but its vector, so the model must learn to rank by that alone.
    """

    def __init__(self, vectors: ItemVectors, rate: float, seed: int) -> None:
        self.vectors, self._has_vector = vectors, vectors.is_given()
        self._rate, self._seed = rate, seed

    def apply(
        self, items: np.ndarray, step: int, own_rows: np.ndarray, batch_size: int
    ) -> np.ndarray:
        """This host's item numbers [own rows, lookups], with padding in place of the hidden."""
        draws = np.random.default_rng([self._seed, 3, step]).random((batch_size, items.shape[1]))
        return np.where((draws[own_rows] < self._rate) & self._has_vector[items], PADDING, items)


class HistoryBatches:
    """This host's rows of endless batches, which resume at any step at once."""

    def __init__(
        self,
        layer: ShardedEmbedding,
        rows: TrainingRows,
        candidates: Candidates,
        batch_size: int,
        own_rows: np.ndarray,
        row_dropout: RowDropout | None = None,
        new_event_weight: float = 1.0,
    ) -> None:
        self._layer, self._rows, self._candidates = layer, rows, candidates
        self._row_dropout, self._new_event_weight = row_dropout, new_event_weight
        self._batch_size, self._own_rows = batch_size, own_rows
        self._step = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        size, own = self._batch_size, self._own_rows
        positions = self._step * size + own
        inputs, targets, segment_ids = self._rows.take(positions)
        candidates, log_weights = (x[own] for x in self._candidates.draw(self._step, size))
        scored, batch = np.hstack([targets, candidates]), {}
        if (is_new := self._rows.new_targets(positions)) is not None:
            batch["weights"] = np.where(is_new, self._new_event_weight, 1).astype(np.float32)
        if self._row_dropout:
            batch["item_vectors"] = self._row_dropout.vectors.of(np.hstack([inputs, scored]))
            scored = self._row_dropout.apply(scored, self._step, own, size)
        self._step += 1
        return batch | {
            "ids": enqueue(self._layer, np.hstack([inputs, scored]), "training"),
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
