"""T5Gemma as transformers describes, names and stores it."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from tpuframe.checkpoint.reader import Arrays, Targets
from tpuframe.errors import UserError
from tpuframe.hub import ModelFiles
from tpuframe.models.family import Pretrained
from tpuframe.models.t5.config_json import check_supported, is_encoder_only
from tpuframe.models.t5gemma import config_json
from tpuframe.models.t5gemma.config import GemmaStacks, T5GemmaConfig
from tpuframe.pretrained.reader import Stored, read_weights
from tpuframe.pretrained.tensor import are_equal
from tpuframe.pretrained.tensors import find_tensors, tensors_at_hand, untied_on_the_hub
from tpuframe.pretrained.writer import Exported

logger = logging.getLogger(__name__)

HEAD = "lm_head.out_proj.weight"
_DECODER_TABLE = "model.decoder.embed_tokens.weight"
# Classes and versions of transformers differ in these parts of a name.
_WRAPPERS = re.compile(r"\b(model|text_model|vision_model)\.")


def from_transformers(files: ModelFiles, values: Mapping[str, Any]) -> Pretrained:
    source = files.name
    check_supported(values, source)

    def stack(name: str) -> dict[str, Any]:
        own = config_json.section(values, name, source)
        key = "rope_scaling" if own.get("rope_scaling") else "rope_parameters"
        rope = config_json.section(own, key, source)
        return {
            **config_json.read_stack(own, ("sliding", "full"), source),
            **config_json.read_rope(rope, own.get("rope_theta", 10_000.0), source),
            "attention_soft_cap": own.get("attn_logit_softcapping", 50.0) or 0.0,
        }

    encoder = stack("encoder")
    is_tied = values.get("tie_word_embeddings") is not False and not _has_own_head(files)
    decoder = encoder | {"depth": 0} if is_encoder_only(values) else stack("decoder")
    cap = config_json.section(values, "decoder", source).get("final_logit_softcapping", 30.0)
    others = {"logit_soft_cap": cap or 0.0, "tie_embeddings": is_tied}
    config = config_json.assemble(T5GemmaConfig, values, encoder, decoder, source, **others)
    copies = {HEAD: _DECODER_TABLE} if is_tied else {}
    return Pretrained(config, lambda targets: read(files, _names(config), copies, targets))


def _has_own_head(files: ModelFiles) -> bool:
    """Whatever the config says, transformers does not tie a stored head that differs."""
    tensors = {_WRAPPERS.sub("", name): x for name, x in tensors_at_hand(files).items()}
    head, table = tensors.get(HEAD), tensors.get(_WRAPPERS.sub("", _DECODER_TABLE))
    return head is not None and table is not None and not are_equal(head, table)


def to_transformers(config: T5GemmaConfig, weights: Arrays) -> Exported:
    def stack(name: str) -> dict[str, Any]:
        own = config.stack(name)
        rope = config_json.write_rope(own.rope("full"))
        return config_json.write_stack(config, name) | {
            "model_type": "t5_gemma_module",
            "attn_logit_softcapping": own.attention_soft_cap or None,
            # transformers 4 reads only this form, and 5 converts it.
            "rope_theta": rope.pop("rope_theta"),
            "rope_scaling": rope if "factor" in rope else None,
        }

    has_decoder = config.num_decoder_layers > 0
    if has_decoder and config.decoder_start_token_id == config.pad_token_id:
        logger.warning(
            "this model's decoder starts with the pad id, which transformers masks in training "
            "mode and with use_cache=False; there, pass a decoder_attention_mask of ones"
        )
    values = {
        "architectures": [
            f"T5Gemma{'ForConditionalGeneration' if has_decoder else 'EncoderModel'}"
        ],
        "model_type": "t5gemma",
        "encoder": stack("encoder"),
        "decoder": stack("decoder" if has_decoder else "encoder"),
        "tie_word_embeddings": config.tie_embeddings,
    }
    return Exported(values | config_json.write_outer(config), weights, _names(config))


def read(
    files: ModelFiles, names: Mapping[str, Stored], copies: Mapping[str, str], targets: Targets
) -> Arrays:
    """`copies` maps other names under which a tied tensor may be stored to the one in `names`."""
    wanted = [*copies, *(stored.name for stored in names.values())]
    usual = {_WRAPPERS.sub("", name): name for name in wanted}
    tensors = {usual.get(_WRAPPERS.sub("", n), n): x for n, x in find_tensors(files).items()}
    for copy, name in copies.items():
        if copy in tensors and name in tensors and not are_equal(tensors[copy], tensors[name]):
            if files.folder is None and name == _DECODER_TABLE:
                raise untied_on_the_hub(files, copy)
            raise UserError(
                f"{files.name} has untied {copy} from {name}; tpuframe's model has one weight for "
                "both, as published."
            )
        if copy in tensors:
            tensors[name] = tensors.pop(copy)
    return read_weights(files.name, tensors, names, targets)


def stack_names(config: GemmaStacks, stack: str, prefix: str, *more: str) -> dict[str, Stored]:
    """A stack's layers and final norm. `more` may hold `cross_attention` and `head_norms`."""
    norms = {
        "input_layernorm": "pre_self_attn_layernorm",
        "post_self_attn_layernorm": "post_self_attn_layernorm",
        "pre_mlp_layernorm": "pre_feedforward_layernorm",
        "post_mlp_layernorm": "post_feedforward_layernorm",
    }
    attentions = {"self_attention": "self_attn"}
    if "cross_attention" in more:
        attentions["cross_attention"] = "cross_attn"
        norms |= {name: name for name in ("pre_cross_attn_layernorm", "post_cross_attn_layernorm")}
    if "head_norms" in more:
        norms |= {f"self_attention.{x}_layernorm": f"self_attn.{x}_norm" for x in "qk"}
    mlp = {"fc1": "gate", "up": "up", "fc2": "down"}
    matrices = {f"mlp.linear_{ours}": f"mlp.{theirs}_proj" for ours, theirs in mlp.items()}
    for ours, theirs in attentions.items():
        parts = zip(("q", "k", "v", "proj"), "qkvo", strict=True)
        matrices |= {f"{ours}.linear_{a}": f"{theirs}.{b}_proj" for a, b in parts}

    names = {f"{stack}.final_layernorm.scale": Stored(f"{prefix}{stack}.norm.weight")}
    for index in range(len(config.types_of(stack))):
        layer = f"{stack}.layers.{index}"
        for ours, theirs in norms.items():
            names[f"{layer}.{ours}.scale"] = Stored(f"{prefix}{layer}.{theirs}.weight")
        for ours, theirs in matrices.items():
            names[f"{layer}.{ours}.kernel"] = Stored(f"{prefix}{layer}.{theirs}.weight", True)
    return names


def _names(config: T5GemmaConfig) -> dict[str, Stored]:
    prefix = "model." if config.num_decoder_layers else ""
    names = {"embedding.table": Stored(f"{prefix}encoder.embed_tokens.weight")}
    names |= stack_names(config, "encoder", prefix)
    if config.num_decoder_layers:
        names["decoder_embedding.table"] = Stored(_DECODER_TABLE)
        names |= stack_names(config, "decoder", prefix, "cross_attention")
        names |= {} if config.tie_embeddings else {"lm_head": Stored(HEAD, True)}
    return names
