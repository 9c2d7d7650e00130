"""Turns examples into one host's batches. The global batches do not depend on the host count."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tpuframe.embedding import EmbeddingQueue, ShardedEmbedding
from tpuframe.errors import UserError
from tpuframe.tasks.recommender.records import Examples

Batch = dict[str, Any]
STATE_FORMAT = 1


@dataclass(frozen=True)
class Batcher:
    """Makes this host's part of global batches. `layer` may be abstract: no table is read."""

    layer: ShardedEmbedding
    combiners: Sequence[str]
    global_batch_size: int
    process_index: int
    process_count: int

    def batches(
        self, examples: Examples, choices: Iterator[np.ndarray], mode: str
    ) -> Iterator[Batch]:
        """Yields a batch for each array of example numbers in `choices`."""
        queue = EmbeddingQueue(self.layer)
        for step, chosen in enumerate(choices):
            own = chosen.reshape(self.process_count, -1)[self.process_index]
            inputs = (table.enqueue_inputs(own) for table in examples.tables)
            samples, ids, weights = zip(*inputs, strict=True)
            queue.enqueue(step, samples, ids, weights, mode, self.combiners)
            ids = queue.dequeue(step)
            yield {"ids": ids, "dense": examples.dense[own], "labels": examples.labels[own]}

    def in_order(self, examples: Examples) -> Iterator[Batch]:
        """Every example once. The last batch is filled up from the start, so trim the results."""
        size = self.global_batch_size
        starts = range(0, len(examples), size)
        choices = (np.arange(start, start + size) % len(examples) for start in starts)
        return self.batches(examples, choices, "inference")


class ShuffledBatches:
    """Endless batches that hold each example once an epoch, and resume at any position at once."""

    def __init__(self, batcher: Batcher, examples: Examples, seed: int) -> None:
        self._batcher, self._examples, self._seed = batcher, examples, seed
        self._seek(0)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        batch = next(self._batches)
        self._examples_used += self._batcher.global_batch_size
        return batch

    def get_state(self) -> dict[str, int]:
        return {"format": STATE_FORMAT, "examples_used": self._examples_used}

    def set_state(self, state: dict[str, int]) -> None:
        if state["format"] != STATE_FORMAT:
            raise UserError("a newer tpuframe saved this run's data position; upgrade to resume.")
        self._seek(state["examples_used"])

    @staticmethod
    def merge_states(states: list[dict[str, int]]) -> dict[str, int]:
        """All hosts stand at the same place."""
        return states[0]

    def _seek(self, examples_used: int) -> None:
        self._examples_used = examples_used
        choices = self._choices(examples_used)
        self._batches = self._batcher.batches(self._examples, choices, "training")

    def _choices(self, start: int) -> Iterator[np.ndarray]:
        count, size = len(self._examples), self._batcher.global_batch_size
        first_epoch, skip = divmod(start, count)
        waiting = np.zeros(0, np.int64)
        for epoch in itertools.count(first_epoch):
            order = np.random.default_rng([self._seed, epoch]).permutation(count)
            waiting, skip = np.concatenate([waiting, order[skip:]]), 0
            while len(waiting) >= size:
                yield waiting[:size]
                waiting = waiting[size:]
