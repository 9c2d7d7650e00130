"""Inputs and targets as training makes them, for jobs that run a model over a file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tpuframe.data.config import DataConfig
from tpuframe.data.records.reader import Paths, read_fields
from tpuframe.data.records.record import Fields
from tpuframe.data.templates import Template
from tpuframe.data.tokenizers import Tokenizer


class Pair(NamedTuple):
    #: All of the record's fields, as its file has them.
    own: dict[str, Any]
    where: str
    #: Without the prefix.
    input: str
    references: tuple[str, ...]


def fields_of(templates: Sequence[Template]) -> Fields:
    """What to read for a document's template, or for an input's and a target's."""
    names = tuple(dict.fromkeys(name for template in templates for name in template.fields))
    if len(templates) == 1:
        return Fields(names)
    target = templates[1].only_field
    listed = (target,) if target and target not in templates[0].fields else ()
    return Fields(names, listed=listed, is_pair=True)


def read_pairs(paths: Paths, config: DataConfig, *, targets: bool = False) -> Iterator[Pair]:
    """Streams every record. Each line of a text file is one, and is read as `input_of` does."""
    templates = _templates(config)[: 1 + targets]
    fields = replace(fields_of(templates), whole=True, line_field=None if targets else "input")
    for record in read_fields(paths, fields, replace(config, documents="line"), None, "eval"):
        is_line = not all(field in record for field in fields.required)
        text = input_of(record["input"], config) if is_line else templates[0].render(record)
        references = templates[1].render_each(record) if targets else ()
        yield Pair(record.own, record.where, text, references)


def input_of(text: str, config: DataConfig) -> str:
    """A bare text fills a template of one field. Otherwise it is the whole input."""
    template = _templates(config)[0]
    return template.render({template.only_field: text}) if template.only_field else text


def input_head(tokenizer: Tokenizer, prefix: str) -> np.ndarray:
    """The ids before an input's text. `tokenizer.input_end` follows the text."""
    return np.array([*tokenizer.input_start, *tokenizer.encode(prefix, sentinels=True)], np.int32)


def _templates(config: DataConfig) -> tuple[Template, ...]:
    keys = (
        (config.input_template, config.input_field),
        (config.target_template, config.target_field),
    )
    return tuple(Template.parse(text) if text else Template.of_field(name) for text, name in keys)
