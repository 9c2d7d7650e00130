"""Transformer layers built from specs. They need no mesh and no trainer."""

from tpuframe.layers.attention import Attention, AttentionSubmodules
from tpuframe.layers.block import TransformerBlock, TransformerBlockSubmodules
from tpuframe.layers.config import AttentionContext, Execution, LayerConfig
from tpuframe.layers.cores import AttentionCore, FlashCore, FusedSoftmaxCore
from tpuframe.layers.dense import Dense
from tpuframe.layers.embed import Embed
from tpuframe.layers.layer import TransformerLayer, TransformerLayerSubmodules, layer_spec
from tpuframe.layers.mlp import MLP, MLPSubmodules
from tpuframe.layers.norm import RMSNorm, ZeroCenteredRMSNorm
from tpuframe.layers.positions import RoPE, segment_positions
from tpuframe.layers.spec import ModuleSpec, build_module
from tpuframe.layers.state import AuxiliaryLoss, take_auxiliary_loss
from tpuframe.parallel.sharding import constrain

__all__ = [
    "MLP",
    "Attention",
    "AttentionContext",
    "AttentionCore",
    "AttentionSubmodules",
    "AuxiliaryLoss",
    "Dense",
    "Embed",
    "Execution",
    "FlashCore",
    "FusedSoftmaxCore",
    "LayerConfig",
    "MLPSubmodules",
    "ModuleSpec",
    "RMSNorm",
    "RoPE",
    "TransformerBlock",
    "TransformerBlockSubmodules",
    "TransformerLayer",
    "TransformerLayerSubmodules",
    "ZeroCenteredRMSNorm",
    "build_module",
    "constrain",
    "layer_spec",
    "segment_positions",
    "take_auxiliary_loss",
]
