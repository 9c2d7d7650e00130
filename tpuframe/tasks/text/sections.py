"""The `loss` and `eval` sections of a text run."""

import dataclasses
from collections.abc import Iterator

from tpuframe.config import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    Problem,
    Section,
)
from tpuframe.errors import suggestion
from tpuframe.tasks.text.metrics import METRICS, missing_package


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
    """The metrics cover only this many examples of each set, the first. The loss covers all."""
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
            elif package := missing_package(name):
                yield "metrics", f"{name} needs MeCab; run pip install '{package}'."
