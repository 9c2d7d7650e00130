"""The shape of a umT5, and the published ones."""

import dataclasses

from tpuframe.models.t5.config import T5Config

_PRESETS = {
    f"u{name}": {**sizes, "vocab_size": 256384}
    for name, sizes in T5Config.presets.items()
    if name in ("mt5-small", "mt5-base", "mt5-xl", "mt5-xxl")
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class UMT5Config(T5Config):
    presets = _PRESETS
    bias_per_layer = True
    num_sentinels = 300

    @property
    def num_parameters(self) -> int:
        depths = self.num_encoder_layers, self.num_decoder_layers
        more_tables = sum(depth - 1 for depth in depths if depth)
        return super().num_parameters + more_tables * self.relative_buckets * self.num_heads
