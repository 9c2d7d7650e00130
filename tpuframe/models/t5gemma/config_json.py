"""The parts of config.json that both generations of T5Gemma share."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from tpuframe.errors import ConfigError, UserError
from tpuframe.layers import RoPE
from tpuframe.models.t5gemma.config import GemmaStacks

Config = TypeVar("Config", bound=GemmaStacks)
Json = Mapping[str, Any]

# Each with what transformers assumes for a key that the file leaves out.
_STACK_KEYS = {
    "vocab_size": ("vocab_size", 256000),
    "d_model": ("hidden_size", 2304),
    "d_ff": ("intermediate_size", 9216),
    "d_kv": ("head_dim", 256),
    "num_heads": ("num_attention_heads", 8),
    "num_kv_heads": ("num_key_value_heads", 4),
    "norm_epsilon": ("rms_norm_eps", 1e-6),
    "query_pre_attn_scalar": ("query_pre_attn_scalar", 256),
    "sliding_window": ("sliding_window", 4096),
}
_ACTIVATIONS = {
    "gelu_new": "gated-gelu",
    "gelu_pytorch_tanh": "gated-gelu",
    "relu": "gated-relu",
    "swish": "gated-silu",
    "silu": "gated-silu",
}
_LAYER_TYPES = {"sliding_attention": "sliding", "full_attention": "full"}


def section(values: Json, key: str, source: str) -> Json:
    if not isinstance(found := values.get(key) or {}, Mapping):
        raise UserError(f"{source}: config.json: {key} must be an object, got {found!r}.")
    return found


def read_stack(values: Json, pattern: Sequence[str], source: str) -> dict[str, Any]:
    """Our fields for one stack, with its `depth`. `pattern` stands in for `layer_types`."""
    fields = {
        ours: default if values.get(theirs) is None else values[theirs]
        for ours, (theirs, default) in _STACK_KEYS.items()
    }
    activation = values.get("hidden_activation") or "gelu_pytorch_tanh"
    if values.get("attention_bias"):
        raise _unsupported(source, "attention_bias", True, "false")
    if str(activation) not in _ACTIVATIONS:
        raise _unsupported(source, "hidden_activation", activation, ", ".join(_ACTIVATIONS))
    depth = values.get("num_hidden_layers", 26)
    if types := values.get("layer_types"):
        known = isinstance(types, list) and all(str(name) in _LAYER_TYPES for name in types)
        if not known or len(types) != depth:
            supported = f"{' or '.join(_LAYER_TYPES)} for each of the {depth} layers"
            raise _unsupported(source, "layer_types", types, supported)
        pattern = _shortest_pattern([_LAYER_TYPES[name] for name in types])
    chosen = {"feed_forward": _ACTIVATIONS[activation], "layer_types": tuple(pattern)}
    return fields | chosen | {"depth": depth}


def read_rope(settings: Json, theta: Any, source: str, prefix: str = "") -> dict[str, Any]:
    kind = settings.get("rope_type") or settings.get("type") or "default"
    if kind not in ("default", "linear"):
        raise _unsupported(source, "rope_type", kind, "default and linear")
    if settings.get("partial_rotary_factor") not in (None, 1):
        raise _unsupported(source, "partial_rotary_factor", settings["partial_rotary_factor"], "1")
    return {
        f"{prefix}rope_theta": settings.get("rope_theta") or theta,
        f"{prefix}rope_factor": settings.get("factor") if kind == "linear" else 1.0,
    }


def assemble(
    cls: type[Config],
    values: Json,
    encoder: dict[str, Any],
    decoder: dict[str, Any],
    source: str,
    **others: Any,
) -> Config:
    """The architecture, from each stack's fields and the whole file's `values`."""
    depths = {
        "num_encoder_layers": encoder.pop("depth"),
        "num_decoder_layers": decoder.pop("depth"),
    }
    if encoder["vocab_size"] != decoder["vocab_size"]:
        sizes = f"{encoder['vocab_size']} and {decoder['vocab_size']}"
        raise UserError(f"{source} has vocabularies of {sizes} ids; tpuframe needs one for both.")
    nested = section(values, "decoder", source)

    def ids(key: str, default: int) -> list[Any]:
        # Labels are shifted with the decoder's ids, and generation stops at the outer ones.
        places = (values, nested) if key == "eos_token_id" else (nested, values)
        found = next((x[key] for x in places if x.get(key) not in (None, [])), default)
        return found if isinstance(found, list) else [found]

    eos, *stops = ids("eos_token_id", 1)
    fields = {
        "encoder": {key: x for key, x in encoder.items() if x != decoder[key]} or None,
        "dropout_rate": values.get("dropout_rate") or 0.0,
        "attention_dropout_rate": values.get("attention_dropout") or 0.0,
        "pad_token_id": ids("pad_token_id", 0)[0],
        "decoder_start_token_id": ids("bos_token_id", 2)[0],
        "eos_token_id": eos,
        "stop_token_ids": stops,
    }
    try:
        return cls.from_mapping(decoder | depths | fields | others)
    except ConfigError as error:
        theirs = {ours: key for ours, (key, _) in _STACK_KEYS.items()}
        problems = "; ".join(f"{theirs.get(key, key)}: {text}" for key, text in error.problems)
        raise UserError(f"{source}: config.json: {problems}") from None


def write_stack(config: GemmaStacks, name: str) -> dict[str, Any]:
    stack, types = config.stack(name), {ours: theirs for theirs, ours in _LAYER_TYPES.items()}
    if stack.d_model % stack.num_heads:
        raise UserError(
            f"transformers could not load this model: it wants d_model ({stack.d_model}) to be a "
            f"multiple of num_heads ({stack.num_heads}). Use the run directory itself."
        )
    return {
        **{theirs: getattr(stack, ours) for ours, (theirs, _) in _STACK_KEYS.items()},
        "num_key_value_heads": stack.kv_heads,
        "query_pre_attn_scalar": stack.query_pre_attn_scalar or stack.d_kv,
        "num_hidden_layers": len(config.types_of(name)),
        "layer_types": [types[layer_type] for layer_type in config.types_of(name)],
        "hidden_activation": {v: k for k, v in _ACTIVATIONS.items()}[stack.feed_forward],
        "final_logit_softcapping": config.logit_soft_cap or None,
        **_token_ids(config),
    }


def write_rope(rope: RoPE) -> dict[str, Any]:
    scaling = {"rope_type": "linear", "factor": rope.factor} if rope.factor != 1 else {}
    return {"rope_type": "default", "rope_theta": rope.theta} | scaling


def write_outer(config: GemmaStacks) -> dict[str, Any]:
    return {
        "is_encoder_decoder": config.num_decoder_layers > 0,
        "vocab_size": config.vocab_size,
        "dropout_rate": config.dropout_rate,
        "attention_dropout": config.attention_dropout_rate,
        "decoder_start_token_id": config.decoder_start_token_id,
        **_token_ids(config),
    }


def _token_ids(config: GemmaStacks) -> dict[str, Any]:
    eos, stops = config.eos_token_id, config.stop_token_ids
    return {
        "pad_token_id": config.pad_token_id,
        "bos_token_id": config.decoder_start_token_id,
        "eos_token_id": [eos, *stops] if stops else eos,
    }


def _shortest_pattern(types: list[str]) -> list[str]:
    patterns = (types[:size] for size in range(1, len(types) + 1))
    return next(
        p for p in patterns if list(itertools.islice(itertools.cycle(p), len(types))) == types
    )


def _unsupported(source: str, key: str, value: object, supported: str) -> UserError:
    return UserError(f"{source}: config.json has {key}={value!r}; tpuframe supports {supported}.")
