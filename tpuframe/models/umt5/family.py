"""umT5's entry in the registry."""

import functools

from tpuframe.checkpoint.reader import Arrays
from tpuframe.models.custom_specs import builder
from tpuframe.models.family import Family
from tpuframe.models.t5 import weights as t5_weights
from tpuframe.models.t5.cost import row_work
from tpuframe.models.umt5.config import UMT5Config
from tpuframe.models.umt5.model import UMT5
from tpuframe.pretrained.writer import Exported


def to_transformers(config: UMT5Config, weights: Arrays) -> Exported:
    as_t5 = t5_weights.to_transformers(config, weights)
    classes = [f"UM{name}" for name in as_t5.config_json["architectures"]]
    renamed = {"model_type": "umt5", "architectures": classes}
    return as_t5._replace(config_json=as_t5.config_json | renamed)


FAMILY = Family(
    UMT5Config,
    builder(UMT5),
    row_work,
    ("umt5",),
    functools.partial(t5_weights.from_transformers, cls=UMT5Config),
    to_transformers,
    UMT5.stock_specs,
)
