"""The `model` and `loss` sections of a T5 run."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from tpuframe.config import (
    Fraction,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Problem,
    Section,
)
from tpuframe.errors import ConfigError
from tpuframe.layers.config import FeedForward
from tpuframe.models.t5.config import T5Config
from tpuframe.models.t5.specs import SpecName


@dataclasses.dataclass(frozen=True)
class ModelConfig(Section):
    """A preset, and any `T5Config` fields to set otherwise."""

    preset: str = "t5-1.1-base"
    spec: SpecName = "auto"
    vocab_size: PositiveInt | None = None
    d_model: PositiveInt | None = None
    d_ff: PositiveInt | None = None
    d_kv: PositiveInt | None = None
    num_heads: PositiveInt | None = None
    num_encoder_layers: PositiveInt | None = None
    num_decoder_layers: PositiveInt | None = None
    feed_forward: FeedForward | None = None
    tie_embeddings: bool | None = None
    scale_decoder_outputs: bool | None = None
    dropout_rate: Fraction | None = None
    norm_epsilon: PositiveFloat | None = None
    relative_buckets: PositiveInt | None = None
    relative_max_distance: PositiveInt | None = None

    def architecture(self) -> T5Config:
        overrides = self._overrides()
        if self.tie_embeddings is not None:  # The scale makes up for a tied table's large entries.
            overrides.setdefault("scale_decoder_outputs", self.tie_embeddings)
        return T5Config.preset(self.preset, **overrides)

    def problems(self) -> Iterator[Problem]:
        try:
            self.architecture()
        except ConfigError as error:
            yield from error.problems

    def _overrides(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(T5Config)}
        return {name: value for name, value in values.items() if value is not None}


@dataclasses.dataclass(frozen=True)
class LossConfig(Section):
    """Terms of the training objective. The logged loss is always plain cross entropy."""

    z_loss: NonNegativeFloat = 0.0
    label_smoothing: Fraction = 0.0
