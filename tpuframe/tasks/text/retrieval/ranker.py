"""Scores documents for queries, with an embedder's vectors or with a reranker."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from jax.sharding import Mesh

from tpuframe.data import DataConfig
from tpuframe.errors import UserError
from tpuframe.models.family import TextModel
from tpuframe.tasks.text.embedder import Embedder
from tpuframe.tasks.text.outputs import TextGenerator
from tpuframe.tasks.text.reranker import Reranker
from tpuframe.tasks.text.retrieval.index import VectorIndex, check_widths, unit_length

logger = logging.getLogger(__name__)

Role = Literal["embedder", "reranker"] | None
"""What a model was trained as. None stands for any other text model."""


def role_of(objective: str, architecture: Any) -> Role:
    if architecture.embedder or getattr(architecture, "num_decoder_layers", 1) == 0:
        return "embedder"
    return "reranker" if objective == "rerank" else None


def uses_reranker(role: Role, *, has_candidates: bool) -> bool:
    """Any other model can be either, so it says which it is taken for."""
    if role is None:
        way = "monoT5's score" if has_candidates else "the cosine of its encoder's mean outputs"
        logger.info("the model is not known as an embedder or a reranker; ranking by %s", way)
    return role == "reranker" or (role is None and has_candidates)


@dataclasses.dataclass(frozen=True)
class Ranker:
    model: TextModel
    embedder: Embedder
    reranker: Reranker
    mesh: Mesh

    @classmethod
    def of(cls, model: TextModel, data: DataConfig, text: TextGenerator, mesh: Mesh) -> Self:
        options = data, text.tokenizer, text.batch_size, text.compiler_options
        return cls(model, Embedder(*options), Reranker(*options), mesh)

    def __post_init__(self) -> None:
        if self.similarity not in ("cosine", "dot"):
            remedy = "To rank by another, set model.embedder.similarity to cosine or dot"
            raise UserError(f"the model compares vectors by {self.similarity} distance. {remedy}.")

    @property
    def similarity(self) -> str:
        embedder = getattr(self.model.config, "embedder", None)
        return embedder.similarity if embedder else "cosine"

    def report_warnings(self) -> None:
        for message, count in (self.embedder.warnings + self.reranker.warnings).items():
            logger.warning("%d %s", count, message)

    def index(self, documents: np.ndarray) -> VectorIndex:
        return VectorIndex(documents, self.mesh, by_cosine=self.similarity == "cosine")

    def similarities(self, queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
        """Of each row of `documents`, [pairs, width], to the same row of `queries`."""
        check_widths(queries.shape[1], documents.shape[1])
        if self.similarity == "cosine":
            queries, documents = unit_length(queries), unit_length(documents)
        return (queries * documents).sum(axis=1)

    def by_vectors(
        self, queries: np.ndarray, documents: np.ndarray, candidates: Sequence[Sequence[int]]
    ) -> list[np.ndarray]:
        """For each query, the scores of its candidates, which are rows of `documents`."""
        return [
            self.similarities(query[None], documents[list(own)])
            for query, own in zip(queries, candidates, strict=True)
        ]

    def by_reranker(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        candidates: Sequence[Sequence[int]],
        places: Sequence[str] | None = None,
    ) -> list[np.ndarray]:
        """Like `by_vectors`, from texts. `places` has each document's file and line."""
        repeated = [query for query, own in zip(queries, candidates, strict=True) for _ in own]
        listed = list(itertools.chain(*candidates))
        texts, where = [documents[i] for i in listed], places and [places[i] for i in listed]
        scores = self.reranker.scores(self.model, repeated, texts, where) if listed else np.zeros(0)
        return np.split(scores, np.cumsum([len(own) for own in candidates])[:-1])


def best_first(documents: Sequence[int], scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both, ordered by score. Ties keep their order."""
    order = np.argsort(-scores, kind="stable")
    return np.array(documents, int)[order], scores[order]
