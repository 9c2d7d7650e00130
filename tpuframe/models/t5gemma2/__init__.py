"""T5Gemma 2, for text: Gemma 3 layers, one table, and merged self and cross attention."""

from tpuframe.models.t5gemma2.config import T5Gemma2Config
from tpuframe.models.t5gemma2.model import T5Gemma2

__all__ = ["T5Gemma2", "T5Gemma2Config"]
