"""Writes a folder that transformers loads."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath

from tpuframe.data.tokenizers import Tokenizer
from tpuframe.models.t5.config import T5Config
from tpuframe.models.t5.huggingface import config_json
from tpuframe.models.t5.huggingface.names import stored_names
from tpuframe.models.t5.huggingface.tokenizer_files import tokenizer_files
from tpuframe.storage import write_atomically
from tpuframe.training.weights import Arrays

SHARD_BYTES = 2 << 30


def write_model(
    folder: epath.Path,
    config: T5Config,
    weights: Arrays,
    tokenizer: Tokenizer,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """config.json comes last, so that a folder left half-written does not load."""
    config, weights = _in_a_published_form(config, weights)
    folder.mkdir(parents=True, exist_ok=True)
    _write_weights(folder, config, weights, shard_bytes)
    for name, content in tokenizer_files(tokenizer).items():
        write_atomically(folder / name, content)
    _write_json(folder / "generation_config.json", config_json.TOKEN_IDS)
    _write_json(folder / "config.json", config_json.to_json(config))


def _in_a_published_form(config: T5Config, weights: Arrays) -> tuple[T5Config, Arrays]:
    """transformers 4 knows a tied and scaled head, and one that is neither. Others become that."""
    if config.tie_embeddings == config.scale_decoder_outputs:
        return config, weights
    if config.tie_embeddings:
        head = weights["embedding.table"].T
    else:
        head = weights["lm_head"] * config.d_model**-0.5
    untied = dataclasses.replace(config, tie_embeddings=False, scale_decoder_outputs=False)
    return untied, weights | {"lm_head": head}


def _write_weights(folder: epath.Path, config: T5Config, weights: Arrays, shard_bytes: int) -> None:
    names = stored_names(config)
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
