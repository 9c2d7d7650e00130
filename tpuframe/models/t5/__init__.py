"""T5 1.0, T5 1.1, mT5 and ByT5."""

from tpuframe.generation.decoding import GenerationConfig
from tpuframe.generation.inference import generate
from tpuframe.models.loading import load_pretrained
from tpuframe.models.t5 import specs
from tpuframe.models.t5.config import T5Config
from tpuframe.models.t5.model import T5

__all__ = ["T5", "GenerationConfig", "T5Config", "generate", "load_pretrained", "specs"]
