"""T5Gemma 2 as transformers describes, names and stores it."""

import logging
from collections.abc import Mapping
from typing import Any

from tpuframe.checkpoint.reader import Arrays, Targets
from tpuframe.errors import UserError
from tpuframe.hub import ModelFiles
from tpuframe.models.family import Pretrained
from tpuframe.models.t5.config_json import check_supported
from tpuframe.models.t5gemma import config_json
from tpuframe.models.t5gemma.weights import HEAD, read, stack_names
from tpuframe.models.t5gemma2 import vision
from tpuframe.models.t5gemma2.config import T5Gemma2Config
from tpuframe.pretrained.reader import Stored
from tpuframe.pretrained.tensors import find_tensors
from tpuframe.pretrained.writer import Exported

logger = logging.getLogger(__name__)

ENCODER_TYPE = "t5gemma2_encoder"

_TABLE = "model.encoder.embed_tokens.weight"
_EOI = "model.encoder.embed_tokens.eoi_embedding"
_DROPOUT_KEYS = ("dropout_rate", "attention_dropout")
_COPIES = {HEAD: _TABLE} | {name.replace("encoder", "decoder"): name for name in (_TABLE, _EOI)}


def from_transformers(files: ModelFiles, values: Mapping[str, Any]) -> Pretrained:
    source = files.name
    check_supported(values, source)
    if values.get("tie_word_embeddings") is False:
        raise UserError(f"{source} has untied tables; tpuframe's T5Gemma 2 has one, as published.")
    has_decoder = values["model_type"] != ENCODER_TYPE
    if not has_decoder:  # The file is what a whole model has under "encoder".
        text = config_json.section(values, "text_config", source)
        values = {**text, **values, "encoder": values, "decoder": text}
    outer, decoder = (config_json.section(values, key, source) for key in ("encoder", "decoder"))
    stacks = config_json.section(outer, "text_config", source), decoder
    if any(stack.get("attn_logit_softcapping") for stack in stacks):
        logger.warning("%s: as in transformers, attn_logit_softcapping has no effect", source)
    images = {**outer, "image_token_index": values.get("image_token_index", 256001)}
    config = config_json.assemble(
        T5Gemma2Config,
        values,
        _read_stack(stacks[0], source),
        _read_stack(stacks[1], source) | ({} if has_decoder else {"depth": 0}),
        source,
        logit_soft_cap=decoder.get("final_logit_softcapping") or 0.0,
        eoi_token_id=outer.get("eoi_token_index", 256000),
        vision=vision.described(images, find_tensors(files)),
    )

    def read_all(targets: Targets) -> Arrays:
        if config.vision:
            logger.info(
                "%s: the vision weights are unused, and kept as they are for export", source
            )
        return read(files, _names(config), _COPIES if has_decoder else {}, targets)

    return Pretrained(config, read_all)


def to_transformers(config: T5Gemma2Config, weights: Arrays) -> Exported:
    def stack(name: str, model_type: str) -> dict[str, Any]:
        ropes = {
            "sliding_attention": config_json.write_rope(config.stack(name).rope("sliding")),
            "full_attention": config_json.write_rope(config.stack(name).rope("full")),
        }
        own = {"model_type": model_type, "rope_parameters": ropes}
        return config_json.write_stack(config, name) | own

    if config.vision is None:
        logger.info("this model reads only text; transformers will report missing vision weights")
    images = vision.for_config_json(config.vision)
    ids = {"eoi_token_index": config.eoi_token_id}
    ids["image_token_index"] = images.get("image_token_index", 256001)
    encoder = {"model_type": ENCODER_TYPE, "text_config": stack("encoder", "t5gemma2_text")}
    if not config.num_decoder_layers:
        alone = {"architectures": ["T5Gemma2Encoder"], "vocab_size": config.vocab_size}
        rates = {key: config_json.write_outer(config)[key] for key in _DROPOUT_KEYS}
        encoder["text_config"] = stack("encoder", "t5gemma2_text") | rates
        return Exported(alone | encoder | images | ids, weights, _names(config))
    values = {
        "architectures": ["T5Gemma2ForConditionalGeneration"],
        "model_type": "t5gemma2",
        "encoder": encoder | images | ids,
        "decoder": stack("decoder", "t5gemma2_decoder"),
        "tie_word_embeddings": True,
    }
    return Exported(values | ids | config_json.write_outer(config), weights, _names(config))


def _read_stack(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    ropes = config_json.section(values, "rope_parameters", source)
    sliding = config_json.section(ropes, "sliding_attention", source)
    full = {
        **config_json.section(ropes, "full_attention", source),
        **config_json.section(values, "rope_scaling", source),
    }
    period = values.get("sliding_window_pattern")
    pattern = ["sliding"] * (period - 1 if isinstance(period, int) else 5) + ["full"]
    local_theta = values.get("rope_local_base_freq", 10_000.0)
    return {
        **config_json.read_stack({"vocab_size": 262208, **values}, pattern, source),
        **config_json.read_rope(full, values.get("rope_theta", 1_000_000.0), source),
        **config_json.read_rope(sliding, local_theta, source, prefix="sliding_"),
    }


def _names(config: T5Gemma2Config) -> dict[str, Stored]:
    names = {"embedding.table": Stored(_TABLE), "eoi_embedding": Stored(_EOI)}
    for stack in ("encoder", "decoder") if config.num_decoder_layers else ("encoder",):
        names |= stack_names(config, stack, "model.", "head_norms")
    names = {
        ours: x._replace(loaded_name=x.name.replace(".encoder.", ".encoder.text_model."))
        for ours, x in names.items()
    }
    for name in vision.shapes(config.vision, config.d_model):
        names[f"vision.{vision.our_name(name)}"] = Stored(f"model.encoder.{name}")
    if config.num_decoder_layers:
        return names
    return {
        ours: Stored(
            x.name.removeprefix("model.encoder."),
            x.is_transposed,
            x.loaded_name and x.loaded_name.removeprefix("model.encoder."),
        )
        for ours, x in names.items()
    }
