"""The `data` section of a run's config."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from tpuframe.config import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Section,
)
from tpuframe.data.converter import FeatureConverter, find_objective
from tpuframe.data.templates import Template, names_in_records
from tpuframe.errors import ConfigError, suggestion

FileFormat = Literal["text", "jsonl", "csv", "tsv", "parquet", "array_record", "arrow", "tfrecord"]

_DELIMITER = r'tab|(?![a-z]{2,}$)[^"\r\n]+'
_TEMPLATE_KEYS = ("input_template", "target_template")


@dataclass(frozen=True)
class SourceConfig(Section):
    """One entry of a weighted list. A key left at None takes its value from the `data` section."""

    path: str | tuple[str, ...]
    weight: PositiveFloat = 1.0
    objective: str | None = None
    prefix: str | None = None
    text_field: str | None = None
    input_field: str | None = None
    target_field: str | None = None
    input_template: str | None = None
    target_template: str | None = None
    name: str | None = None
    split: str | None = None
    chosen_field: str | None = None
    rejected_field: str | None = None
    negative_field: str | None = None
    subset: str | None = None
    unnest: str | None = None
    truncate_field: str | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path

    def problems(self) -> Iterator[tuple[str, str]]:
        yield from _template_problems(self)
        yield from _objective_problems(self.objective)
        if self.name is not None and not re.fullmatch(r"[\w.-]+", self.name):
            yield "name", "becomes part of a metric's name, so use letters, digits, _, - and ."


DataSpec = str | tuple[str | SourceConfig, ...]


@dataclass(frozen=True)
class Source:
    """A source with every setting decided."""

    paths: tuple[str, ...]
    weight: float
    objective: str
    prefix: str
    #: How the text of each of the objective's fields is made from a record.
    templates: dict[str, Template]
    converter: FeatureConverter = field(compare=False)
    #: What to take from a folder that holds several splits, as SPLIT or SUBSET/SPLIT.
    split: str = "train"
    set_name: str | None = None
    unnest: str | None = None
    #: The field to shorten in an overlong input, if the input's template has it.
    truncate_field: str | None = None

    @property
    def name(self) -> str:
        more = f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else ""
        return self.paths[0] + more


@dataclass(frozen=True)
class DataConfig(Section):
    """Where the examples come from and how they become batches. docs/data.md has every key."""

    train: DataSpec | None = None
    eval: DataSpec | None = None
    objective: str = "span_corruption"
    tokenizer: str | None = None
    input_length: PositiveInt = 512
    target_length: PositiveInt | None = None
    text_field: str = "text"
    input_field: str = "input"
    target_field: str = "target"
    pack: bool = True
    prefix: str = ""
    noise_density: Fraction = 0.15
    mean_span_length: PositiveFloat = 3.0
    overlong: Literal["truncate", "error"] = "truncate"
    skip_bad_records: bool = False
    workers: NonNegativeInt = 0
    format: FileFormat | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    columns: tuple[str, ...] | None = None
    input_template: str | None = None
    target_template: str | None = None
    holdout: Fraction | None = None
    documents: Literal["line", "paragraph", "file"] = "line"
    added_tokens: tuple[str, ...] = ()
    repack: bool = True
    reader_version: Literal[1, 2] = 2
    chosen_field: str = "chosen"
    rejected_field: str = "rejected"
    sentinels: NonNegativeInt | None = None
    subset: str | None = None
    unnest: str | None = None
    size_exponent: NonNegativeFloat = 0.0
    truncate_field: str | None = None
    inherit: tuple[Literal["input_length", "target_length"], ...] = ()
    """The lengths whose values here give way to those that `model.pretrained` was trained with."""
    negative_field: str | None = None
    max_negatives: PositiveInt = 7
    document_prefix: str | None = None

    @property
    def has_eval(self) -> bool:
        return self.eval is not None or self.holdout is not None

    @property
    def packs_examples(self) -> bool:
        """An example that is a list of texts keeps its own row, and its texts are packed later."""
        return self.pack and not self.converter().texts_per_example

    @property
    def has_negatives(self) -> bool:
        entries = source_entries(self.train or "") + source_entries(self.eval or "")
        return bool(self.negative_field) or any(entry.negative_field for entry in entries)

    @property
    def eval_names(self) -> list[str]:
        spec = self.train if self.holdout and self.eval is None else self.eval
        return [entry.name for entry in source_entries(spec or "") if entry.name]

    def lengths(self) -> tuple[int, int]:
        """The input and target length of a row. Reads neither the data nor the tokenizer."""
        derived = (converter.default_target_length() for converter in self._converters())
        return self.input_length, self.target_length or max(derived)

    def sources(self, spec: DataSpec, split: str = "train") -> list[Source]:
        """The sources that a value of `train` or `eval` stands for."""
        return [self._source(entry, split) for entry in source_entries(spec)]

    def template(self, name: str, entry: SourceConfig | None = None) -> Template:
        """How the text of an objective's field is made from a record.

        The keys NAME_template and NAME_field decide, an entry's own before this section's. A field
        for which there are no such keys is read under its own name.
        """
        for section in (entry, self):
            if (text := getattr(section, f"{name}_template", None)) is not None:
                return Template.parse(text)
            if (path := getattr(section, f"{name}_field", None)) is not None:
                return Template.of_field(path)
        return Template.of_field(name)

    def converter(self) -> FeatureConverter:
        """The objective of the first source. Any others have its features and its loss."""
        return self.sources(self.train or "")[0].converter

    def problems(self) -> Iterator[tuple[str, str]]:
        yield from self._file_problems()
        problems = [*self._value_problems(), *_template_problems(self)]
        problems += _objective_problems(self.objective)
        yield from problems
        if not problems:
            yield from self._unused_templates()
            yield from self._truncation_problems()
            yield from self._mixture_problems()
            limits = self.lengths(), 1  # The loader checks that the tokenizer has a sentinel.
            found = (problem for x in self._converters() for problem in x.problems(*limits))
            yield from dict(sorted(found)).items()

    def _source(self, entry: SourceConfig, split: str) -> Source:
        def setting(key: str) -> Any:
            own = getattr(entry, key)
            return getattr(self, key) if own is None else own

        objective = setting("objective")
        converter = find_objective(objective)(self)
        return Source(
            paths=entry.paths,
            weight=entry.weight,
            objective=objective,
            prefix=setting("prefix"),
            templates={name: converter.template(name, entry) for name, _ in converter.fields},
            converter=converter,
            split="/".join(filter(None, (entry.subset, entry.split or split))),
            set_name=entry.name,
            truncate_field=setting("truncate_field"),
            unnest=setting("unnest"),
        )

    def all_sources(self) -> list[Source]:
        """Those of `train` and then those of `eval`."""
        return self.sources(self.train or "") + (self.sources(self.eval) if self.eval else [])

    def _converters(self) -> list[FeatureConverter]:
        return [part for source in self.all_sources() for part in source.converter.mixture()]

    def _mixture_problems(self) -> Iterator[tuple[str, str]]:
        first, *others = self.all_sources()
        for source in others:
            if not first.converter.mixes_with(source.converter):
                both = f"{first.objective} and {source.objective}"
                yield "objective", f"{both} have different batches or losses; use one of them"

    def _unused_templates(self) -> Iterator[tuple[str, str]]:
        used = {f"{name}_template" for source in self.all_sources() for name in source.templates}
        for key in _TEMPLATE_KEYS:
            if getattr(self, key) is not None and key not in used:
                name = key.removesuffix("_template")
                yield key, f"the objective reads no {name}; for pairs, set data.objective=seq2seq"

    def _truncation_problems(self) -> Iterator[tuple[str, str]]:
        sources = self.all_sources()
        for asked in dict.fromkeys(x.truncate_field for x in sources if x.truncate_field):
            templates = [
                source.templates[name]
                for source in sources
                for name, role in source.converter.fields
                if role == "input" and source.truncate_field == asked
            ]
            uses = [sum(asked in names_in_records(x) for x in t.fields) for t in templates]
            roles = {role for source in sources for _, role in source.converter.fields}
            if "text" in roles and not templates:
                yield "truncate_field", "does not apply to a query, which loses its end; unset it."
            elif not any(uses):
                known = [name for template in templates for name in template.fields]
                remedy = suggestion(asked, known) or " Set that too, or remove this key."
                yield "truncate_field", f"data.input_template has no {{{asked}}}.{remedy}"
            elif max(uses) > 1:
                yield "truncate_field", f"{{{asked}}} stands twice in the template; keep one"

    def _value_problems(self) -> Iterator[tuple[str, str]]:
        for key, spec in (("train", self.train), ("eval", self.eval)):
            if spec is not None and not all(entry.path for entry in source_entries(spec)):
                yield key, "is empty; give a file, a folder, a glob or builtin:NAME"
        for key, length in (("input", self.input_length), ("target", self.target_length)):
            if length == 1:
                yield f"{key}_length", "must be at least 2, for a token and the EOS after it"
        if len(set(self.eval_names)) < len(self.eval_names):
            yield "eval", "has two sets of one name; rename one"
        if self.holdout is not None and not 0 < self.holdout < 1:
            yield "holdout", "must lie between 0 and 1, both excluded"
        if not 0 < self.noise_density < 1:
            yield "noise_density", "must lie between 0 and 1, both excluded"
        if self.mean_span_length < 1:
            yield "mean_span_length", "must be at least 1"

    def _file_problems(self) -> Iterator[tuple[str, str]]:
        # A word such as "comma" is surely a name for a delimiter, and not the delimiter itself.
        if self.delimiter is not None and not re.fullmatch(_DELIMITER, self.delimiter):
            yield "delimiter", "must be the word tab, or characters such as , or :: but no quote"
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            yield "encoding", f"{self.encoding!r} is not a text encoding; try utf-8 or cp1252"


def _template_problems(section: DataConfig | SourceConfig) -> Iterator[tuple[str, str]]:
    for key in _TEMPLATE_KEYS:
        if (text := getattr(section, key)) is not None:
            try:
                Template.parse(text)
            except ValueError as error:
                yield key, str(error)


def _objective_problems(name: str | None) -> Iterator[tuple[str, str]]:
    try:
        if name is not None:
            find_objective(name)
    except ConfigError as error:
        yield from error.problems


def source_entries(spec: DataSpec) -> list[SourceConfig]:
    """A list of bare paths is one source. With any mapping in it, each entry is its own."""
    entries = (spec,) if isinstance(spec, str) else spec
    paths = tuple(entry for entry in entries if isinstance(entry, str))
    if len(paths) == len(entries):
        return [SourceConfig(spec if isinstance(spec, str) else paths)]
    return [SourceConfig(entry) if isinstance(entry, str) else entry for entry in entries]
