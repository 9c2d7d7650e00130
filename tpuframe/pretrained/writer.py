"""Writes a folder that transformers loads, or one that PEFT does."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath

from tpuframe.checkpoint.reader import Arrays
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.data.tokenizers.published import CONFIG_FILE as TOKENIZER_CONFIG
from tpuframe.errors import UserError
from tpuframe.layers.pooling import EmbedderConfig
from tpuframe.pretrained import adapters
from tpuframe.pretrained.generation_settings import SETTINGS_FILE
from tpuframe.pretrained.reader import Stored
from tpuframe.pretrained.sentence_transformers import (
    MODULES_FILE,
    Prompts,
    dense_names,
    module_files,
)
from tpuframe.pretrained.tokenizer_files import tokenizer_files
from tpuframe.storage import names_in, to_path, write_atomically

SHARD_BYTES = 2 << 30


class Exported(NamedTuple):
    """A model in the form that transformers has for it."""

    config_json: dict[str, Any]
    weights: Arrays
    names: dict[str, Stored]

    @property
    def token_ids(self) -> dict[str, Any]:
        return {key: x for key, x in self.config_json.items() if key.endswith("_token_id")}

    def tensor(self, name: str) -> np.ndarray:
        """One of our weights, in PyTorch's orientation."""
        values = np.asarray(self.weights[name])
        return values.T if self.names[name].is_transposed else values


class Usage(NamedTuple):
    """What a folder says of how its model is to be used."""

    generation: Mapping[str, Any] = {}
    """Under transformers' keys."""
    input_length: int | None = None
    files: Mapping[str, str] = {}
    """The text of any further files, by name."""
    embedder: EmbedderConfig | None = None
    prompts: Prompts = Prompts()


def unused_folder(out_dir: str) -> epath.Path:
    folder = to_path(out_dir)
    if names_in(folder) or folder.is_file():
        raise UserError(f"{out_dir} is in use; give a new or an empty folder, or remove it.")
    return folder


def write_model(
    folder: epath.Path,
    model: Exported,
    tokenizer: Tokenizer,
    shard_bytes: int = SHARD_BYTES,
    *,
    dtype: str = "float32",
    usage: Usage | None = None,
) -> None:
    """config.json comes last, so that a folder left half-written does not load."""
    _write_assets(folder, tokenizer, model.token_ids, usage or Usage())
    _write_modules(folder, model.weights, usage or Usage(), dtype)
    _write_weights(folder, model, shard_bytes, dtype)
    # transformers 4 reads the one key, and 5 the other.
    _write_json(folder / "config.json", model.config_json | {"torch_dtype": dtype, "dtype": dtype})


def write_adapter(
    folder: epath.Path,
    settings: Mapping[str, Any],
    tensors: Mapping[str, np.ndarray],
    tokenizer: Tokenizer,
    dtype: str,
    token_ids: Mapping[str, Any],
    usage: Usage,
) -> None:
    _write_assets(folder, tokenizer, token_ids, usage)
    _write_tensors(folder / adapters.WEIGHTS_FILE, tensors, dtype)
    _write_json(folder / adapters.CONFIG_FILE, settings)


def _write_modules(folder: epath.Path, weights: Arrays, usage: Usage, dtype: str) -> None:
    """sentence-transformers' JSON files, and the dense layers among a model's `weights`."""
    if usage.embedder is None:
        return
    files = module_files(usage.embedder, weights["embedding.table"].shape[1], usage.prompts)
    for path, values in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        _write_json(folder / path, values)
    dense_folders = [x["path"] for x in files[MODULES_FILE] if x["type"].endswith(".Dense")]
    for index, path in enumerate(dense_folders):
        layer = Exported({}, weights, dense_names(index, weights))
        _write_weights(folder / path, layer, SHARD_BYTES, dtype)


def _write_assets(
    folder: epath.Path, tokenizer: Tokenizer, token_ids: Mapping[str, Any], usage: Usage
) -> None:
    files: dict[str, str | bytes] = {**tokenizer_files(tokenizer), **usage.files}
    changes: dict[str, Any] = {"model_max_length": usage.input_length} if usage.input_length else {}
    if usage.embedder:  # Or sentence-transformers looks for a T5Gemma 2's image processor.
        changes["processor_class"] = "AutoTokenizer"
    if changes:
        settings = json.loads(files[TOKENIZER_CONFIG]) | changes
        files[TOKENIZER_CONFIG] = json.dumps(settings, indent=2) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(folder / name, content)
    _write_json(folder / SETTINGS_FILE, {**token_ids, **usage.generation})


def _write_weights(folder: epath.Path, model: Exported, shard_bytes: int, dtype: str) -> None:
    sizes = {name: model.weights[name].size * jnp.dtype(dtype).itemsize for name in model.names}
    shards: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if filled and filled + size > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size

    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}" if len(shards) > 1 else "model"
        tensors = {model.names[name].name: model.tensor(name) for name in shard}
        homes |= dict.fromkeys(tensors, f"{file}.safetensors")
        _write_tensors(folder / f"{file}.safetensors", tensors, dtype)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_tensors(path: epath.Path, tensors: Mapping[str, np.ndarray], dtype: str) -> None:
    cast = {name: np.ascontiguousarray(x, jnp.dtype(dtype)) for name, x in tensors.items()}
    write_atomically(path, safetensors.numpy.save(cast, metadata={"format": "pt"}))


def _write_json(path: epath.Path, values: object) -> None:
    write_atomically(path, json.dumps(values, indent=2) + "\n")
