"""T5Gemma's entry in the registry."""

from typing import Any

from tpuframe.models.cost import encoder_decoder_work
from tpuframe.models.custom_specs import builder
from tpuframe.models.family import Family
from tpuframe.models.t5gemma.config import GemmaStacks, T5GemmaConfig
from tpuframe.models.t5gemma.model import T5Gemma
from tpuframe.models.t5gemma.weights import from_transformers, to_transformers
from tpuframe.parallel.memory import Work


def row_work(config: GemmaStacks, *settings: Any) -> Work:
    sizes = config.layer_config("encoder"), config.layer_config("decoder")
    options: dict[str, Any] = {
        "norms_a_part": 2,
        "has_decoder_table": isinstance(config, T5GemmaConfig),
        "sliding_layers": [config.types_of(x).count("sliding") for x in ("encoder", "decoder")],
    }
    return encoder_decoder_work(config, sizes, *settings, **options)


FAMILY = Family(
    T5GemmaConfig,
    builder(T5Gemma),
    row_work,
    ("t5gemma",),
    from_transformers,
    to_transformers,
    T5Gemma.stock_specs,
)
