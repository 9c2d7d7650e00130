"""From a config file to a running job."""

from tpuframe.run.config import RunConfig
from tpuframe.run.lowering import LoweredStep, lower_train_step
from tpuframe.run.tasks import load_config

__all__ = ["LoweredStep", "RunConfig", "load_config", "lower_train_step"]
