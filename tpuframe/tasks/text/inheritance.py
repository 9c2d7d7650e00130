"""What a run takes from its tokenizer and from the model that it starts from."""

import dataclasses
import logging
from typing import Any, TypeVar

from tpuframe.data import DataConfig
from tpuframe.data.features import are_documents
from tpuframe.pretrained.generation_settings import read_generation_settings
from tpuframe.pretrained.input_format import (
    INPUT_TEXT_KEYS,
    TARGET_TEXT_KEYS,
    InputFormat,
    read_input_format,
)
from tpuframe.pretrained.saved_run import open_run
from tpuframe.tasks.text.prompts import with_prefixes
from tpuframe.tasks.text.vocabulary import fit_to_tokenizer, run_tokenizer

logger = logging.getLogger(__name__)

_Config = TypeVar("_Config")


def with_input_format(config: _Config) -> _Config:
    """A `TextRunConfig` with its pretrained model's input format, for the keys that it leaves out.

    A student that has none takes its teacher's, since the teacher reads the same inputs. A resume
    takes them from the run itself, so that it goes on as it began.
    """
    own: Any = config
    data, name = own.data, own.model.pretrained
    if data.given_keys >= data.to_mapping().keys():  # It is written out in full, or resolved.
        return config
    taken, sources = {}, [x for x in (name, own.distill.teacher) if x]
    if sources and (keys := _inheritable_keys(data)):
        if run := own.resumed_run():
            section = run.values["data"] | {"train": None}  # Its sources keep their own keys.
            name, found = sources[0], InputFormat.of_config({"data": section})
        else:
            name, found = _first_format(sources)
        if not found.trained_on_documents:
            taken = {k: x for k, x in found.data.items() if k in keys and x != getattr(data, k)}
    if name and own.objective.trains_embedder:  # Its two prefixes go together.
        paired = with_prefixes(data, name, own.resumed_run() or open_run(name))
        taken.pop("prefix", None)
        both = {"prefix": paired.prefix, "document_prefix": paired.document_prefix}
        taken |= {k: x for k, x in both.items() if x != (getattr(data, k) or "")}
    if taken:
        listed = ", ".join(f"data.{key}={value!r}" for key, value in taken.items())
        logger.info("input format from %s: %s; set these keys to change it", name, listed)
    return dataclasses.replace(own, data=dataclasses.replace(data, **taken, inherit=()))


def _first_format(models: list[str]) -> tuple[str, InputFormat]:
    """The first of the models that was trained for a task, or else the last, and its format."""
    for name in models:
        found = read_input_format(name)
        if found.data and not found.trained_on_documents:
            break
    return name, found


def _inheritable_keys(data: DataConfig) -> set[str]:
    """Those that the objective uses and the config leaves open."""
    fields, given = data.converter().fields, data.given_keys - set(data.inherit)
    if are_documents(fields):
        return set()
    groups: list[tuple[str, ...]] = [("prefix",), ("input_length",), ("target_length",)]
    # A field or a template that is set replaces all that the model says of that text.
    texts = {"input": INPUT_TEXT_KEYS, "target": TARGET_TEXT_KEYS}
    groups += [texts[name] for name, _ in fields if name in texts]
    return {key for keys in groups if given.isdisjoint(keys[:2]) for key in keys} - given


def with_inherited(config: _Config) -> _Config:
    """A `TextRunConfig` whose model fits its tokenizer, with the model's generation settings.

    They are written into the run's config, where a resume and an export find them.
    """
    fitted: Any = config
    tokenizer = run_tokenizer(fitted)
    fitted = fit_to_tokenizer(fitted, tokenizer)
    if (name := fitted.model.pretrained) is None:
        return fitted
    if any(file.startswith("chat_template") for file in tokenizer.files):
        logger.warning(
            "%s has a chat template, which tpuframe does not apply; if the model expects it, "
            "write its markers into data.input_template",
            name,
        )
    if run := fitted.resumed_run() or open_run(name):
        settings = fitted.generate.from_mapping(run.values.get("generate", {})).to_mapping()
    else:
        settings = read_generation_settings(name)
        # A limit that an export wrote only for transformers' sake must not cut longer targets.
        if settings.get("max_new_tokens") == read_input_format(name).default_max_new_tokens:
            settings.pop("max_new_tokens", None)
    return dataclasses.replace(fitted, generate=fitted.generate.with_defaults(settings, name))
