"""Scores a ranking against relevance grades, from 0 to 1, by the definitions of trec_eval."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

SPEARMAN = "spearman"
NAMES = ("ndcg@K", "mrr@K", "map@K", "recall@K", SPEARMAN)
# A metric with no cutoff looks this far down a ranking, which is the length of a TREC run.
_DEPTH = 1000
# A document counts as relevant from this grade on.
_RELEVANT = 1


def _ndcg(ranked: np.ndarray, judged: np.ndarray, depth: int) -> float:
    def gain(grades: np.ndarray) -> float:
        return float((grades.clip(0) / np.log2(np.arange(len(grades)) + 2)).sum())

    return gain(ranked) / gain(np.sort(judged)[::-1][:depth])


def _reciprocal_rank(ranked: np.ndarray, _judged: np.ndarray, _depth: int) -> float:
    return float(np.max(1 / _ranks_of_relevant(ranked), initial=0))


def _average_precision(ranked: np.ndarray, judged: np.ndarray, _depth: int) -> float:
    ranks = _ranks_of_relevant(ranked)
    return float((np.arange(1, len(ranks) + 1) / ranks).sum() / (judged >= _RELEVANT).sum())


def _recall(ranked: np.ndarray, judged: np.ndarray, _depth: int) -> float:
    return float((ranked >= _RELEVANT).sum() / (judged >= _RELEVANT).sum())


def _ranks_of_relevant(ranked: np.ndarray) -> np.ndarray:
    return 1 + np.flatnonzero(ranked >= _RELEVANT)


# Each takes one query's grades in ranked order, all of its grades, and the cutoff.
_OF_A_QUERY: dict[str, Callable[[np.ndarray, np.ndarray, int], float]] = {
    "ndcg": _ndcg,
    "mrr": _reciprocal_rank,
    "map": _average_precision,
    "recall": _recall,
}
_NAME = re.compile(rf"({'|'.join(_OF_A_QUERY)})(?:(?:@|_at_)([1-9]\d{{0,5}}))?")


class RankingMetric(NamedTuple):
    kind: str
    cutoff: int | None

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """Reads `ndcg@10` or `ndcg_at_10`. It gives None for the name of any other metric."""
        match = _NAME.fullmatch(name)
        return cls(match[1], int(match[2]) if match[2] else None) if match else None

    @property
    def name(self) -> str:
        """As it is logged."""
        return f"{self.kind}_at_{self.cutoff}" if self.cutoff else self.kind

    @property
    def depth(self) -> int:
        return self.cutoff or _DEPTH

    def of_query(self, ranking: Sequence[int], grades: Mapping[int, float]) -> float:
        """`ranking` lists documents, best first. One that `grades` lacks is not relevant."""
        if not has_relevant(grades):
            return 0.0
        ranked = np.array([grades.get(document, 0) for document in ranking[: self.depth]], float)
        return _OF_A_QUERY[self.kind](ranked, np.array(list(grades.values())), self.depth)


def has_relevant(grades: Mapping[int, float]) -> bool:
    return max(grades.values(), default=0) >= _RELEVANT


def is_retrieval_metric(name: str) -> bool:
    return name == SPEARMAN or RankingMetric.parse(name) is not None


def logged_name(name: str) -> str:
    metric = RankingMetric.parse(name)
    return metric.name if metric else name


def spearman(found: np.ndarray, wanted: Sequence[float]) -> float:
    from scipy import stats

    return float(stats.spearmanr(found, wanted).statistic)
