"""T5 training for TPUs in JAX and Flax.

Names load on first use, so that importing the package, or asking for `--help`, starts nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpuframe.parallel.memory import MemoryConfig
    from tpuframe.parallel.mesh import create_mesh
    from tpuframe.parallel.tpu_config import TPUConfig
    from tpuframe.training.config import TrainConfig
    from tpuframe.training.task import Job, JobContext, Loss, Task
    from tpuframe.training.trainer import Trainer

__all__ = [
    "Job",
    "JobContext",
    "Loss",
    "MemoryConfig",
    "TPUConfig",
    "Task",
    "TrainConfig",
    "Trainer",
    "create_mesh",
]

_HOMES = {
    "Job": "training.task",
    "JobContext": "training.task",
    "Loss": "training.task",
    "MemoryConfig": "parallel.memory",
    "TPUConfig": "parallel.tpu_config",
    "Task": "training.task",
    "TrainConfig": "training.config",
    "Trainer": "training.trainer",
    "create_mesh": "parallel.mesh",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
