"""Writes out how long a run is: its steps, and the end of its schedule."""

import dataclasses
import logging
import math
from collections.abc import Callable

from tpuframe.tasks.config import RunConfig

logger = logging.getLogger(__name__)


def with_length(
    config: RunConfig, held: RunConfig | None, steps_per_epoch: Callable[[], float | None]
) -> RunConfig:
    """`held` is the config of the checkpoint. The steps are None while the epoch is unknown."""
    steps, epochs = config.train.steps, config.train.epochs
    if epochs and held and held.train.epochs == epochs:
        steps = held.train.steps  # The data may not change, so it need not be counted again.
    elif epochs and (each := steps_per_epoch()):
        steps = max(math.ceil(round(epochs * each, 6)), 1)
        logger.info("train.epochs=%g makes %d steps, at %.6g an epoch", epochs, steps, each)
    elif epochs:
        steps = None
    config = dataclasses.replace(config, train=dataclasses.replace(config.train, steps=steps))
    return _with_decay_steps(config, steps, held) if steps else config


def _with_decay_steps(config: RunConfig, steps: int, held: RunConfig | None) -> RunConfig:
    """Pins the end of the schedule, so that raising `train.steps` does not rewrite its past."""
    optimizer = config.optimizer
    if not optimizer.decays_to_zero:
        return config
    end = optimizer.decay_steps or (held and held.optimizer.decay_steps) or steps
    if steps > end:
        message = "the learning rate is 0 after step %d; raise optimizer.decay_steps to %d"
        logger.warning(message, end, steps)
    if optimizer.warmup_steps >= end:
        logger.warning("the schedule ends at step %d, within optimizer.warmup_steps", end)
    return dataclasses.replace(config, optimizer=dataclasses.replace(optimizer, decay_steps=end))
