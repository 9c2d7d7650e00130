"""Specs for T5's layers and stacks, under Megatron-Core's names.

`local` specs use XLA only. `transformer_engine` specs are the fused family, which here means
tpuframe's Pallas kernels. The two differ only in a parameter-free core, so they share weights.
"""

from typing import Literal

from tpuframe.errors import ConfigError
from tpuframe.kernels.dispatch import target_chip
from tpuframe.layers import (
    MLP,
    Attention,
    AttentionCore,
    AttentionSubmodules,
    FlashCore,
    FusedSoftmaxCore,
    MLPSubmodules,
    ModuleSpec,
    RMSNorm,
    TransformerBlockSubmodules,
    TransformerLayer,
    TransformerLayerSubmodules,
)
from tpuframe.layers.cores import import_pallas
from tpuframe.models.family import SpecName, fastest_spec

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
    return _layer(AttentionCore, is_decoder=False)


def decoder_model_with_local_spec() -> ModuleSpec:
    """A decoder layer in plain XLA."""
    return _layer(AttentionCore, is_decoder=True)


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
    name = fastest_spec(target_chip()) if name == "auto" else name
    if name not in ("local", "flash", "fused_softmax"):
        raise ConfigError(
            [("spec", f"expected auto, local, fused_softmax or flash, got {name!r}.")]
        )
    core = AttentionCore if name == "local" else _fused(name)
    encoder, decoder = _layer(core, is_decoder=False), _layer(core, is_decoder=True)
    return _block(encoder, num_encoder_layers), _block(decoder, num_decoder_layers)


def _fused(core: str) -> type[AttentionCore]:
    if core not in ("flash", "fused_softmax"):
        raise ValueError(f"core must be 'flash' or 'fused_softmax', got {core!r}.")
    import_pallas()
    return FlashCore if core == "flash" else FusedSoftmaxCore


def _layer(core: type[AttentionCore], is_decoder: bool) -> ModuleSpec:
    attention = AttentionSubmodules(core_attention=core)
    submodules = TransformerLayerSubmodules(
        input_layernorm=RMSNorm,
        self_attention=ModuleSpec(Attention, {"causal": is_decoder}, attention),
        pre_cross_attn_layernorm=RMSNorm if is_decoder else None,
        cross_attention=ModuleSpec(Attention, {"cross": True}, attention) if is_decoder else None,
        pre_mlp_layernorm=RMSNorm,
        mlp=ModuleSpec(MLP, submodules=MLPSubmodules()),
    )
    return ModuleSpec(TransformerLayer, submodules=submodules)


def _block(layer: ModuleSpec, num_layers: int) -> TransformerBlockSubmodules:
    if num_layers < 1:
        raise ValueError(f"num_layers must be at least 1, got {num_layers}.")
    return TransformerBlockSubmodules(layer_specs=[layer] * num_layers, layer_norm=RMSNorm)
