"""T5's weights as transformers names and stores them."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

from tpuframe.checkpoint.reader import Arrays, Targets
from tpuframe.hub import ModelFiles
from tpuframe.models.family import Pretrained
from tpuframe.models.t5 import config_json
from tpuframe.models.t5.config import T5Config
from tpuframe.pretrained.reader import Stored, read_weights
from tpuframe.pretrained.tensor import Tensors, are_equal
from tpuframe.pretrained.tensors import find_tensors, tensors_at_hand, untied_on_the_hub
from tpuframe.pretrained.writer import Exported

logger = logging.getLogger(__name__)

EMBEDDING = "shared.weight"
HEAD = "lm_head.weight"

_BIAS = "0.SelfAttention.relative_attention_bias.weight"
_ENCODER_TABLE, _DECODER_TABLE = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
# The first T5 checkpoints carry this table, which no release of the network reads.
_SPARE = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def from_transformers(
    files: ModelFiles, values: Mapping[str, Any], cls: type[T5Config] = T5Config
) -> Pretrained:
    """Its weight files are fetched only once they are needed."""
    config_json.check_supported(values, files.name)
    may_be_tied, has_decoder = (
        config_json.may_be_tied(values),
        not config_json.is_encoder_only(values),
    )
    tensors = functools.cache(lambda: _distinct_tensors(files, may_be_tied, has_decoder))
    has_own_head = has_decoder and (not may_be_tied or HEAD in tensors())
    config = config_json.from_json(values, has_own_head, files.name, cls)
    if has_decoder and _DECODER_TABLE in _without_copies(tensors_at_hand(files), False):
        config = dataclasses.replace(config, separate_decoder_embedding=True)

    def read(targets: Targets) -> Arrays:
        if _DECODER_TABLE in tensors() and not config.separate_decoder_embedding:
            raise untied_on_the_hub(files, _DECODER_TABLE)
        return read_weights(files.name, tensors(), stored_names(config), targets)

    return Pretrained(config, read)


def to_transformers(config: T5Config, weights: Arrays) -> Exported:
    """transformers 4 knows a tied and scaled head, and one that is neither. Others become that."""
    if config.num_decoder_layers and config.tie_embeddings != config.scale_decoder_outputs:
        if config.tie_embeddings:
            head = weights["embedding.table"].T
        else:
            head = weights["lm_head"] * config.d_model**-0.5
        config = dataclasses.replace(config, tie_embeddings=False, scale_decoder_outputs=False)
        weights = weights | {"lm_head": head}
    if config.num_decoder_layers and config.separate_decoder_embedding:
        logger.warning("the decoder has a table of its own, which only transformers 5 keeps apart")
    return Exported(config_json.to_json(config), weights, stored_names(config))


def stored_names(config: T5Config) -> dict[str, Stored]:
    """An entry for every weight of `T5(config)`."""
    names = {"embedding.table": Stored(EMBEDDING)}
    depths = {"encoder": config.num_encoder_layers, "decoder": config.num_decoder_layers}
    for stack, depth in depths.items():
        if not depth:
            continue
        if not config.bias_per_layer:
            names[f"{stack}.relative_bias"] = Stored(f"{stack}.block.0.layer.{_BIAS}")
        names[f"{stack}.final_layernorm.scale"] = Stored(f"{stack}.final_layer_norm.weight")
        for layer in range(depth):
            ours, theirs = f"{stack}.layers.{layer}", f"{stack}.block.{layer}.layer"
            if config.bias_per_layer:
                names[f"{ours}.self_attention.relative_bias"] = Stored(f"{theirs}.{_BIAS}")
            for index, (norm, matrices) in enumerate(_sublayers(config, stack)):
                names[f"{ours}.{norm}.scale"] = Stored(f"{theirs}.{index}.layer_norm.weight")
                for our, their in matrices.items():
                    names[f"{ours}.{our}.kernel"] = Stored(f"{theirs}.{index}.{their}.weight", True)
    if config.num_decoder_layers and not config.tie_embeddings:
        names["lm_head"] = Stored(HEAD, True)
    if config.num_decoder_layers and config.separate_decoder_embedding:
        names["decoder_embedding.table"] = Stored(_DECODER_TABLE)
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


def _distinct_tensors(files: ModelFiles, may_be_tied: bool, has_decoder: bool = True) -> Tensors:
    """Without the spare table, and with one name for an embedding stored under several."""
    tensors = _without_copies(find_tensors(files), may_be_tied)
    tensors.pop(_SPARE, None)
    return {n: x for n, x in tensors.items() if has_decoder or not n.startswith(("decoder.", HEAD))}


def _without_copies(tensors: Tensors, may_be_tied: bool) -> Tensors:
    """The encoder's table becomes `EMBEDDING`. The decoder's and the head stay if they differ.

    In transformers, each of the three reads `shared` unless the files give it other values.
    """
    readers = [_ENCODER_TABLE, _DECODER_TABLE, *([HEAD] if may_be_tied else [])]
    shared = next((tensors[name] for name in (EMBEDDING, *readers) if name in tensors), None)
    if shared is None:
        return tensors
    tables = {name: tensors.pop(name, shared) for name in readers}
    tensors[EMBEDDING] = encoders = tables.pop(_ENCODER_TABLE)
    return tensors | {name: x for name, x in tables.items() if not are_equal(x, encoders)}
