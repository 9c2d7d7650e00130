"""The `model`, `loss` and `eval` sections of a T5 run."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, Self

from tpuframe.config import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Problem,
    Section,
)
from tpuframe.errors import ConfigError, suggestion
from tpuframe.layers.config import FeedForward
from tpuframe.models.t5.config import T5Config
from tpuframe.models.t5.metrics import METRICS
from tpuframe.models.t5.specs import SpecName


@dataclasses.dataclass(frozen=True)
class ModelConfig(Section):
    """A preset or a trained model, and any `T5Config` fields to set otherwise."""

    preset: str | None = "t5-1.1-base"
    pretrained: str | None = None
    """A run directory, a Hugging Face folder or a hub name. It takes the preset's place."""
    checkpoint: PositiveInt | Literal["latest", "best"] = "latest"
    """Which checkpoint to take, when `pretrained` is a run directory."""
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

    @property
    def has_architecture(self) -> bool:
        """Whether the shape is known without reading `pretrained`."""
        has_preset = self.preset is not None and self.pretrained is None
        return has_preset or len(self._overrides()) == len(dataclasses.fields(T5Config))

    def architecture(self) -> T5Config:
        overrides = self._overrides()
        if not self.has_architecture:
            choices = "a hub name such as google/flan-t5-small, a folder or a run directory"
            raise ConfigError([("model.pretrained", f"is not set; give {choices}.")])
        if self.pretrained is not None or self.preset is None:
            return T5Config.from_mapping(overrides)
        if self.tie_embeddings is not None:  # The scale makes up for a tied table's large entries.
            overrides.setdefault("scale_decoder_outputs", self.tie_embeddings)
        return T5Config.preset(self.preset, **overrides)

    def shaped_like(self, found: T5Config) -> Self:
        """With the pretrained model's architecture written out. Only dropout may differ from it."""
        given, fields = self._overrides(), found.to_mapping()
        conflicts = [
            (f"model.{key}", f"is {value}, but {self.pretrained} has {fields[key]}; remove it.")
            for key, value in given.items()
            if key != "dropout_rate" and value != fields[key]
        ]
        if conflicts:
            raise ConfigError(conflicts)
        return dataclasses.replace(self, preset=None, **fields | given)

    def problems(self) -> Iterator[Problem]:
        if self.checkpoint != "latest" and self.pretrained is None:
            yield "checkpoint", "chooses among the checkpoints of model.pretrained; set that too."
        try:
            if self.has_architecture:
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


@dataclasses.dataclass(frozen=True)
class EvalConfig(Section):
    """What evaluation does besides finding the loss."""

    metrics: str | tuple[str, ...] = ()
    """Scores of generated text, as a list or with commas between them."""
    max_examples: PositiveInt | None = None
    """The metrics cover only this many examples, the first. The loss always covers all."""
    samples: NonNegativeInt = 0
    """How many outputs to show."""

    @property
    def metric_names(self) -> list[str]:
        names = self.metrics.split(",") if isinstance(self.metrics, str) else self.metrics
        return list(dict.fromkeys(name.strip().lower() for name in names if name.strip()))

    def problems(self) -> Iterator[Problem]:
        for name in self.metric_names:
            if name not in METRICS:
                known = f"the metrics are {', '.join(METRICS)}.{suggestion(name, METRICS)}"
                yield "metrics", f"unknown metric {name!r}; {known}"
