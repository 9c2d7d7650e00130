"""Ranking metrics on held-out data, for `tpuframe eval` and during training."""

import dataclasses
import logging
import statistics
from collections.abc import Callable, Sequence

import numpy as np
from jax.sharding import Mesh

from tpuframe.data import DataConfig, Tokenizer
from tpuframe.data.evaluation import eval_pipelines
from tpuframe.data.streams import Pipeline
from tpuframe.errors import ConfigError, DataError
from tpuframe.generation.placement import place_for_generation
from tpuframe.tasks.text.outputs import TextGenerator
from tpuframe.tasks.text.ranking_metrics import SPEARMAN, RankingMetric, has_relevant, spearman
from tpuframe.tasks.text.retrieval.judgments import (
    GradedPair,
    beir_judgments,
    pair_judgments,
    read_graded_pairs,
)
from tpuframe.tasks.text.retrieval.ranker import Ranker, Role, best_first, uses_reranker
from tpuframe.tasks.text.retrieval.runs import read_candidates
from tpuframe.tasks.text.sections import EvalConfig
from tpuframe.training.trainer import Trainer

Evaluate = Callable[[Trainer], dict[str, float]]

logger = logging.getLogger(__name__)


class RankedSet:
    """One entry of `data.eval`. It is read and checked at once, before any training."""

    def __init__(
        self, pipeline: Pipeline, data: DataConfig, config: EvalConfig, role: Role
    ) -> None:
        source = pipeline.source
        self.name, self.data = source.set_name, dataclasses.replace(data, prefix=source.prefix)
        self._metrics = list(filter(None, map(RankingMetric.parse, config.retrieval_metrics)))
        candidates = read_candidates(config.candidates) if config.candidates else None
        pairs: list[GradedPair] = []
        is_scored, is_beir = False, True
        if (judgments := beir_judgments(source, data, candidates)) is None:
            if candidates:
                raise ConfigError([("eval.candidates", f"{source.name} is not a BEIR folder.")])
            (pairs, is_scored), is_beir = (
                read_graded_pairs(pipeline, data, config.score_field),
                False,
            )
            judgments = pair_judgments(pairs, ranks_all=not is_scored and role != "reranker")
        has_candidates = bool(self._metrics) and judgments.candidates is not None
        self._uses_reranker = uses_reranker(role, has_candidates=has_candidates)
        #: Whether the records are like the training's. A loss would take a low grade for a match.
        self.has_loss = not is_scored and not (
            is_beir and (role == "reranker" or data.has_negatives)
        )
        self._judgments = judgments.first(config.max_examples)
        self._scored_pairs: Sequence[GradedPair] = ()
        if SPEARMAN in config.retrieval_metrics:
            if not is_scored:
                cause = f"the records of {source.name} have no {config.score_field!r}"
                raise ConfigError([("eval.score_field", f"{cause}; name their similarity.")])
            self._scored_pairs = pairs[: config.max_examples]
        if self._metrics:
            self._check_rankings(source.name, config)

    def scores(self, ranker: Ranker) -> tuple[dict[str, list[float]], int]:
        """Each metric's value for each query, and the number of queries.

        Spearman's correlation has one value, for the whole set.
        """
        found: dict[str, list[float]] = {}
        if self._metrics:
            rankings = list(zip(self._rankings(ranker), self._judgments.grades, strict=True))
            found = {m.name: [m.of_query(*x) for x in rankings] for m in self._metrics}
        if pairs := self._scored_pairs:
            queries, documents, grades = zip(*pairs, strict=True)
            own = [[index] for index in range(len(pairs))]
            scores = self._candidate_scores(ranker, queries, documents, own)
            found[SPEARMAN] = [spearman(np.concatenate(scores), grades)]
        return found, len(self._judgments.queries if self._metrics else pairs)

    def _rankings(self, ranker: Ranker) -> list[list[int]]:
        queries, documents = self._judgments.queries, self._judgments.documents
        if (lists := self._judgments.candidates) is not None:
            scores = self._candidate_scores(ranker, queries, documents, lists)
            return [ranking.tolist() for ranking, _ in map(best_first, lists, scores)]
        index = ranker.index(ranker.embedder.documents(ranker.model, documents))
        depth = max(metric.depth for metric in self._metrics)
        return index.search(ranker.embedder.queries(ranker.model, queries), depth)[0].tolist()

    def _candidate_scores(
        self,
        ranker: Ranker,
        queries: Sequence[str],
        documents: Sequence[str],
        lists: Sequence[Sequence[int]],
    ) -> list[np.ndarray]:
        if self._uses_reranker:
            return ranker.by_reranker(queries, documents, lists)
        # Only the documents that some query ranks are encoded.
        used = {document: row for row, document in enumerate(sorted(set().union(*lists)))}
        vectors = ranker.embedder.documents(ranker.model, [documents[i] for i in used])
        rows = [[used[document] for document in own] for own in lists]
        return ranker.by_vectors(ranker.embedder.queries(ranker.model, queries), vectors, rows)

    def _check_rankings(self, name: str, config: EvalConfig) -> None:
        """Refuses data on which any model would get the same score."""
        grades, lists = self._judgments.grades, self._judgments.candidates
        if lists is None and self._uses_reranker:
            remedy = "give a first stage's results, such as those of `tpuframe search`"
            raise ConfigError([("eval.candidates", f"a reranker needs them for {name}; {remedy}.")])
        pairs = zip(grades, lists or (), strict=False)
        if lists and not any(len({own.get(x, 0) for x in listed}) > 1 for own, listed in pairs):
            raise DataError(
                f"{name}: no query has documents of different relevance to rank. Name the "
                f"negatives in data.negative_field, or the grades in eval.score_field, which is "
                f"{config.score_field!r}"
            )
        if hopeless := sum(not has_relevant(own) for own in grades):
            message = "%s: %d of %d queries have no document of grade 1 or more, and score 0"
            logger.warning(message, name, hopeless, len(grades))


class RankedSets:
    """The held-out data, for the ranking metrics among `eval.metrics`."""

    def __init__(
        self, data: DataConfig, tokenizer: Tokenizer, config: EvalConfig, role: Role
    ) -> None:
        self._sets = [RankedSet(x, data, config, role) for x in eval_pipelines(data, tokenizer)]
        self.have_loss = all(part.has_loss for part in self._sets)
        self._has_warned = False

    def metrics(self, ranker_for: Callable[[DataConfig], Ranker]) -> tuple[dict[str, float], int]:
        """The metrics of all sets together and of each named one, and the number of queries."""
        values: dict[str, list[float]] = {}
        total = 0
        for part in self._sets:
            found, count = part.scores(ranker := ranker_for(part.data))
            total += count
            for metric, own in found.items():
                for key in [metric, *([f"{part.name}_{metric}"] if part.name else [])]:
                    values.setdefault(key, []).extend(own)
            if not self._has_warned:  # A run says it once, not at every evaluation.
                ranker.report_warnings()
        self._has_warned = True
        return {key: statistics.fmean(own) for key, own in values.items()}, total


def ranking_in_training(
    sets: RankedSets, text: TextGenerator, mesh: Mesh, losses: Evaluate | None
) -> Evaluate:
    """A job's `evaluate`. It ranks with a copy of the weights, which is freed afterwards."""

    def evaluate(trainer: Trainer) -> dict[str, float]:
        found = losses(trainer) if losses else {}
        model = place_for_generation(trainer.model, chip=text.chip, beside=trainer.optimizer_state)
        return found | sets.metrics(lambda data: Ranker.of(model, data, text, mesh))[0]

    return evaluate
