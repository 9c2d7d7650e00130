"""What one row of a training batch costs T5."""

from typing import Any

from tpuframe.models.cost import encoder_decoder_work
from tpuframe.models.t5.config import T5Config
from tpuframe.parallel.memory import Work


def row_work(config: T5Config, *settings: Any) -> Work:
    options: dict[str, Any] = {"has_decoder_table": config.separate_decoder_embedding}
    return encoder_decoder_work(config, (config.layer_config(),) * 2, *settings, **options)
