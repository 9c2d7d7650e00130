"""Specs for T5's layers and stacks, under Megatron-Core's names.

`local` specs use XLA only. `transformer_engine` specs are the fused family, which here means
tpuframe's Pallas kernels. The two differ only in a parameter-free core, so they share weights.
"""

from typing import Literal

from tpuframe.layers import ModuleSpec, TransformerBlockSubmodules, layer_spec
from tpuframe.layers.cores import SpecName

__all__ = [
    "block_specs",
    "decoder_model_with_local_spec",
    "decoder_model_with_transformer_engine_default_spec",
    "encoder_model_with_local_spec",
    "encoder_model_with_transformer_engine_default_spec",
    "get_t5_decoder_with_local_block_spec",
    "get_t5_decoder_with_transformer_engine_block_spec",
    "get_t5_encoder_with_local_block_spec",
    "get_t5_encoder_with_transformer_engine_block_spec",
]

FusedCore = Literal["flash", "fused_softmax"]


def encoder_model_with_local_spec() -> ModuleSpec:
    """An encoder layer in plain XLA."""
    return _layer("local", is_decoder=False)


def decoder_model_with_local_spec() -> ModuleSpec:
    """A decoder layer in plain XLA."""
    return _layer("local", is_decoder=True)


def encoder_model_with_transformer_engine_default_spec(core: FusedCore = "flash") -> ModuleSpec:
    """An encoder layer whose attention runs in a Pallas kernel."""
    return _layer(_fused(core), is_decoder=False)


def decoder_model_with_transformer_engine_default_spec(core: FusedCore = "flash") -> ModuleSpec:
    """A decoder layer whose two attentions run in a Pallas kernel."""
    return _layer(_fused(core), is_decoder=True)


def get_t5_encoder_with_local_block_spec(num_layers: int) -> TransformerBlockSubmodules:
    """An encoder stack in plain XLA."""
    return _block(encoder_model_with_local_spec(), num_layers)


def get_t5_decoder_with_local_block_spec(num_layers: int) -> TransformerBlockSubmodules:
    """A decoder stack in plain XLA."""
    return _block(decoder_model_with_local_spec(), num_layers)


def get_t5_encoder_with_transformer_engine_block_spec(
    num_layers: int, core: FusedCore = "flash"
) -> TransformerBlockSubmodules:
    """An encoder stack whose attention runs in a Pallas kernel."""
    return _block(encoder_model_with_transformer_engine_default_spec(core), num_layers)


def get_t5_decoder_with_transformer_engine_block_spec(
    num_layers: int, core: FusedCore = "flash"
) -> TransformerBlockSubmodules:
    """A decoder stack whose attentions run in a Pallas kernel."""
    return _block(decoder_model_with_transformer_engine_default_spec(core), num_layers)


def block_specs(
    name: SpecName, num_encoder_layers: int, num_decoder_layers: int
) -> tuple[TransformerBlockSubmodules, TransformerBlockSubmodules]:
    """The encoder's and the decoder's spec for a `model.spec` word."""
    encoder, decoder = _layer(name, is_decoder=False), _layer(name, is_decoder=True)
    decoders = TransformerBlockSubmodules([decoder] * num_decoder_layers)  # An encoder has none.
    return _block(encoder, num_encoder_layers), decoders


def _fused(core: FusedCore) -> FusedCore:
    if core not in ("flash", "fused_softmax"):
        raise ValueError(f"core must be 'flash' or 'fused_softmax', got {core!r}.")
    return core


def _layer(core: SpecName, is_decoder: bool) -> ModuleSpec:
    return layer_spec(core, cross_attention=is_decoder, causal=is_decoder)


def _block(layer: ModuleSpec, num_layers: int) -> TransformerBlockSubmodules:
    if num_layers < 1:
        raise ValueError(f"num_layers must be at least 1, got {num_layers}.")
    return TransformerBlockSubmodules([layer] * num_layers)
