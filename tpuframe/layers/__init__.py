"""Transformer layers built from specs. They need no mesh and no trainer."""

from tpuframe.layers.attention import Attention, AttentionContext, AttentionSubmodules
from tpuframe.layers.block import TransformerBlock, TransformerBlockSubmodules
from tpuframe.layers.config import Execution, LayerConfig
from tpuframe.layers.cores import AttentionCore, FlashCore, FusedSoftmaxCore
from tpuframe.layers.dense import Dense
from tpuframe.layers.layer import TransformerLayer, TransformerLayerSubmodules
from tpuframe.layers.mlp import MLP, MLPSubmodules
from tpuframe.layers.norm import RMSNorm
from tpuframe.layers.spec import ModuleSpec, build_module

__all__ = [
    "MLP",
    "Attention",
    "AttentionContext",
    "AttentionCore",
    "AttentionSubmodules",
    "Dense",
    "Execution",
    "FlashCore",
    "FusedSoftmaxCore",
    "LayerConfig",
    "MLPSubmodules",
    "ModuleSpec",
    "RMSNorm",
    "TransformerBlock",
    "TransformerBlockSubmodules",
    "TransformerLayer",
    "TransformerLayerSubmodules",
    "build_module",
]
