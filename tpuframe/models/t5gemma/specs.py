"""Specs for stacks of Gemma layers."""

import dataclasses
from typing import Any

from tpuframe.errors import ConfigError
from tpuframe.layers import ModuleSpec, TransformerBlockSubmodules, ZeroCenteredRMSNorm, layer_spec
from tpuframe.layers.cores import SpecName
from tpuframe.models.t5gemma.config import GemmaStacks, LayerType


def gemma_stack(
    config: GemmaStacks,
    name: str,
    spec: SpecName,
    *,
    cross_attention: bool = False,
    soft_cap: float | None = None,
    **self_attention: Any,
) -> TransformerBlockSubmodules:
    """The `encoder` or `decoder`: RoPE, sliding windows, and a norm before and after each part."""
    if spec == "fused_softmax":
        message = "fused_softmax has no sliding window, which T5Gemma needs; use local or flash."
        raise ConfigError([("model.spec", message)])
    sizes = config.stack(name)
    scores = {
        "scale": (sizes.query_pre_attn_scalar or sizes.d_kv) ** -0.5,
        "soft_cap": soft_cap,
        "dropout_rate": config.attention_dropout_rate,
    }
    norms = ["input", "post_self_attn", "pre_mlp", "post_mlp"]
    norms += ["pre_cross_attn", "post_cross_attn"] if cross_attention else []

    def layer(layer_type: LayerType) -> ModuleSpec:
        made = layer_spec(
            spec,
            cross_attention=cross_attention,
            causal=name == "decoder",
            rope=sizes.rope(layer_type),
            window=config.window(name) if layer_type == "sliding" else None,
            **scores,
            **self_attention,
        )
        for norm in norms:
            made = made.with_submodule(f"{norm}_layernorm", ZeroCenteredRMSNorm)
        if cross := made.submodules.cross_attention:
            scaled = dataclasses.replace(cross, params={**cross.params, **scores})
            made = made.with_submodule("cross_attention", scaled)
        return made

    layers = [layer(layer_type) for layer_type in config.types_of(name)]
    return TransformerBlockSubmodules(layers, ZeroCenteredRMSNorm, shared_bias=False)
