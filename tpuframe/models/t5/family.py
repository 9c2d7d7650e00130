"""T5's entry in the registry."""

from tpuframe.models.custom_specs import builder
from tpuframe.models.family import Family
from tpuframe.models.t5.config import T5Config
from tpuframe.models.t5.config_json import MODEL_TYPES
from tpuframe.models.t5.cost import row_work
from tpuframe.models.t5.model import T5
from tpuframe.models.t5.weights import from_transformers, to_transformers

FAMILY = Family(
    T5Config,
    builder(T5),
    row_work,
    tuple(MODEL_TYPES),
    from_transformers,
    to_transformers,
    T5.stock_specs,
)
