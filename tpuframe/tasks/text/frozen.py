"""The model that a run keeps frozen beside the one it trains: a teacher, or a reference.

It is part of the trainer's state, so it is sharded, planned and stored like any frozen weight. A
run directory holds it once, and resumes and evaluates without its source.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, TypeVar

from tpuframe.checkpoint.reader import Arrays, Targets
from tpuframe.data import Tokenizer
from tpuframe.data.tokenizers.loading import NoTokenizer
from tpuframe.errors import ConfigError, UserError
from tpuframe.models.config import ModelConfig
from tpuframe.models.family import Architecture, Pretrained
from tpuframe.models.loading import open_pretrained
from tpuframe.models.registry import family_name
from tpuframe.pretrained.saved_run import SavedRun
from tpuframe.tasks.text.task import FrozenModel
from tpuframe.tasks.text.vocabulary import own_tokenizer

if TYPE_CHECKING:
    from tpuframe.tasks.text.config import TextRunConfig

_Config = TypeVar("_Config", bound="TextRunConfig")


def frozen_model(config: TextRunConfig) -> FrozenModel | None:
    """None if there is none to hold. With LoRA, the reference is the model less its adapters."""
    has_teacher = config.distill.teacher is not None
    if not has_teacher and (config.lora.rank or not config.objective.needs_reference):
        return None
    run = config.trained_run() and _holder(config)
    stored = run.read_frozen if run else None
    if not has_teacher:
        return FrozenModel(read=stored)
    teacher = teacher_architecture(config) or _open_teacher(config).config
    return FrozenModel(teacher, stored or functools.partial(_read_teacher, config))


def teacher_architecture(config: TextRunConfig) -> Architecture | None:
    """None until `with_teacher` has read it."""
    if config.distill.teacher is None or not (values := config.distill.teacher_architecture):
        return None
    stored = ModelConfig.from_mapping({**values, "preset": None})
    return stored.architecture_class.from_mapping(stored.shape)


def with_teacher(config: _Config) -> _Config:
    """With the teacher's architecture written out. A new student takes its vocabulary size."""
    if config.distill.teacher is None:
        return config
    if run := _holder(config):
        values = run.values["distill"]["teacher_architecture"]
    else:
        found = _open_teacher(config).config
        values = {"family": family_name(found), **found.to_mapping()}
    if values.get("num_decoder_layers") == 0:
        raise ConfigError([("distill.teacher", "is only an encoder; give a model with a decoder.")])
    model = config.model
    if model.pretrained is None and "vocab_size" not in model.shape:
        model = dataclasses.replace(model, **{"vocab_size": values["vocab_size"]})
    distill = dataclasses.replace(config.distill, teacher_architecture=values)
    return dataclasses.replace(config, model=model, distill=distill)


def check_teachers_tokenizer(config: TextRunConfig, tokenizer: Tokenizer) -> None:
    """One id must mean the same to both models. A teacher that brings no tokenizer is trusted."""
    if (name := config.distill.teacher) is None or _holder(config):
        return
    try:
        is_same = own_tokenizer(name).fingerprint == tokenizer.fingerprint
    except NoTokenizer:
        is_same = tokenizer.vocab_size <= _open_teacher(config).config.vocab_size
    if not is_same:
        remedy = "choose a student with the teacher's tokenizer, or a new one with model.preset."
        if config.data.added_tokens:
            remedy = "train the teacher with the same data.added_tokens first."
        message = f"{name} has another tokenizer than the student; {remedy}"
        raise ConfigError([("distill.teacher", message)])


def _holder(config: TextRunConfig) -> SavedRun | None:
    """The saved run that holds this config's frozen model already."""
    if (run := config.trained_run() or config.resumed_run()) is None:
        return None
    teacher = run.values.get("distill", {}).get("teacher")
    is_same_objective = run.values.get("data", {}).get("objective") == config.data.objective
    return run if teacher == config.distill.teacher and (teacher or is_same_objective) else None


def _open_teacher(config: TextRunConfig) -> Pretrained:
    if not config.distill.teacher:
        choices = "a run directory, a folder or a hub name such as google/flan-t5-large"
        raise ConfigError([("distill.teacher", f"is not set; give {choices}.")])
    try:
        return open_pretrained(config.distill.teacher)
    except UserError as error:
        raise ConfigError([("distill.teacher", str(error))]) from None


def _read_teacher(config: TextRunConfig, targets: Targets) -> Arrays:
    return _open_teacher(config).read(targets)
