"""The umT5 network."""

from tpuframe.layers import TransformerBlockSubmodules, layer_spec
from tpuframe.layers.cores import SpecName
from tpuframe.models.t5.config import T5Config
from tpuframe.models.t5.model import T5


class UMT5(T5):
    """Built and called as `T5` is."""

    @staticmethod
    def stock_specs(
        config: T5Config, spec: SpecName
    ) -> tuple[TransformerBlockSubmodules, TransformerBlockSubmodules]:
        encoder = layer_spec(spec, own_bias=True)
        decoder = layer_spec(spec, cross_attention=True, causal=True, own_bias=True)
        return (
            TransformerBlockSubmodules([encoder] * config.num_encoder_layers, shared_bias=False),
            TransformerBlockSubmodules([decoder] * config.num_decoder_layers, shared_bias=False),
        )
