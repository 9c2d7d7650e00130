"""What tasks on sharded embedding tables share: a host's rows, the schedule, the data's size."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from tpuframe.config import Problem
from tpuframe.errors import ConfigError
from tpuframe.tasks.config import RunConfig
from tpuframe.training.optimizer import make_schedule

T = TypeVar("T")


def host_rows(mesh: Mesh, batch_size: int) -> np.ndarray:
    """Where this host's rows stand in a global batch. On a slice, the hosts' devices interleave."""
    if jax.process_count() == 1:
        return np.arange(batch_size)
    if batch_size % mesh.size:
        message = f"must be a multiple of the pod's {mesh.size} devices."
        raise ConfigError([("train.global_batch_size", message)])
    is_own = [device.process_index == jax.process_index() for device in mesh.devices.flat]
    return np.flatnonzero(np.repeat(is_own, batch_size // mesh.size))


def table_problems(config: RunConfig) -> Iterator[Problem]:
    if config.train.microbatches > 1:
        yield "train.microbatches", "must be 1, since tables are updated from whole batches."
    if config.tpu.gradient_compression:
        yield "tpu.gradient_compression", "does not apply to a recommender; remove it."
    if config.mesh.context not in ("auto", 1):
        yield "mesh.context", "splits long rows of text, and not a recommender's; remove it."


def table_schedule(config: RunConfig, peak: float, earlier_steps: int = 0) -> optax.Schedule:
    """The schedule of the `optimizer` section, with another peak.

    After a warm start, a table counts its updates on from `earlier_steps`, since Adam's bias
    correction must fit the moments that it has kept. The schedule starts again from there.
    """
    end = config.optimizer.decay_steps or config.train.steps
    optimizer = dataclasses.replace(config.optimizer, learning_rate=peak, decay_steps=end)
    schedule = make_schedule(optimizer)
    return (lambda count: schedule(count - earlier_steps)) if earlier_steps else schedule


class ReadAhead:
    """Hands the data that `steps_per_epoch` had to read to the `job` that follows it."""

    def __init__(self) -> None:
        self._kept: dict[Any, Any] = {}

    def keep(self, settings: Any, data: T) -> T:
        self._kept = {settings: data}
        return data

    def take(self, settings: Any, read: Callable[[], T]) -> T:
        kept, self._kept = self._kept, {}
        return kept[settings] if settings in kept else read()
