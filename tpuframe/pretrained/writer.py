"""Writes a folder that transformers loads."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from etils import epath

from tpuframe.checkpoint.reader import Arrays
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.pretrained.reader import Stored
from tpuframe.pretrained.tokenizer_files import tokenizer_files
from tpuframe.storage import write_atomically

SHARD_BYTES = 2 << 30


class Exported(NamedTuple):
    """A model in the form that transformers has for it."""

    config_json: dict[str, Any]
    weights: Arrays
    names: dict[str, Stored]


def write_model(
    folder: epath.Path, model: Exported, tokenizer: Tokenizer, shard_bytes: int = SHARD_BYTES
) -> None:
    """config.json comes last, so that a folder left half-written does not load."""
    folder.mkdir(parents=True, exist_ok=True)
    _write_weights(folder, model, shard_bytes)
    for name, content in tokenizer_files(tokenizer).items():
        write_atomically(folder / name, content)
    token_ids = {key: x for key, x in model.config_json.items() if key.endswith("_token_id")}
    _write_json(folder / "generation_config.json", token_ids)
    _write_json(folder / "config.json", model.config_json)


def _write_weights(folder: epath.Path, model: Exported, shard_bytes: int) -> None:
    weights, names = model.weights, model.names
    shards: list[list[str]] = [[]]
    filled = 0
    for name in names:
        if filled and filled + weights[name].nbytes > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += weights[name].nbytes

    homes = {}
    for number, shard in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}" if len(shards) > 1 else "model"
        tensors = {}
        for name in shard:
            values, stored = np.asarray(weights[name]), names[name]
            tensors[stored.name] = np.ascontiguousarray(
                values.T if stored.is_transposed else values
            )
            homes[stored.name] = f"{file}.safetensors"
        content = safetensors.numpy.save(tensors, metadata={"format": "pt"})
        write_atomically(folder / f"{file}.safetensors", content)
    if len(shards) > 1:
        size = sum(weights[name].nbytes for name in names)
        index = {"metadata": {"total_size": size}, "weight_map": homes}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_json(path: epath.Path, values: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps(values, indent=2) + "\n")
