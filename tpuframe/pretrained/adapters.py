"""LoRA adapters in PEFT's form: merged into their base on import, and written on export."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tpuframe.errors import UserError
from tpuframe.hub import ModelFiles
from tpuframe.pretrained.tensor import Box, Tensor, Tensors, are_equal, as_tensor
from tpuframe.pretrained.tensors import TranslatedFiles, find_tensors, refusal
from tpuframe.storage import to_path

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A(\.weight)?")
_TABLE = re.compile(r"(.*\.)?(shared|embed_tokens|lm_head|lm_head\.out_proj)\.weight")
_NESTING = re.compile(r"\.(text|vision)_model\b")
# Each changes what the factors mean, or the base that they were trained on.
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
)
_KEEPS_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")


def base_of(files: ModelFiles) -> str | None:
    """The model that an adapter applies to, or None if these files are no adapter."""
    if files.folder is None and files.find("config.json") is not None:
        return None
    settings = files.read_json(CONFIG_FILE)
    if settings is None:
        return None
    base = str(settings.get("base_model_name_or_path") or "")
    if not base:
        raise UserError(f"{files.name}/{CONFIG_FILE} names no base_model_name_or_path; set it.")
    beside = None if files.folder is None or "://" in base else files.folder.parent / base
    return str(beside) if beside and not to_path(base).exists() and beside.is_dir() else base


def open_adapter(files: ModelFiles, base_name: str) -> TranslatedFiles:
    """The base model, as it is once the adapter is merged."""
    settings = files.read_json(CONFIG_FILE) or {}
    odd = [key for key in _UNSUPPORTED if settings.get(key)]
    odd += ["peft_type"] if settings.get("peft_type") != "LORA" else []
    odd += ["init_lora_weights"] if settings.get("init_lora_weights") not in _KEEPS_THE_BASE else []
    if odd:
        raise UserError(
            f"{files.name} has {odd[0]}={settings.get(odd[0])}, and only plain LoRA is read. Merge "
            "it with PEFT's merge_and_unload() and save the whole model."
        )
    try:
        base = ModelFiles(base_name)
        if (config := base.read_json("config.json")) is None:
            raise refusal(base, "it has no config.json.")
    except UserError as error:
        raise UserError(
            f"{files.name} is an adapter for {base_name}; if that has moved, mend "
            f"base_model_name_or_path in {CONFIG_FILE}. {error}"
        ) from None
    found = find_tensors(files, ("adapter_model.safetensors", "adapter_model.bin"))
    own = {name.removeprefix(_PREFIX).replace(".base_layer.", "."): x for name, x in found.items()}
    for name in own:
        if _TABLE.fullmatch(name):
            config = _with_vocab_size(config, as_tensor(own[name]).shape[0])
    return TranslatedFiles(
        base_name, config, lambda: _merged(files.name, find_tensors(base), dict(own), settings)
    )


def adapter_settings(
    base: str, modules: list[str], tables: list[str], rank: int, alpha: float
) -> dict[str, Any]:
    """The content of adapter_config.json. `tables` names the weights that are saved whole."""
    # transformers 5 ties a head when it resizes the embedding, so PEFT must keep a copy of its own.
    heads = [name.removesuffix(".weight") for name in tables if name.startswith("lm_head")]
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM",
        "base_model_name_or_path": base,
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
    tensors = {_PREFIX + name: np.asarray(values) for name, values in whole.items()}
    for module, pair in factors.items():
        for letter, factor in zip("AB", pair, strict=True):
            tensors[f"{_PREFIX}{module}.lora_{letter}.weight"] = np.asarray(factor).T
    return tensors


def _merged(source: str, base: Tensors, own: Tensors, settings: Mapping[str, Any]) -> Tensors:
    own, updates = _named_as(base, own), {}
    for match in list(filter(None, map(_FACTOR.fullmatch, own))):
        module, is_table = match[1], bool(match[2])
        down, up = own.pop(match[0]), own.pop(re.sub(r"A(\.weight)?$", r"B\1", match[0]), None)
        if up is None or f"{module}.weight" not in base | own:
            raise UserError(f"{source}: {match[0]} has no pair, or no weight in the base model.")
        scale = _scale(module, as_tensor(down).shape[0], settings)
        updates[f"{module}.weight"] = down, up, scale, is_table
    for name, tensor in own.items():
        if name in base and not name.startswith("lm_head"):  # A tied table may have several names.
            base |= dict.fromkeys(_copies(base, name) - own.keys(), tensor)
    base |= own
    for name, update in updates.items():
        base[name] = _updated(f"{source}: {name}", as_tensor(base[name]), *update)
    return base


def _named_as(base: Tensors, own: Tensors) -> Tensors:
    """An adapter names the loaded model's modules, which the base's files may nest differently."""
    modules = {name.rpartition(".")[0] for name in base}
    stored = {_NESTING.sub("", module): module for module in modules}

    def renamed(name: str) -> str:
        module = name.partition(".lora_")[0] if ".lora_" in name else name.rpartition(".")[0]
        return stored.get(_NESTING.sub("", module), module) + name.removeprefix(module)

    return {renamed(name): tensor for name, tensor in own.items()}


def _copies(tensors: Tensors, name: str) -> set[str]:
    tables = list(filter(_TABLE.fullmatch, tensors))
    if name not in tables:
        return set()
    return {other for other in tables if are_equal(tensors[other], tensors[name])}


def _scale(module: str, rank: int, settings: Mapping[str, Any]) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha = next(own, settings.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _updated(
    where: str,
    weight: Tensor,
    down: Callable[[], np.ndarray],
    up: Callable[[], np.ndarray],
    scale: float,
    is_table: bool,
) -> Tensor:
    def read(box: Box) -> np.ndarray:
        a, b = down().astype(np.float32), up().astype(np.float32)
        rows, columns = (a.T, b.T) if is_table else (b, a)
        if (len(rows), columns.shape[1]) != weight.shape:
            raise UserError(f"{where} does not fit the base model; is it the right one?")
        return weight.read(box).astype(np.float32) + scale * rows[box[0]] @ columns[:, box[1]]

    return Tensor(weight.shape, read)


def _with_vocab_size(config: Mapping[str, Any], size: int) -> dict[str, Any]:
    resized = functools.partial(_with_vocab_size, size=size)
    nested = {key: resized(x) if isinstance(x, dict) else x for key, x in config.items()}
    return nested | ({"vocab_size": size} if "vocab_size" in config else {})
