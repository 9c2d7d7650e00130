"""How a model's inputs are made from records, as a run's config or an export's file holds it."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tpuframe.config import PositiveInt, Section
from tpuframe.config.imports import is_import_path
from tpuframe.config.values import untyped
from tpuframe.data.config import DataConfig
from tpuframe.data.converter import find_objective
from tpuframe.data.features import are_documents
from tpuframe.data.templates import Template
from tpuframe.errors import ConfigError, UserError
from tpuframe.pretrained.saved_run import open_run
from tpuframe.pretrained.sources import places_of

FORMAT_FILE = "tpuframe_input_format.json"
FORMAT_VERSION = 1

INPUT_TEXT_KEYS = ("input_field", "input_template", "truncate_field")
TARGET_TEXT_KEYS = ("target_field", "target_template")
FORMAT_KEYS = ("prefix", *INPUT_TEXT_KEYS, *TARGET_TEXT_KEYS, "input_length", "target_length")
# These say how a file is read: whether a label is its number or its class's name, and where nested
# records lie. They hold for the commands, but not for further training on other files.
_STORED_KEYS = (*FORMAT_KEYS, "reader_version", "unnest")


@dataclasses.dataclass(frozen=True)
class InputFormat(Section):
    """What decides a model's answers, besides its weights, tokenizer and generation settings."""

    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Keys of the `data` section. One that is absent is unknown, as for a published model."""
    prefixes: tuple[str, ...] = ()
    """Those of a mixture whose sources differ in them. The user must then choose one."""
    trained_on_documents: bool = False
    """Whether it was last trained on running text, whose lengths say nothing about a task."""
    is_reranker: bool = False
    """Whether it was last trained as a monoT5, which nothing in its weights shows."""
    seed: int = 0
    mixed_precision: bool | None = None
    default_max_new_tokens: PositiveInt | None = None
    """The output limit that was written for transformers, if no setting asked for it."""

    @classmethod
    def of_config(cls, values: Mapping[str, Any]) -> Self:
        """From a config's nested values. Where all sources set a key alike, theirs is taken."""
        data = dict(values.get("data") or {})
        entries = data["train"] if isinstance(data.get("train"), list) else ()
        entries = [entry if isinstance(entry, Mapping) else {} for entry in entries] or [{}]
        prefixes = dict.fromkeys(
            str(_as_read(x, data, ("prefix",)).get("prefix", "")) for x in entries
        )
        data |= _shared_by_sources(entries, data)
        drop_stale_truncate_field(data)
        objective = str(data.get("objective", DataConfig.objective))
        return cls(
            _checked({key: data[key] for key in _STORED_KEYS if key in data}),
            tuple(prefixes) if len(prefixes) > 1 else (),
            not is_import_path(objective) and are_documents(find_objective(objective).fields),
            objective == "rerank",
            untyped(values.get("seed", 0)),
            untyped((values.get("tpu") or {}).get("mixed_precision")),
        )

    @property
    def config_values(self) -> dict[str, Any]:
        """As nested values of a config."""
        tpu = {} if self.mixed_precision is None else {"mixed_precision": self.mixed_precision}
        return {"data": dict(self.data), "seed": self.seed, "tpu": tpu}

    @property
    def data_config(self) -> DataConfig:
        return DataConfig.from_mapping(self.data | {"objective": "seq2seq"})

    def to_json(self) -> str:
        content = {"format_version": FORMAT_VERSION, **self.to_mapping()}
        return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def read_input_format(name: str) -> InputFormat:
    """That of any MODEL. It is empty for a model that tpuframe did not train."""
    if run := open_run(name):
        return InputFormat.of_config(run.values)
    for files in places_of(name):
        if (content := files.read_json(FORMAT_FILE)) is not None:
            return _parsed(content, f"{files.name}/{FORMAT_FILE}")
    return InputFormat()


def drop_stale_truncate_field(data: dict[str, Any]) -> None:
    """Unsets a `truncate_field` that was meant for another template than the one in `data`."""
    with contextlib.suppress(ValueError):  # The config's own check reports a bad template.
        text, field = data.get("input_template"), data.get("truncate_field")
        if field and not (text and Template.parse(str(text)).spelling_of(field)):
            data["truncate_field"] = None


def _parsed(content: dict[str, Any], file: str) -> InputFormat:
    version = content.pop("format_version", None)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"a newer tpuframe wrote {file}; upgrade to read it.")
    try:
        if version != FORMAT_VERSION:
            raise ConfigError([("format_version", f"expected {FORMAT_VERSION}, got {version!r}.")])
        found = InputFormat.from_mapping(content)
        return dataclasses.replace(found, data=_checked(found.data))
    except ConfigError as error:
        raise UserError(f"{file}: {error} Mend it, or export the model again.") from None


def _checked(data: Mapping[str, Any]) -> dict[str, Any]:
    """The values in their own types. Other keys are refused, since they could name code to run."""
    if unknown := [key for key in data if key not in _STORED_KEYS]:
        raise ConfigError([(f"data.{key}", "is no part of an input format.") for key in unknown])
    config = DataConfig.from_mapping({**data, "objective": "seq2seq"})
    return {key: getattr(config, key) for key in data}


def _shared_by_sources(
    entries: Sequence[Mapping[str, Any]], section: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings on which every entry of `data.train` agrees."""
    shared: dict[str, Any] = {}
    for keys in (("objective",), ("prefix",), ("unnest",), INPUT_TEXT_KEYS, TARGET_TEXT_KEYS):
        found = [_as_read(entry, section, keys) for entry in entries]
        if all(x == found[0] for x in found):
            shared |= found[0]
    return shared


def _as_read(
    entry: Mapping[str, Any], section: Mapping[str, Any], keys: tuple[str, ...]
) -> dict[str, Any]:
    """An entry's values of some related keys. Its own field replaces the section's template."""
    own = {key: entry[key] for key in keys if entry.get(key) is not None}
    found = {key: section[key] for key in keys if key in section}
    if keys[0] in own:
        found |= dict.fromkeys(keys[1:])
    return found | own
