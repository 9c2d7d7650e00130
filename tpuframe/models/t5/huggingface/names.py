"""What transformers calls each of our weights."""

from typing import NamedTuple

from tpuframe.models.t5.config import T5Config

EMBEDDING = "shared.weight"
HEAD = "lm_head.weight"


class Stored(NamedTuple):
    name: str
    is_transposed: bool = False
    """PyTorch keeps a matrix as [out, in]."""


def stored_names(config: T5Config) -> dict[str, Stored]:
    """An entry for every weight of `T5(config)`."""
    names = {"embedding.table": Stored(EMBEDDING)}
    depths = {"encoder": config.num_encoder_layers, "decoder": config.num_decoder_layers}
    for stack, depth in depths.items():
        table = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        names[f"{stack}.relative_bias"] = Stored(table)
        names[f"{stack}.final_layernorm.scale"] = Stored(f"{stack}.final_layer_norm.weight")
        for layer in range(depth):
            ours, theirs = f"{stack}.layers.{layer}", f"{stack}.block.{layer}.layer"
            for index, (norm, matrices) in enumerate(_sublayers(config, stack)):
                names[f"{ours}.{norm}.scale"] = Stored(f"{theirs}.{index}.layer_norm.weight")
                for our, their in matrices.items():
                    names[f"{ours}.{our}.kernel"] = Stored(f"{theirs}.{index}.{their}.weight", True)
    if not config.tie_embeddings:
        names["lm_head"] = Stored(HEAD, True)
    return names


def _sublayers(config: T5Config, stack: str) -> list[tuple[str, dict[str, str]]]:
    """The norm and the matrices of each part of a layer, in order."""

    def attention(ours: str, theirs: str) -> dict[str, str]:
        parts = {"q": "q", "k": "k", "v": "v", "proj": "o"}
        return {f"{ours}.linear_{our}": f"{theirs}.{their}" for our, their in parts.items()}

    is_gated = config.feed_forward.startswith("gated-")
    mlp = ({"fc1": "wi_0", "up": "wi_1"} if is_gated else {"fc1": "wi"}) | {"fc2": "wo"}
    cross = ("pre_cross_attn_layernorm", attention("cross_attention", "EncDecAttention"))
    return [
        ("input_layernorm", attention("self_attention", "SelfAttention")),
        *([cross] if stack == "decoder" else []),
        ("pre_mlp_layernorm", {f"mlp.linear_{a}": f"DenseReluDense.{b}" for a, b in mlp.items()}),
    ]
