"""The `train` section of a run's config."""

import dataclasses
from collections.abc import Iterator

from tpuframe.config import (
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
    """An eval metric whose best checkpoint is kept too: lowest for a loss, otherwise highest."""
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
