"""Inputs and targets as training makes them, for jobs that run a model over a file."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tpuframe.data.config import DataConfig
from tpuframe.data.features import PAIR_FIELDS, Field
from tpuframe.data.records.reader import Paths, read_fields
from tpuframe.data.records.record import BadRecord, Fields, Line, has_surrogates
from tpuframe.data.shortening import Surroundings
from tpuframe.data.templates import OPTIONAL, Template, names_in_records
from tpuframe.errors import DataError

_WHOLE_TEXT = Template.of_field("")


class Pair(NamedTuple):
    #: All of the record's fields, as its file has them.
    own: dict[str, Any]
    #: The file and the line, for messages.
    where: str
    #: Without the prefix.
    input: str
    references: tuple[str, ...]
    #: The input's text around `data.truncate_field`, if that applies to it.
    around: Surroundings | None = None


@dataclass(frozen=True)
class InMemory:
    """Inputs that come from Python instead of a file. Each is a text or a record."""

    inputs: Sequence[Any]
    #: One for each input, if the inputs are not records that hold their own.
    targets: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        if self.targets is not None and len(self.targets) != len(self.inputs):
            counts = f"{len(self.inputs)} inputs and {len(self.targets)} targets"
            raise DataError(f"there are {counts}; give one target for each input")


def fields_of(
    fields: Sequence[Field], templates: Mapping[str, Template], unnest: str | None = None
) -> Fields:
    """What to read from a file, so that the templates of these fields can be filled."""
    if kept := next((field for field in fields if field.role == "record"), None):
        wanted = fields_of([field for field in fields if field != kept], templates, unnest)
        target = fields_of([Field(kept.name, "target")], templates)
        extra = [x for x in (*target.required, *target.optional) if x not in wanted.required]
        as_lists = tuple(name for name in target.listed if name in extra)
        return replace(wanted, optional=(*wanted.optional, *extra), listed=as_lists, whole=True)
    used = [name for field in fields for name in templates[field.name].fields]
    # A target's own column may list several references, unless another template reads it too.
    targets = [templates[field.name] for field in fields if field.role in ("target", "texts")]
    listed = [x.only_field for x in targets if x.only_field]
    listed = [name for name in listed if sum(name in templates[f.name].fields for f in fields) == 1]
    optional = [name for x in used if x.endswith(OPTIONAL) for name in names_in_records(x)]
    templated = [name for name, _ in fields if not templates[name].is_bare_field]
    wanted = Fields(
        tuple(dict.fromkeys(name for name in used if not name.endswith(OPTIONAL))),
        tuple(dict.fromkeys(optional)),
        listed=tuple(name for x in listed for name in names_in_records(x)),
        is_pair=bool(targets),
        unnest=unnest,
        in_templates=tuple(x for name in templated for x in templates[name].required),
    )
    own_keys = [f"{name}_{'template' if name in templated else 'field'}" for name, _ in fields]
    keys = [f"data.{key}" for key in own_keys if hasattr(DataConfig, key)]
    if all(key in wanted.config_keys for key in keys):
        return wanted
    return replace(wanted, config_keys=" or ".join(keys))


def read_pairs(
    source: Paths | InMemory, config: DataConfig, *, targets: bool = False
) -> Iterator[Pair]:
    """Streams every record. Each line of a text file is one, and is read as `text_pair` does."""
    if isinstance(source, InMemory):
        yield from _given_pairs(source, config, targets)
        return
    templates = _templates(config)
    wanted = [field for field in PAIR_FIELDS if targets or field.role == "input"]
    line_field = None if targets else "input"
    fields = replace(fields_of(wanted, templates), whole=True, line_field=line_field)
    for record in read_fields(source, fields, replace(config, documents="line"), None, "eval"):
        if isinstance(record, Line):
            yield text_pair(record["input"], record.where, config)
        else:
            references = templates["target"].render_each(record) if targets else ()
            yield _pair(record.own, record.where, templates["input"], record, config, references)


def text_pair(text: str, where: str, config: DataConfig) -> Pair:
    """A bare text fills a template that needs one field. Otherwise it is the whole input."""
    template, values = _filled_by(text, config.template("input"))
    return _pair({"input": text}, where, template, values, config)


def _filled_by(text: str, template: Template) -> tuple[Template, dict[str, str]]:
    fields = set(template.required or template.fields)
    return (template, {fields.pop(): text}) if len(fields) == 1 else (_WHOLE_TEXT, {"": text})


def _pair(
    own: dict[str, Any],
    where: str,
    template: Template,
    values: Mapping[str, Any],
    config: DataConfig,
    references: tuple[str, ...] = (),
) -> Pair:
    field = template.spelling_of(config.truncate_field)
    around = Surroundings.of(field, template, values) if field else None
    return Pair(own, where, template.render(values), references, around)


def _given_pairs(given: InMemory, config: DataConfig, has_targets: bool) -> Iterator[Pair]:
    templates = _templates(config)
    wanted = {field.name: fields_of([field], templates) for field in PAIR_FIELDS}

    def read(name: str, value: Any, where: str) -> tuple[Template, Mapping[str, Any]]:
        if isinstance(value, str) and not has_surrogates(value):
            return _filled_by(value, templates[name])
        if not isinstance(value, Mapping):
            kind = "not valid Unicode" if isinstance(value, str) else reprlib.repr(value)
            raise DataError(f"{where} is {kind}; give a text, or a dict of fields")
        try:
            return templates[name], wanted[name].pick(value, where)
        except BadRecord as error:
            raise DataError(f"{where}: {error}") from None

    for index, value in enumerate(given.inputs):
        where, references = f"inputs[{index}]", tuple[str, ...]()
        if has_targets:
            if given.targets is not None:
                template, values = read("target", given.targets[index], f"targets[{index}]")
            elif isinstance(value, str):
                raise DataError(f"{where} is only a text, so it has no target; give the targets")
            else:
                template, values = read("target", value, where)
            references = template.render_each(values)
        yield _pair({}, where, *read("input", value, where), config, references)


def _templates(config: DataConfig) -> dict[str, Template]:
    return {name: config.template(name) for name, _ in PAIR_FIELDS}
