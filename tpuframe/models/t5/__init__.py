"""T5 1.0, T5 1.1, mT5 and ByT5."""

from tpuframe.models.t5 import specs
from tpuframe.models.t5.config import T5Config
from tpuframe.models.t5.decoding import GenerationConfig
from tpuframe.models.t5.inference import generate
from tpuframe.models.t5.model import T5
from tpuframe.models.t5.pretrained import load_pretrained

__all__ = ["T5", "GenerationConfig", "T5Config", "generate", "load_pretrained", "specs"]
