"""LoRA adapters in PEFT's form: merged into their base on import, and written on export."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpuframe.errors import RunError, UserError
from tpuframe.hub import HUB_NAME, ModelFiles
from tpuframe.pretrained.adapter_merging import PREFIX, REMEDY, Adapter
from tpuframe.pretrained.tensors import TranslatedFiles, find_tensors, refusal
from tpuframe.storage import to_path

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

# PEFT keeps adding variants of LoRA, so any option that is set and is not listed here is refused.
_KNOWN_OPTIONS = {
    # Merging applies these.
    *("base_model_name_or_path", "revision", "lora_alpha", "alpha_pattern", "use_rslora"),
    "modules_to_save",
    # The names and shapes of the saved tensors show what these did.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "bias", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    # These matter only in training, or only beside an option or an initialisation that is refused.
    *("lora_dropout", "inference_mode", "fan_in_fan_out", "auto_mapping", "peft_version"),
    *("runtime_config", "merge_weights", "megatron_config", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_KNOWN_VALUES = {
    "peft_type": ("LORA",),
    "task_type": (None, "SEQ_2_SEQ_LM", "CAUSAL_LM", "FEATURE_EXTRACTION"),
    # Other initialisations, such as PiSSA's, also change the base's weights.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


def base_of(files: ModelFiles) -> str | None:
    """The model that an adapter applies to, or None if these files are no adapter."""
    has_config = files.find("config.json") is not None
    try:
        settings = files.read_json(CONFIG_FILE)
    except RunError:
        if not has_config:
            raise
        return None  # The hub is down, and what is cached of this model is a whole one.
    if settings is None:
        return None
    if has_config and files.folder is not None and _holds_a_model(files):
        return files.name  # As in transformers, the weights beside an adapter are its base.
    base = str(settings.get("base_model_name_or_path") or "")
    if not base:
        raise UserError(f"{files.name}/{CONFIG_FILE} names no base_model_name_or_path; set it.")
    if "://" in base or to_path(base).exists():
        return base
    if files.folder is not None and (files.folder.parent / base).is_dir():
        return str(files.folder.parent / base)
    return f"{base}@{settings['revision']}" if settings.get("revision") else base


def open_adapter(files: ModelFiles, base_name: str) -> TranslatedFiles:
    """The base model, as it is once the adapter is merged."""
    settings = files.read_json(CONFIG_FILE) or {}
    _check_options(files.name, settings)
    try:
        base = ModelFiles(base_name)
        if (config := base.read_json("config.json")) is None:
            raise refusal(base, "it has no config.json.")
    except UserError as error:
        raise UserError(
            f"{files.name} is an adapter for {base_name}; if that has moved, mend "
            f"base_model_name_or_path in {CONFIG_FILE}. {error}"
        ) from None
    adapter = Adapter(
        files.name, find_tensors(files, (WEIGHTS_FILE, "adapter_model.bin")), settings
    )
    resized = _with_vocab_size(config, size) if (size := adapter.vocab_size) else config
    merged = TranslatedFiles(
        base_name, resized, lambda: adapter.merged_into(find_tensors(base), config)
    )
    merged.changes_tables = adapter.changes_tables
    return merged


def _holds_a_model(files: ModelFiles) -> bool:
    return any(
        name.startswith(("model.safetensors", "pytorch_model.bin")) for name in files.names()
    )


def _check_options(source: str, settings: Mapping[str, Any]) -> None:
    refused = [key for key, known in _KNOWN_VALUES.items() if settings.get(key) not in known]
    refused += [
        key
        for key, value in settings.items()
        if value and key not in _KNOWN_OPTIONS and key not in _KNOWN_VALUES
    ]
    if refused:
        feature = f"{refused[0]}={settings.get(refused[0])}"
        raise UserError(f"{source} has {feature}, and only plain LoRA is read. {REMEDY}")
    for alpha in (settings.get("lora_alpha", 8), *(settings.get("alpha_pattern") or {}).values()):
        if not isinstance(alpha, int | float):
            raise UserError(f"{source}/{CONFIG_FILE} has {alpha!r} as an alpha; write a number.")


def adapter_settings(
    base: str, modules: list[str], tables: list[str], rank: int, alpha: float
) -> dict[str, Any]:
    """The content of adapter_config.json. `tables` names the weights that are saved whole."""
    # transformers 5 ties a head when it resizes the embedding, so PEFT must keep a copy of its own.
    heads = [name.removesuffix(".weight") for name in tables if name.startswith("lm_head")]
    repository, _, revision = base.partition("@") if HUB_NAME.fullmatch(base) else (base, "", "")
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM",
        "base_model_name_or_path": repository,
        "revision": revision or None,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "target_modules": modules,
        "modules_to_save": heads or None,
        "bias": "none",
        "inference_mode": True,
    }


def adapter_tensors(
    factors: Mapping[str, tuple[Any, Any]], whole: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """From our two factors for each module, and any weights that replace the base's."""
    tensors = {PREFIX + name: np.asarray(values) for name, values in whole.items()}
    for module, pair in factors.items():
        for letter, factor in zip("AB", pair, strict=True):
            tensors[f"{PREFIX}{module}.lora_{letter}.weight"] = np.asarray(factor).T
    return tensors


def _with_vocab_size(config: Mapping[str, Any], size: int) -> dict[str, Any]:
    resized = functools.partial(_with_vocab_size, size=size)
    nested = {key: resized(x) if isinstance(x, dict) else x for key, x in config.items()}
    return nested | ({"vocab_size": size} if "vocab_size" in config else {})
