"""Ranks items by their number of events: the baseline, and the answer for a user with none."""

from collections.abc import Sequence

import numpy as np

from tpuframe.tasks.sequential.events import UNKNOWN
from tpuframe.tasks.sequential.ranking import HeldOut, ranking_metrics


class Popularity:
    def __init__(self, items: np.ndarray, num_items: int) -> None:
        """`items` has the item of each event that counts. A tie goes to the lower number."""
        self._counts = np.bincount(items[items != UNKNOWN], minlength=num_items)
        self._order = np.argsort(-self._counts, kind="stable")

    def items_with_events(self) -> np.ndarray:
        return np.flatnonzero(self._counts)

    def top(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Up to `k` items, and their shares of all events."""
        items = self._order[: min(k, np.count_nonzero(self._counts))]
        return items, self._counts[items] / self._counts.sum()

    def evaluate(
        self, held_out: HeldOut, cutoffs: Sequence[int], exclude_seen: bool
    ) -> dict[str, float]:
        """The metrics of `Ranker.evaluate`, by the same rules, under names of their own."""
        size, count = len(self._order), len(held_out.targets)
        places = np.empty(size + 1, np.int64)
        places[self._order], places[UNKNOWN] = np.arange(size), size
        histories, target_places = held_out.histories, places[held_out.targets]
        ranks, is_ranked = target_places + 1, held_out.targets != UNKNOWN
        if exclude_seen:
            users, seen = np.arange(count).repeat(histories.lengths), places[histories.values]
            is_ranked[users[seen == target_places[users]]] = False
            is_ahead = seen < target_places[users]
            pairs = np.sort(users[is_ahead] * size + seen[is_ahead])
            distinct = pairs[np.diff(pairs, prepend=-1) != 0]
            ranks -= np.bincount(distinct // size, minlength=count)
        metrics = ranking_metrics(ranks[is_ranked], count, cutoffs)
        return {f"popularity_{name}": value for name, value in metrics.items()}
