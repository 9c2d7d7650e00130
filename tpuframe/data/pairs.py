"""Inputs and targets as training makes them, for jobs that run a model over a file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tpuframe.data.config import DataConfig
from tpuframe.data.features import PAIR_FIELDS, Field
from tpuframe.data.records.reader import Paths, read_fields
from tpuframe.data.records.record import Fields, Line
from tpuframe.data.templates import OPTIONAL, Template, names_in_records


class Pair(NamedTuple):
    #: All of the record's fields, as its file has them.
    own: dict[str, Any]
    #: The file and the line, for messages.
    where: str
    #: Without the prefix.
    input: str
    references: tuple[str, ...]


def fields_of(
    fields: Sequence[Field], templates: Mapping[str, Template], unnest: str | None = None
) -> Fields:
    """What to read from a file, so that the templates of these fields can be filled."""
    used = [name for field in fields for name in templates[field.name].fields]
    # A target's own column may list several references, unless another template reads it too.
    targets = [templates[field.name] for field in fields if field.role == "target"]
    listed = [x.only_field for x in targets if x.only_field]
    listed = [name for name in listed if sum(name in templates[f.name].fields for f in fields) == 1]
    optional = [name for x in used if x.endswith(OPTIONAL) for name in names_in_records(x)]
    wanted = Fields(
        tuple(dict.fromkeys(name for name in used if not name.endswith(OPTIONAL))),
        tuple(dict.fromkeys(optional)),
        listed=tuple(name for x in listed for name in names_in_records(x)),
        is_pair=bool(targets),
        unnest=unnest,
    )
    keys = [f"data.{name}_field" for name, _ in fields if hasattr(DataConfig, f"{name}_field")]
    if all(key in wanted.config_keys for key in keys):
        return wanted
    return replace(wanted, config_keys=" or ".join(keys))


def read_pairs(paths: Paths, config: DataConfig, *, targets: bool = False) -> Iterator[Pair]:
    """Streams every record. Each line of a text file is one, and is read as `input_of` does."""
    templates = _templates(config)
    wanted = [field for field in PAIR_FIELDS if targets or field.role == "input"]
    line_field = None if targets else "input"
    fields = replace(fields_of(wanted, templates), whole=True, line_field=line_field)
    for record in read_fields(paths, fields, replace(config, documents="line"), None, "eval"):
        is_line = isinstance(record, Line)
        text = input_of(record["input"], config) if is_line else templates["input"].render(record)
        references = templates["target"].render_each(record) if targets else ()
        yield Pair(record.own, record.where, text, references)


def input_of(text: str, config: DataConfig) -> str:
    """A bare text fills a template that needs one field. Otherwise it is the whole input."""
    template = _templates(config)["input"]
    fields = set(template.required or template.fields)
    return template.render({fields.pop(): text}) if len(fields) == 1 else text


def _templates(config: DataConfig) -> dict[str, Template]:
    return {name: config.template(name) for name, _ in PAIR_FIELDS}
