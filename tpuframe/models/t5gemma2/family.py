"""T5Gemma 2's entry in the registry."""

from tpuframe.models.custom_specs import builder
from tpuframe.models.family import Family
from tpuframe.models.t5gemma.family import row_work
from tpuframe.models.t5gemma2.config import T5Gemma2Config
from tpuframe.models.t5gemma2.model import T5Gemma2
from tpuframe.models.t5gemma2.weights import ENCODER_TYPE, from_transformers, to_transformers

FAMILY = Family(
    T5Gemma2Config,
    builder(T5Gemma2),
    row_work,
    ("t5gemma2", ENCODER_TYPE),
    from_transformers,
    to_transformers,
    T5Gemma2.stock_specs,
)
