"""The `train` section of a run's config."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from tpuframe.config import (
    PositiveFloat,
    PositiveInt,
    Problem,
    Section,
)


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
    """An eval metric whose best checkpoint is kept too."""
    max_nonfinite_steps: PositiveInt = 10
    profile_steps: tuple[PositiveInt, ...] = ()
    """The first and last step to capture a profile of."""
    epochs: PositiveFloat | None = None
    """Passes over the training data. The run works `steps` out from it."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row with no new best."""
    keep_best_mode: Literal["auto", "min", "max"] = "auto"
    checkpoint_seconds: PositiveFloat | None = None
    """Also save once this long has passed since the last checkpoint."""
    keep_every: PositiveInt | None = None
    """Save at each multiple of this step, and never prune those checkpoints."""
    trackers: tuple[Literal["wandb", "mlflow"], ...] = ()
    skip_spikes: bool = False
    """Leave out the update of a step whose gradient norm is far above the recent ones."""
    spike_sigmas: PositiveFloat = 6.0
    """How far above their mean, in standard deviations."""

    @property
    def spike_limit(self) -> float | None:
        """`spike_sigmas`, or None if no step is to be skipped for its size."""
        return self.spike_sigmas if self.skip_spikes else None

    @property
    def watched_metric(self) -> str | None:
        """The eval metric that picks the best checkpoint."""
        return self.keep_best or ("loss" if self.patience else None)

    @property
    def watching_key(self) -> str:
        """The key to blame if there is no such metric."""
        return "train.keep_best" if self.keep_best else "train.patience"

    def problems(self) -> Iterator[Problem]:
        if self.keep_best_mode != "auto" and not self.watched_metric:
            yield "keep_best_mode", "has no metric to apply to; set train.keep_best too."
        if self.spike_sigmas != TrainConfig.spike_sigmas and not self.skip_spikes:
            yield "spike_sigmas", "has no effect; remove it, or set train.skip_spikes=true."
        span = self.profile_steps
        if span and (len(span) != 2 or span[0] > span[1]):
            yield "profile_steps", "expected the first and the last step, such as [10, 12]."
        if self.global_batch_size and self.global_batch_size % self.microbatches:
            batch = f"train.global_batch_size={self.global_batch_size}"
            yield "microbatches", f"{self.microbatches} does not divide {batch}; change either."
