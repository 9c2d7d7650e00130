"""The vision tower's weights, which nothing reads, but which an export must give back."""

import json
from collections.abc import Collection, Mapping
from typing import Any

# What transformers assumes for a key that the file leaves out.
_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 16,
    "vision_use_head": True,
}
_NESTED = "vision_tower.vision_model."
_KEPT = ("vision_config", "mm_tokens_per_image", "boi_token_index", "image_token_index")

# transformers always builds a tower, so a model without one is exported with the least there is.
_PLACEHOLDER = {
    "mm_tokens_per_image": 1,
    "vision_config": {
        "model_type": "siglip_vision_model",
        **dict.fromkeys(("hidden_size", "intermediate_size", "image_size", "patch_size"), 2),
        **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 1),
        "vision_use_head": False,
    },
}


def described(encoder: Mapping[str, Any], tensors: Collection[str]) -> str | None:
    """The image settings in a config.json's `encoder` section, if there are weights for them."""
    if not any("vision_tower." in name for name in tensors):
        return None
    is_nested = any(_NESTED in name for name in tensors)  # As before transformers flattened it.
    settings = {key: encoder[key] for key in _KEPT if key in encoder} | {"is_nested": is_nested}
    return json.dumps(settings, sort_keys=True)


def for_config_json(settings: str | None) -> dict[str, Any]:
    values = json.loads(settings) if settings else _PLACEHOLDER
    return {key: values[key] for key in _KEPT if key in values}


def shapes(settings: str | None, d_model: int) -> dict[str, tuple[int, ...]]:
    """By their names in transformers' encoder."""
    if settings is None:
        return {}
    values = dict(json.loads(settings))
    size = _DEFAULTS | (values.get("vision_config") or {})
    width, wide, patch = size["hidden_size"], size["intermediate_size"], size["patch_size"]
    norm, square = (width,), (width, width)
    mlp = {"mlp.fc1": (wide, width), "mlp.fc2": (width, wide)}
    layer: dict[str, Any] = {"layer_norm1": norm, "layer_norm2": norm, **mlp}
    layer |= {f"self_attn.{name}_proj": square for name in ("q", "k", "v", "out")}

    with_bias: dict[str, Any] = {
        "embeddings.patch_embedding": (width, size["num_channels"], patch, patch)
    }
    with_bias |= {"post_layernorm": norm}
    for index in range(size["num_hidden_layers"]):
        with_bias |= {f"encoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    tower: dict[str, Any] = {
        "embeddings.position_embedding.weight": ((size["image_size"] // patch) ** 2, width)
    }
    if size["vision_use_head"]:
        head = {"attention.out_proj": square, "layernorm": norm, **mlp}
        with_bias |= {f"head.{name}": shape for name, shape in head.items()}
        tower["head.probe"] = (1, 1, width)
        tower["head.attention.in_proj_weight"] = (3 * width, width)
        tower["head.attention.in_proj_bias"] = (3 * width,)
    for name, shape in with_bias.items():
        tower |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    prefix = _NESTED if values["is_nested"] else "vision_tower."
    return {prefix + name: shape for name, shape in tower.items()} | {
        "multi_modal_projector.mm_input_projection_weight": (width, d_model),
        "multi_modal_projector.mm_soft_emb_norm.weight": norm,
    }


def our_name(name: str) -> str:
    return name.removeprefix(_NESTED).removeprefix("vision_tower.").replace(".", "_")
