"""A record, the fields asked of it, and what happens when it is bad."""

import contextlib
import functools
import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tpuframe.errors import DataError, suggestion

logger = logging.getLogger(__name__)

MAX_RECORD_SIZE = 32 << 20
MAX_NESTED_SIZE = 256 << 20
TOO_LONG = f"the record is over the limit of {MAX_RECORD_SIZE >> 20} MiB; split it into several"
_TEXT_FIELD_KEYS = "data.text_field, data.input_field or data.target_field"

_NAMED_SKIPS = 3
_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(dict[str, Any]):
    """Field values by name. `where` is the record's location, such as "a.csv, line 7"."""

    __slots__ = ("own", "where")
    #: All of the record's fields as its file has them, if it was read whole.
    own: dict[str, Any]

    def __init__(self, values: Iterable[tuple[str, Any]], where: str) -> None:
        super().__init__(values)
        self.where = where


class Line(Record):
    """A record that is a bare text, such as a line of a text file, and so has only one field."""

    __slots__ = ()


class TypedRow(dict[str, Any]):
    """The fields of a row of Parquet or Arrow, which remembers where its typed values are."""

    def __init__(
        self, values: Mapping[str, Any], batch: Any, index: int, renamed: Mapping[str, str] = {}
    ) -> None:
        super().__init__(values)
        #: A `pyarrow.RecordBatch`, and the row's index in it.
        self.batch, self.index = batch, index
        #: The batch's columns that have another name among these fields.
        self.renamed = renamed


class BadRecord(Exception):
    """What is wrong with one record. Whoever catches it knows the file and the line."""


class BadRecordError(DataError):
    """A bad record that stops the reading, although it could be skipped."""

    ADVICE = ". To pass over bad records, set data.skip_bad_records=true"


class BadRecords:
    """Stops at a bad record or, when `skip` is set, counts it and names the first few."""

    def __init__(self, skip: bool, *, quiet: bool = False) -> None:
        self.count = 0
        self.skip = skip
        self.quiet = quiet

    def add(self, where: str, cause: object) -> None:
        if not self.skip:
            raise BadRecordError(f"{where}: {cause}{BadRecordError.ADVICE}") from None
        self.count += 1
        if self.count <= _NAMED_SKIPS and not self.quiet:
            logger.warning("skipping %s: %s", where, cause)


@dataclass(frozen=True)
class Fields:
    """The fields to read, and whether their values are wanted as text."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    #: Every value is returned as a string. Otherwise numbers and lists keep their types.
    as_text: bool = True
    #: Values are returned exactly as the file has them: a CSV cell is text, and a null is allowed.
    raw: bool = False
    #: For jobs that write a result beside each record: `Record.own` holds all of its fields, and a
    #: blank line of a text file, or a table's row of empty cells, is a record too.
    whole: bool = False
    #: The fields that may hold a list of texts, such as several reference answers.
    listed: tuple[str, ...] = ()
    #: The records are input and target pairs, so a plain text file cannot supply them.
    is_pair: bool = False
    #: The field that receives a line of a plain text file. By default, the one required field.
    line_field: str | None = None
    #: The config keys that name these fields. The message for a missing field points to them.
    config_keys: str = _TEXT_FIELD_KEYS
    #: The dotted path of a nested list, each of whose items is a record. See `nesting`.
    unnest: str | None = None
    #: The fields that a template names, and so could make optional.
    in_templates: tuple[str, ...] = ()

    def of_line(self, text: str, where: str) -> Record:
        record = Line([(self.line_field or self.required[0], text)], where)
        if self.whole:
            record.own = dict(record)
        return record

    @property
    def fit_a_line(self) -> bool:
        return self.line_field is not None or (len(self.required) == 1 and not self.is_pair)

    @property
    def longest_object(self) -> int | None:
        """One JSON object may hold a whole data set, and then its items are the records."""
        return MAX_NESTED_SIZE if self.unnest else None

    def is_flat(self, names: Sequence[str]) -> bool:
        """Whether an object of these names is a record as it stands, although `unnest` is set.

        A model that was trained on nested records is often run on plain ones.
        """
        has_fields = all(first_step(field, names) for field in self.required)
        return self.whole and has_fields and not first_step(self.unnest or "", names)

    def locate(self, names: Sequence[str]) -> dict[str, int]:
        """Each field's column number among a header's names, ignoring case and spacing."""
        positions = {}
        for field in self.required + self.optional:
            if (position := _position(field, names)) is not None:
                positions[field] = position
            elif field in self.required:
                raise BadRecord(missing_field(field, names, self.config_keys))
        return positions

    def columns(self, names: Sequence[str]) -> list[str]:
        """Those of a table's columns that hold the fields, at any depth."""
        found, is_nested = [], bool(self.unnest) and not self.is_flat(names)
        if is_nested and not first_step(self.unnest or "", names):
            raise BadRecord(missing_field(self.unnest or "", names, "data.unnest"))
        wanted = self.required + self.optional
        if is_nested:
            wanted += (self.unnest or "", *(x.replace("parent_", "") for x in wanted))
        for field in wanted:
            if start := first_step(field, names):
                found.append(names[start[0]])
            elif field in self.required and not is_nested:
                raise BadRecord(missing_field(field, names, self.config_keys))
        return list(dict.fromkeys(found))

    def pick(self, values: Mapping[str, Any], where: str) -> Record:
        """The record that a JSON object or a row of named values holds."""
        record = Record((), where)
        for field in self.required:
            try:
                record[field] = self._value(field, _look_up(values, field, self.config_keys))
            except (_MissingField, _NoValue) as cause:
                if field not in self.in_templates:
                    raise
                remedy = f"If only some records have it, write {{{field}?}} in the template"
                raise BadRecord(f"{cause}. {remedy}") from None
        for field in self.optional:
            with contextlib.suppress(_MissingField):
                value = _look_up(values, field, self.config_keys)
                if value is not None and (self.raw or not _is_nan(value)):
                    record[field] = self._value(field, value)
        if self.whole:
            record.own = dict(values)
        return record

    def _value(self, field: str, value: Any) -> Any:
        if self.raw:
            return value
        if field in self.listed and isinstance(value, list | tuple):
            # A question with no answer, as in SQuAD 2.0, has the empty text for its answer.
            return tuple(self._single(field, item) for item in value) or ("",)
        return self._single(field, value)

    def _single(self, field: str, value: Any) -> Any:
        if value is None or _is_nan(value):
            raise _NoValue(f"{field!r} has no value")
        if not self.as_text:
            return value
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        if isinstance(value, str):
            if has_surrogates(value):
                raise BadRecord(f"{field!r} is not valid Unicode")
            return value
        if isinstance(value, Unlabelled):
            raise BadRecord(f"{field!r} is {value}, which names no class: the row has no label")
        if isinstance(value, list | tuple | Mapping):
            inner = next(iter(value), 0) if isinstance(value, Mapping) else 0
            raise BadRecord(
                f"{field!r} holds a {type(value).__name__}, where text is needed. Name a part of "
                f"it, as in {field}.{inner}"
            )
        return str(value).lower() if isinstance(value, bool) else str(value)


class Unlabelled(int):
    """A label that is none of its column's classes, as -1 is in a published test set."""


class _MissingField(BadRecord):
    """A record lacks a field, which is an error unless the field is optional."""


class _NoValue(BadRecord):
    """A record has a field, but it is null."""


def _is_nan(value: Any) -> bool:
    """pandas writes a missing text as NaN."""
    return isinstance(value, float) and math.isnan(value)


def _position(field: str, names: Sequence[str]) -> int | None:
    matches = [i for i, name in enumerate(names) if name == field]
    matches = matches or [i for i, x in enumerate(names) if plain_name(x) == plain_name(field)]
    if len(matches) > 1:
        raise BadRecord(f"{len(matches)} fields could be {field!r}; rename all but one")
    return matches[0] if matches else None


def first_step(path: str, names: Sequence[str]) -> tuple[int, str] | None:
    """The name that is the longest beginning of a dotted path, and the rest of the path."""
    head = path
    while (position := _position(head, names)) is None:
        head, dot, _ = head.rpartition(".")
        if not dot:
            return None
    return position, path[len(head) + 1 :]


def _look_up(value: Any, path: str, config_keys: str, above: str = "") -> Any:
    """Follows a dotted path into nested objects. `above` is the part already followed.

    In a list, a number picks one item, counting from the end if it is negative. A name picks that
    field from every item.
    """
    if isinstance(value, Mapping):
        if path in value:
            return value[path]
        keys = list(value)
        names = [str(key) for key in keys]
        if (step := first_step(path, names)) is None:
            raise _MissingField(
                missing_field(above + path, [above + name for name in names], config_keys)
            )
        head, inner, rest = names[step[0]], value[keys[step[0]]], step[1]
    else:
        head, _, rest = path.partition(".")
        is_index = head.removeprefix("-").isdecimal() and len(head) < 10
        if isinstance(value, list | tuple) and not is_index:
            return [_look_up(item, path, config_keys, above) for item in value]
        # A tf.train.Example does not tell one value from a list of one.
        items = value if isinstance(value, list | tuple) else [value]
        if not is_index or not -len(items) <= int(head) < len(items):
            raise _MissingField(
                f"there is no field {above + path!r}: {above[:-1]!r} has no such part"
            )
        inner = items[int(head)]
    if not rest or inner is None:
        return inner
    return _look_up(inner, rest, config_keys, f"{above}{head}.")


def has_surrogates(text: str) -> bool:
    """Whether a text holds code points that UTF-8 cannot carry."""
    return not text.isascii() and _SURROGATE.search(text) is not None


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """The form in which field names are compared: "Source Text" becomes "source_text"."""
    # TensorFlow Datasets writes the nested field answers.text as answers/text.
    return re.sub(r"[\s_-]+", "_", name.strip().casefold()).replace("/", ".")


def missing_field(field: str, names: Sequence[str], config_keys: str = _TEXT_FIELD_KEYS) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:12]) or "nothing"
    hint = suggestion(field, [name[:40] for name in names[:100]])
    if field == "text" and {"input", "target"} <= set(map(plain_name, names[:100])):
        hint += " To train on these pairs, set data.objective=seq2seq."
    if {"version", "data"} <= set(names[:100]) and "unnest" not in config_keys:
        hint = " To read SQuAD's layout, set data.unnest=data.paragraphs.qas."
    return f"there is no field {field!r}, only {shown}.{hint} Name yours with {config_keys}"
