"""config.json, as transformers 4 and 5 write it."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from tpuframe.errors import ConfigError, UserError
from tpuframe.models.t5.config import T5Config

logger = logging.getLogger(__name__)

_TOKEN_KEYS = ("pad_token_id", "eos_token_id", "decoder_start_token_id")
_KEYS = {
    "vocab_size": "vocab_size",
    "d_model": "d_model",
    "d_ff": "d_ff",
    "d_kv": "d_kv",
    "num_heads": "num_heads",
    "num_encoder_layers": "num_layers",
    "num_decoder_layers": "num_decoder_layers",
    "dropout_rate": "dropout_rate",
    "norm_epsilon": "layer_norm_epsilon",
    "relative_buckets": "relative_attention_num_buckets",
    "relative_max_distance": "relative_attention_max_distance",
}
# What transformers assumes for a key that the file leaves out.
MODEL_TYPES = {"t5": "t5-small", "mt5": "mt5-small"}
_FEED_FORWARD = {
    (False, "relu"): "relu",
    (False, "gelu"): "gelu",
    (True, "gelu_new"): "gated-gelu",
    (True, "gelu_pytorch_tanh"): "gated-gelu",
    (True, "relu"): "gated-relu",
    (True, "silu"): "gated-silu",
    (True, "swish"): "gated-silu",
}
# Options of any transformers model that change its results, with the value that does nothing.
_UNSUPPORTED = {"pruned_heads": {}, "tie_encoder_decoder": False, "is_causal": True}


def check_supported(values: Mapping[str, Any], source: str) -> None:
    """Refuses, by name, a head that gives no text, quantised weights and options that we lack."""
    classes = str(values.get("architectures"))
    if other := re.search(r"\w*(Classification|Answering)\w*", classes):
        raise UserError(
            f"{source} is a {other[0]}, which cannot generate text. Use the "
            "T5ForConditionalGeneration model that it was made from."
        )
    if values.get("quantization_config"):
        raise UserError(
            f"{source} is quantised. Use the original, or call dequantize() in transformers and "
            "save it again."
        )
    stacks = [values, *(values.get(name) for name in ("encoder", "decoder"))]
    for key, plain in _UNSUPPORTED.items():
        for stack in stacks:
            if isinstance(stack, Mapping) and stack.get(key) not in (None, plain):
                raise UserError(
                    f"{source}: config.json has {key}={stack[key]}, which tpuframe lacks."
                )
    if any(name.startswith("AutoModel") for name in values.get("auto_map") or ()):
        logger.warning(
            "%s brings model code of its own (auto_map), which tpuframe does not run; its results "
            "are those of transformers without trust_remote_code",
            source,
        )


def is_encoder_only(values: Mapping[str, Any]) -> bool:
    return "EncoderModel" in str(values.get("architectures"))


def token_ids(values: Mapping[str, Any]) -> dict[str, Any]:
    """A decoder with no start of its own starts with padding."""
    ids = {key: values[key] for key in _TOKEN_KEYS if values.get(key) not in (None, [])}
    if isinstance(ids.get("eos_token_id"), list):
        ids["eos_token_id"], *ids["stop_token_ids"] = ids["eos_token_id"]
    return {"decoder_start_token_id": ids.get("pad_token_id", 0)} | ids


def may_be_tied(values: Mapping[str, Any]) -> bool:
    """transformers 5 calls every head tied, so only a "no" can be believed."""
    return values.get("tie_word_embeddings", values.get("model_type") != "mt5") is not False


def from_json(
    values: Mapping[str, Any], has_own_head: bool, source: str, cls: type[T5Config] = T5Config
) -> T5Config:
    """The architecture. Whether the head is tied is for the tensors to say."""
    defaults = T5Config.preset(MODEL_TYPES.get(values.get("model_type", "t5"), "mt5-small"))
    fields = {
        ours: getattr(defaults, ours) if values.get(theirs) is None else values[theirs]
        for ours, theirs in _KEYS.items()
    }
    if values.get("num_decoder_layers") is None:
        fields["num_decoder_layers"] = fields["num_encoder_layers"]
    if is_encoder_only(values):
        fields["num_decoder_layers"] = 0
    fields |= token_ids(values)
    fields["feed_forward"] = _feed_forward(values, defaults.feed_forward, source)
    fields["tie_embeddings"] = not has_own_head
    fields["scale_decoder_outputs"] = _is_scaled(values, has_own_head, source)
    try:
        return cls.from_mapping(fields)
    except ConfigError as error:
        problems = "; ".join(f"{_KEYS.get(key, key)}: {text}" for key, text in error.problems)
        raise UserError(f"{source}: config.json: {problems}") from None


def to_json(config: T5Config) -> dict[str, Any]:
    """For a model that scales its outputs exactly when its head is tied, as transformers 4 must."""
    # Without this key, transformers 5 gives its cache only as many layers as the encoder has.
    is_deeper = config.num_decoder_layers > config.num_encoder_layers
    has_decoder, stops = config.num_decoder_layers > 0, config.stop_token_ids
    return {
        **({"decoder_layers": config.num_decoder_layers} if is_deeper else {}),
        "architectures": ["T5ForConditionalGeneration" if has_decoder else "T5EncoderModel"],
        "model_type": "t5",
        "is_encoder_decoder": has_decoder,
        **{theirs: getattr(config, ours) for ours, theirs in _KEYS.items()},
        "feed_forward_proj": config.feed_forward,
        "tie_word_embeddings": config.tie_embeddings,
        "scale_decoder_outputs": config.scale_decoder_outputs,
        **{key: getattr(config, key) for key in _TOKEN_KEYS},
        **({"eos_token_id": [config.eos_token_id, *stops]} if stops else {}),
    }


def _feed_forward(values: Mapping[str, Any], default: str, source: str) -> str:
    form = str(values.get("feed_forward_proj") or default)
    # transformers derives these two from the form, but lets the file's own values win.
    is_gated = bool(values.get("is_gated_act", form.startswith("gated-")))
    derived = "gelu_new" if form == "gated-gelu" else form.removeprefix("gated-")
    activation = str(values.get("dense_act_fn") or derived)
    if (is_gated, activation) not in _FEED_FORWARD:
        raise UserError(
            f"{source} has a {'gated' if is_gated else 'plain'} {activation!r} feed-forward layer "
            "(feed_forward_proj, dense_act_fn), which tpuframe lacks. It has "
            f"{', '.join(dict.fromkeys(_FEED_FORWARD.values()))}; gated-gelu is gelu_new."
        )
    return _FEED_FORWARD[is_gated, activation]


def _is_scaled(values: Mapping[str, Any], has_own_head: bool, source: str) -> Any:
    says_tied = values.get("tie_word_embeddings")
    if values.get("model_type") == "mt5":
        # transformers 5 calls every mT5 tied and scales none; 4 scaled those that were.
        return bool(says_tied) and str(values.get("transformers_version")).startswith("4.")
    if values.get("scale_decoder_outputs") is not None:
        return values["scale_decoder_outputs"]
    if has_own_head and says_tied is not False:
        logger.warning(
            "%s has a head of its own, but its config.json calls it tied, so the outputs are "
            'scaled as in transformers. For a T5 1.1, add "scale_decoder_outputs": false.',
            source,
        )
    return says_tied is not False
