"""When a run evaluates, and what the results mean for its best checkpoint and its patience."""

import dataclasses
import logging
from collections.abc import Callable, Mapping

from tpuframe.errors import ConfigError
from tpuframe.parallel import pod
from tpuframe.training.checkpoints import Progress
from tpuframe.training.config import TrainConfig

logger = logging.getLogger(__name__)

Measure = Callable[[], Mapping[str, float]]
"""Gives held-out metrics of the current weights."""


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Calls `evaluate` every `train.eval_every` steps and after the last, and `test` once after."""

    config: TrainConfig
    evaluate: Measure | None
    test: Measure | None
    log: Callable[[int, Mapping[str, float]], None]

    def __post_init__(self) -> None:
        if self.config.watched_metric and self.evaluate is None:
            raise ConfigError([(self.config.watching_key, "needs evaluation; set data.eval.")])

    def is_due(self, progress: Progress) -> bool:
        is_periodic = progress.step % self.config.eval_every == 0
        return self.evaluate is not None and (is_periodic or progress.is_at_last_step(self.config))

    def may_end_run(self, progress: Progress) -> bool:
        """Whether `train.patience` could run out at this step."""
        return bool(self.config.patience) and self.is_due(progress)

    def run_if_due(self, progress: Progress) -> dict[str, float]:
        """Logs and returns the metrics that are due, and notes a new best in `progress`."""
        config, step, metrics = self.config, progress.step, {}
        if self.evaluate and self.is_due(progress):
            metrics = self._measure("eval_", self.evaluate, step)
            if config.watched_metric:
                agreed = pod.gather(metrics)[0]  # Or hosts might differ on whether to save.
                progress.retention = progress.retention.after_evaluation(config, step, agreed)
        if progress.retention.is_out_of_patience(config):
            best = progress.retention.best
            hint = f"; the best is step {best.step}" if best else ""
            logger.info("stopping early: no new best in %d evaluation(s)%s", config.patience, hint)
        if self.test and progress.is_at_last_step(config):
            metrics = metrics | self._measure("test_", self.test, step)
        return metrics

    def _measure(self, prefix: str, measure: Measure, step: int) -> dict[str, float]:
        metrics = {prefix + name.removeprefix(prefix): float(x) for name, x in measure().items()}
        self.log(step, metrics)
        return metrics
