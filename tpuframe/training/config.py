"""The `optimizer` and `train` sections of a run's config."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from tpuframe.config import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Problem,
    Section,
)


@dataclasses.dataclass(frozen=True)
class OptimizerConfig(Section):
    name: Literal["adafactor", "adamw"] = "adafactor"
    learning_rate: PositiveFloat = 0.01
    """The peak."""
    schedule: Literal["constant", "rsqrt", "cosine", "linear"] = "rsqrt"
    warmup_steps: NonNegativeInt = 10_000
    warmup: Literal["linear", "constant"] = "linear"
    """Climb to the peak, or stay at it as T5's pretraining does."""
    decay_steps: PositiveInt | None = None
    """The step at which `cosine` and `linear` reach zero."""
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = None
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999

    @property
    def decays_to_zero(self) -> bool:
        return self.schedule in ("cosine", "linear")

    def problems(self) -> Iterator[Problem]:
        for key in ("beta1", "beta2"):
            if self.name != "adamw" and getattr(self, key) != getattr(OptimizerConfig, key):
                yield key, "only adamw uses it; remove it, or set optimizer.name=adamw."


@dataclasses.dataclass(frozen=True)
class TrainConfig(Section):
    steps: PositiveInt | None = 1000
    """None trains until the batches end."""
    global_batch_size: PositiveInt | None = None
    microbatches: PositiveInt = 1
    log_every: PositiveInt = 10
    eval_every: PositiveInt = 500
    checkpoint_every: PositiveInt = 500
    keep_checkpoints: PositiveInt = 3
    keep_best: str | None = None
    """An eval figure whose best checkpoint is kept too: lowest for a loss, otherwise highest."""
    max_nonfinite_steps: PositiveInt = 10
    profile_steps: tuple[PositiveInt, ...] = ()
    """The first and last step to capture a profile of."""

    def problems(self) -> Iterator[Problem]:
        span = self.profile_steps
        if span and (len(span) != 2 or span[0] > span[1]):
            yield "profile_steps", "expected the first and the last step, such as [10, 12]."
        if self.global_batch_size and self.global_batch_size % self.microbatches:
            batch = f"train.global_batch_size={self.global_batch_size}"
            yield "microbatches", f"{self.microbatches} does not divide {batch}; change either."
