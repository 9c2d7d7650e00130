"""T5 1.0, T5 1.1, mT5 and ByT5."""

from tpuframe.models.t5 import specs
from tpuframe.models.t5.config import T5Config
from tpuframe.models.t5.model import T5

__all__ = ["T5", "T5Config", "specs"]
