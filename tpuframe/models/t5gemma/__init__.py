"""T5Gemma: an encoder and a decoder of Gemma 2 layers."""

from tpuframe.models.t5gemma.config import T5GemmaConfig
from tpuframe.models.t5gemma.model import T5Gemma

__all__ = ["T5Gemma", "T5GemmaConfig"]
