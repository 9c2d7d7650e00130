"""From a config file to a running job."""

from tpuframe.run.loading import load_config
from tpuframe.run.lowering import LoweredStep, lower_train_step
from tpuframe.tasks.config import RunConfig

__all__ = ["LoweredStep", "RunConfig", "load_config", "lower_train_step"]
