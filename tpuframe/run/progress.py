"""Shows a run's progress on stderr: a bar on a terminal, plain lines in a log."""

import datetime
import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

from rich import progress
from rich.console import Console

from tpuframe.parallel import pod
from tpuframe.throttle import Throttle
from tpuframe.training.startup import Stopwatch

logger = logging.getLogger(__name__)

# Where a run logs these, they say more about it than its loss does.
_ALSO_SHOWN = ("margin", "reward", "kl", "length")


def follow(
    steps: Iterable[Mapping[str, Any]], start: int, total: int, stopwatch: Stopwatch
) -> bool:
    """Runs `steps` to their end, and returns whether there were any.

    It reads only the metrics that are already on the host.
    """
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.MofNCompleteColumn(),
        progress.BarColumn(),
        progress.TextColumn("{task.description}"),
        console=console,
        disable=not (pod.is_leader() and console.is_terminal),
        transient=True,
    )
    task = bar.add_task("compiling", total=total, completed=start)
    first: tuple[int, float] | None = None  # The first step, and when it was done.
    throttle = Throttle(at_once=True)
    with bar:
        for metrics in steps:
            step, now = metrics["step"], time.monotonic()
            if first is None:
                first = step, now
                logger.info("first step after %s", stopwatch)
            bar.update(task, completed=step)
            if "tokens_per_second" in metrics:
                line = _describe(metrics)
                if first[0] < step < total:
                    left = (now - first[1]) / (step - first[0]) * (total - step)
                    line += f"  {datetime.timedelta(seconds=round(left))} left"
                bar.update(task, description=line)
                if (bar.disable and throttle.is_due()) or step in (first[0], total):
                    logger.info("step %d/%d  %s", step, total, line)
            for kind in ("eval_", "test_"):
                if scores := [f"{k} {v:.4g}" for k, v in metrics.items() if k.startswith(kind)]:
                    logger.info("step %d/%d  %s", step, total, "  ".join(scores))
    return first is not None


def _describe(metrics: Mapping[str, Any]) -> str:
    shown = "".join(f"  {name} {metrics[name]:.4g}" for name in _ALSO_SHOWN if name in metrics)
    line = f"loss {metrics['loss']:.4f}{shown}  {metrics['tokens_per_second']:,.0f} tokens/s"
    return f"{line}  MFU {metrics['mfu']:.0%}" if "mfu" in metrics else line
