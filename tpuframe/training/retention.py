"""Which checkpoints outlive newer ones, and when a run has stopped getting better."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, Self

from tpuframe.errors import UserError, suggestion
from tpuframe.training.config import TrainConfig

_LOWER_IS_BETTER = (
    r"loss|losses|perplexity|ppl|nll|entropy|bpb|bpc|errors?|err|[wct]er|r?mse|mae|mape|distance|kl"
)
_HIGHER_IS_BETTER = r"accuracy|auc|bleu|chrf|f1|map|match|mrr|ndcg|precision|recall|rouge|spearman"


def watched(config: TrainConfig) -> tuple[str, str] | None:
    """The logged name of the metric that picks the best checkpoint, and `min` or `max`."""
    if not config.watched_metric:
        return None
    metric = f"eval_{config.watched_metric.removeprefix('eval_')}".replace("@", "_at_")
    return metric, _direction(metric) if config.keep_best_mode == "auto" else config.keep_best_mode


def _direction(metric: str) -> str:
    """The last telling word decides, since an eval set's name comes first."""
    for word in reversed(re.findall("[a-z0-9]+", metric.lower())):
        if re.fullmatch(_HIGHER_IS_BETTER, word):
            return "max"
        if re.fullmatch(_LOWER_IS_BETTER, word) or "loss" in word:
            return "min"
    return "max"


@dataclasses.dataclass(frozen=True)
class Best:
    """The step at which an eval metric was best."""

    metric: str
    value: float
    step: int
    mode: str


@dataclasses.dataclass(frozen=True)
class Retention:
    """It travels in the checkpoints, so what a run has kept stays whatever a resume sets."""

    best: Best | None = None
    evaluations_since_best: int = 0
    former_bests: tuple[int, ...] = ()
    """Steps that were the best by another metric or direction."""
    milestones: tuple[tuple[int, int], ...] = ()
    """Each `keep_every` that the run has had, and the last step that it saved with it."""

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any]) -> Self:
        best, rest = manifest["best"], manifest.get("retention", {})
        if best:  # Version 1 went by the metric's name alone.
            best = Best(**{"mode": "min" if "loss" in best["metric"] else "max"} | best)
        return cls(
            best,
            rest.get("evaluations_since_best", 0),
            tuple(rest.get("former_bests", ())),
            tuple(map(tuple, rest.get("milestones", ()))),
        )

    def to_manifest(self) -> dict[str, Any]:
        rest = dataclasses.asdict(self)
        return {"best": rest.pop("best"), "retention": rest}

    def protects(self, step: int) -> bool:
        is_milestone = any(step % every == 0 and step <= last for every, last in self.milestones)
        return is_milestone or step in self.former_bests or self.is_best(step)

    def is_best(self, step: int) -> bool:
        return self.best is not None and self.best.step == step

    def is_out_of_patience(self, config: TrainConfig) -> bool:
        is_comparable = self.best is None or (self.best.metric, self.best.mode) == watched(config)
        return is_comparable and self.evaluations_since_best >= (config.patience or math.inf)

    def ends_run(self, config: TrainConfig, step: int) -> bool:
        return step >= (config.steps or math.inf) or self.is_out_of_patience(config)

    def at_save(self, config: TrainConfig, step: int) -> Self:
        if not config.keep_every:
            return self
        milestones = dict(self.milestones) | {config.keep_every: step}
        return dataclasses.replace(self, milestones=tuple(milestones.items()))

    def after_evaluation(
        self, config: TrainConfig, step: int, metrics: Mapping[str, float]
    ) -> Self:
        if (wanted := watched(config)) is None:
            return self
        (metric, mode), best = wanted, self.best
        if metric not in metrics:
            known = f"the metrics are {', '.join(metrics)}.{suggestion(metric, metrics)}"
            raise UserError(f"train.keep_best: evaluation gives no {metric}; {known}")
        if best and (best.metric, best.mode) != wanted:
            former = (*self.former_bests, best.step)
            return type(self)(None, 0, former, self.milestones).after_evaluation(
                config, step, metrics
            )
        value, sign = metrics[metric], -1 if mode == "min" else 1
        if math.isfinite(value) and (best is None or sign * value > sign * best.value):
            best = Best(metric, value, step, mode)
            return dataclasses.replace(self, best=best, evaluations_since_best=0)
        return dataclasses.replace(self, evaluations_since_best=self.evaluations_since_best + 1)
