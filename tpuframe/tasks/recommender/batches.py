"""Turns examples into one host's batches. The global batches do not depend on the hosts."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tpuframe.embedding import ShardedEmbedding
from tpuframe.errors import UserError
from tpuframe.tasks.recommender.examples import Examples
from tpuframe.tasks.recommender.sections import SparseFeatures
from tpuframe.tasks.recommender.spool import Dataset
from tpuframe.tasks.recsys.files import as_tuple

Batch = dict[str, Any]
# The format of a saved position says how an epoch is shuffled: by a list, or by a cipher.
LISTED, COMPUTED = 1, 2
MOST_EXAMPLES_LISTED = 1 << 20


@dataclass(frozen=True)
class Batcher:
    """Makes this host's rows of global batches. `layer` may be abstract: no table is read."""

    layer: ShardedEmbedding
    tables: Sequence[SparseFeatures]
    global_batch_size: int
    own_rows: np.ndarray

    def batch(self, own: Examples, mode: str) -> Batch:
        bags = own.tables([len(as_tuple(table.fields)) for table in self.tables])
        samples, ids, weights = zip(*bags, strict=True)
        combiners = [table.combiner for table in self.tables]
        sparse = self.layer.enqueue(samples, ids, weights, mode, combiners)
        return {"ids": sparse, "dense": own.dense, "labels": own.labels}

    def in_order(self, examples: Dataset | Examples) -> Iterator[Batch]:
        """Every example once. `is_real` is false in the rows that fill up the last batch."""
        for start in range(0, len(examples), self.global_batch_size):
            numbers = start + self.own_rows
            batch = self.batch(examples.take(numbers % len(examples)), "inference")
            yield batch | {"is_real": numbers < len(examples)}


class ShuffledBatches:
    """Endless batches that hold each example once an epoch, and resume at any position at once."""

    def __init__(self, batcher: Batcher, examples: Dataset, seed: int) -> None:
        self._batcher, self._examples, self._seed = batcher, examples, seed
        self._order = functools.lru_cache(maxsize=2)(self._shuffle)
        self._format = LISTED if len(examples) <= MOST_EXAMPLES_LISTED else COMPUTED
        self._examples_used = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        positions = self._examples_used + self._batcher.own_rows
        epochs, places = np.divmod(positions, len(self._examples))
        numbers = [
            self._order(self._format, epoch)(places[epochs == epoch])
            for epoch in np.unique(epochs).tolist()
        ]
        self._examples_used += self._batcher.global_batch_size
        return self._batcher.batch(self._examples.take(np.concatenate(numbers)), "training")

    def get_state(self) -> dict[str, int]:
        return {"format": self._format, "examples_used": self._examples_used}

    def set_state(self, state: dict[str, int]) -> None:
        if state["format"] not in (LISTED, COMPUTED):
            raise UserError("a newer tpuframe saved this run's data position; upgrade to resume.")
        self._format, self._examples_used = state["format"], state["examples_used"]

    @staticmethod
    def merge_states(states: list[dict[str, int]]) -> dict[str, int]:
        """All hosts stand at the same place."""
        return states[0]

    def _shuffle(self, kind: int, epoch: int) -> Callable[[np.ndarray], np.ndarray]:
        if kind == LISTED:
            return np.random.default_rng([self._seed, epoch]).permutation(len(self._examples)).take
        keys = np.random.SeedSequence([self._seed, epoch]).generate_state(6, np.uint64)
        return functools.partial(permuted, count=len(self._examples), keys=keys)


def permuted(places: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """A permutation of `range(count)` that needs no memory: a Feistel cipher with cycle walking."""
    bits = (count.bit_length() + 1) // 2
    values, pending = places.astype(np.uint64), np.arange(len(places))
    while len(pending):
        left, right = values[pending] >> bits, values[pending] & ((1 << bits) - 1)
        for key in keys:
            mixed = (right + key) * 0xBF58476D1CE4E5B9
            mixed = (mixed ^ (mixed >> 31)) * 0x94D049BB133111EB
            left, right = right, left ^ (mixed >> (64 - bits))
        values[pending] = (left << bits) | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)
