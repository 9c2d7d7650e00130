"""The `model` section of a sequential recommender's config."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tpuframe.config import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt, Problem, Section
from tpuframe.layers.config import Execution, LayerConfig
from tpuframe.models.family import SpecName


@dataclass(frozen=True)
class SequentialConfig(Section):
    d_model: PositiveInt = 64
    d_ff: PositiveInt = 128
    num_heads: PositiveInt = 2
    num_layers: PositiveInt = 2
    max_length: PositiveInt = 48
    """The events in a packed row, and the most that a prediction looks back."""
    spec: SpecName = "auto"
    dropout_rate: Fraction = 0.0
    input_dropout_rate: Fraction = 0.5
    output_dropout_rate: Fraction = 0.3
    negatives: PositiveInt = 2048
    """The items sampled for each step's softmax. A catalogue no larger is used whole."""
    recall_at: tuple[PositiveInt, ...] = (10,)
    exclude_seen: bool = True
    embedding_learning_rate: NonNegativeFloat | None = None
    sharding: Literal["mod", "div"] = "mod"
    pretrained: str | None = None
    """An earlier run of this task to start from."""
    checkpoint: int | Literal["latest", "best"] = "latest"
    item_vector_dim: PositiveInt = 256
    """The most principal components of `data.item_vectors` that are kept."""
    row_dropout_rate: Fraction = 0.3
    """The share of scored items that training ranks by their vectors alone."""
    new_event_weight: PositiveFloat = 3.0
    """In a warm start's loss, the weight of an event that no earlier run has trained on."""

    def problems(self) -> Iterator[Problem]:
        if self.d_model % self.num_heads:
            yield "num_heads", f"must divide model.d_model={self.d_model}."
        if not self.recall_at:
            yield "recall_at", "is empty; give at least one K, as in [10]."

    def layer_config(self, execution: Execution) -> LayerConfig:
        return LayerConfig(
            d_model=self.d_model,
            d_ff=self.d_ff,
            d_kv=self.d_model // self.num_heads,
            num_heads=self.num_heads,
            dropout_rate=self.dropout_rate,
            execution=execution,
        )

    @property
    def num_parameters(self) -> int:
        """In the layers' matrices."""
        return self.num_layers * self.d_model * (4 * self.d_model + 3 * self.d_ff)
