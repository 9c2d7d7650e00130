"""umT5 and Pile-T5: T5 1.1 with a table of position biases in every layer."""

from tpuframe.models.umt5.config import UMT5Config
from tpuframe.models.umt5.model import UMT5

__all__ = ["UMT5", "UMT5Config"]
