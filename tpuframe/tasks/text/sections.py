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
from tpuframe.tasks.text import ranking_metrics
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
    """Scores of generated text or of rankings, as a list or with commas between them."""
    max_examples: PositiveInt | None = None
    """The metrics cover only this many examples of each set, the first. The loss covers all."""
    samples: NonNegativeInt = 0
    """How many outputs to show."""
    score_field: str = "score"
    """The field that grades a pair, for the metrics of rankings."""
    candidates: str | None = None
    """A first stage's results for the queries of a BEIR folder. Only these are ranked."""

    @property
    def metric_names(self) -> list[str]:
        """The metrics of generated text."""
        return [name for name in self._names if not ranking_metrics.is_retrieval_metric(name)]

    @property
    def retrieval_metrics(self) -> list[str]:
        """The metrics of rankings and of scored pairs, as they are logged."""
        return list(filter(ranking_metrics.is_retrieval_metric, self._names))

    @property
    def _names(self) -> list[str]:
        names = self.metrics.split(",") if isinstance(self.metrics, str) else self.metrics
        stripped = filter(None, (name.strip().lower() for name in names))
        return list(dict.fromkeys(map(ranking_metrics.logged_name, stripped)))

    def problems(self) -> Iterator[Problem]:
        for name in self.metric_names:
            if name not in METRICS:
                names = [*METRICS, *ranking_metrics.NAMES]
                known = f"the metrics are {', '.join(names)}.{suggestion(name, names)}"
                yield "metrics", f"unknown metric {name!r}; {known}"
            elif package := missing_package(name):
                yield "metrics", f"{name} needs MeCab; run pip install '{package}'."
        if self.candidates and not self.retrieval_metrics:
            yield "candidates", "are for ranking metrics; add one such as ndcg@10 to eval.metrics."
