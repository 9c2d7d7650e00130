"""Loads a trained model of any family from a run directory, a Hugging Face folder or the hub."""

import dataclasses
import functools
import os
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpuframe.errors import ConfigError, UserError
from tpuframe.hub import ModelFiles
from tpuframe.layers import Execution
from tpuframe.layers.lora import LoraConfig
from tpuframe.models.config import ModelConfig
from tpuframe.models.family import Pretrained, SpecName, report_guesses
from tpuframe.models.registry import DEFAULT_FAMILY, family_names, family_of, get_family
from tpuframe.parallel.mesh import one_device_mesh, with_standard_axes
from tpuframe.pretrained.generation_settings import SETTINGS_FILE
from tpuframe.pretrained.saved_run import Checkpoint, SavedRun, open_run
from tpuframe.pretrained.sentence_transformers import read_modules
from tpuframe.pretrained.sources import open_files, own_files
from tpuframe.pretrained.tensors import TranslatedFiles, read_config, refusal
from tpuframe.training.weights import ModelLayout, part_of_build

_DECODING_IDS = ("eos_token_id", "decoder_start_token_id")


def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    spec: SpecName = "auto",
    execution: Execution | None = None,
    *,
    mesh: Mesh | None = None,
    checkpoint: Checkpoint = "latest",
) -> Any:
    """The model of a hub name, a run, a T5X checkpoint or a Hugging Face folder, in float32.

    With a `mesh`, each weight goes straight to its shards. `checkpoint` chooses among a run's.
    """
    source = open_pretrained(os.fspath(name_or_folder), checkpoint)
    report_guesses(os.fspath(name_or_folder), source.config, source.guessed)
    options = source.config, spec, execution or Execution(), LoraConfig()
    build = functools.partial(family_of(source.config).build, *options)
    if (model := part_of_build(build, source.read, os.fspath(name_or_folder))) is not None:
        return model
    home = one_device_mesh(jax.local_devices()[0]) if mesh is None else with_standard_axes(mesh)
    layout = ModelLayout(build, home)
    with jax.set_mesh(home):
        weights = source.read(layout.shapes)
    if mesh is None:  # Tied to no device, so that the model works under any mesh.
        weights = {name: _uncommitted(weights.pop(name)) for name in list(weights)}
    return layout.merge(weights)


def _uncommitted(array: jax.Array) -> jax.Array:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = _uncommitted(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return jnp.asarray(np.asarray(array))


def open_pretrained(name: str, checkpoint: Checkpoint = "latest") -> Pretrained:
    """Reads a model's architecture. Its weights wait for `read`."""
    if not name.strip():
        raise UserError("the model's name is empty; give a run directory, a folder or a hub name.")
    if run := open_run(name, checkpoint):
        return from_run(run)
    if checkpoint != "latest":
        raise UserError(f"only a run directory has checkpoints to choose from, and {name} is none.")
    files = open_files(name)
    modules = read_modules(own) if (own := own_files(name)) else None
    source = _from_transformers(files)
    if modules is None:
        return source
    return source._replace(
        config=dataclasses.replace(source.config, embedder=modules.config),
        read=lambda targets: source.read(targets) | modules.read(targets),
    )


def from_run(run: SavedRun) -> Pretrained:
    if run.values.get("task", "t5") != "t5":
        raise UserError(f"{run.name} is a run of task {run.values['task']}, not of a text model.")
    try:
        stored = ModelConfig.from_mapping(run.values.get("model") or {})
        return Pretrained(stored.architecture_class.from_mapping(stored.shape), run.read)
    except ConfigError as error:
        raise UserError(f"{run.name}/config.yaml: model: {error}") from None


def _from_transformers(files: ModelFiles) -> Pretrained:
    values = read_config(files)
    if values is None and files.folder is not None:
        raise refusal(files, "it holds neither a run's run.json nor a config.json.")
    if values is None:
        raise refusal(files, "there is no such folder, and no config.json on the hub or cached.")
    kind = values.get("model_type") or _implied_type(values)
    # transformers generates with the ids of this file, which may list more that end an output.
    settings = files.read_json(SETTINGS_FILE) or {}
    values = values | {key: settings[key] for key in _DECODING_IDS if settings.get(key) is not None}
    known: list[str] = []
    for family in map(get_family, family_names()):
        if kind in family.model_types and family.from_transformers:
            found = family.from_transformers(files, values | {"model_type": kind})
            return (
                found._replace(guessed=files.guessed)
                if isinstance(files, TranslatedFiles)
                else found
            )
        known += family.model_types
    raise UserError(
        f"{files.name} has model_type {kind!r}, which is another architecture and cannot be "
        f"converted. Use a model of type {', '.join(known)}."
    )


def _implied_type(values: dict[str, Any]) -> str | None:
    """Some published configs name only a class, such as UMT5ForConditionalGeneration."""
    if match := re.search(r"(\w+?)(For|Encoder|Model|With)", str(values.get("architectures"))):
        return match[1].lower()
    return DEFAULT_FAMILY if "d_kv" in values else None
