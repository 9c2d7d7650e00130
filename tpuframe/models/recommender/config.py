"""The `model` section of a recommender's config."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tpuframe.config import Fraction, NonNegativeFloat, PositiveInt, Problem, Section


@dataclass(frozen=True)
class RecommenderConfig(Section):
    head: Literal["binary", "next_item"] = "binary"
    num_items: PositiveInt | None = None
    recall_at: tuple[PositiveInt, ...] = (10,)
    embedding_dim: PositiveInt = 32
    bottom_mlp: tuple[PositiveInt, ...] = (64,)
    interaction: Literal["dot", "cross"] = "dot"
    cross_layers: PositiveInt = 3
    cross_rank: PositiveInt | None = None
    top_mlp: tuple[PositiveInt, ...] = (128, 64)
    dropout_rate: Fraction = 0.0
    embedding_optimizer: Literal["sgd", "adagrad", "row_wise_adagrad", "adam", "ftrl"] = "adam"
    embedding_learning_rate: NonNegativeFloat = 0.01
    sharding: Literal["mod", "div"] = "mod"
    backend: Literal["xla", "sparsecore"] = "xla"
    pretrained: str | None = None
    """An earlier run of this task to start from."""
    checkpoint: int | Literal["latest", "best"] = "latest"

    def problems(self) -> Iterator[Problem]:
        for key in ("num_items", "recall_at"):
            if self.head == "binary" and getattr(self, key) != getattr(RecommenderConfig, key):
                yield (
                    key,
                    "only the next_item head uses it; remove it, or set model.head=next_item.",
                )
        for key in ("cross_layers", "cross_rank"):
            if self.interaction == "dot" and getattr(self, key) != getattr(RecommenderConfig, key):
                yield key, "only DCNv2 uses it; remove it, or set model.interaction=cross."
