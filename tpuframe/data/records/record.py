"""A record, the fields asked of it, and what happens when it is bad."""

import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tpuframe.errors import DataError, suggestion

logger = logging.getLogger(__name__)

MAX_RECORD_SIZE = 32 << 20
TOO_LONG = f"the record is over the limit of {MAX_RECORD_SIZE >> 20} MiB; split it into several"
FIELD_KEYS = "data.text_field, data.input_field or data.target_field"

_NAMED_SKIPS = 3
_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(dict[str, Any]):
    """Field values by name. `where` says where they stand, such as "a.csv, line 7"."""

    __slots__ = ("where",)

    def __init__(self, values: Iterable[tuple[str, Any]], where: str) -> None:
        super().__init__(values)
        self.where = where


class BadRecord(Exception):
    """What is wrong with one record. Whoever catches it knows the file and the line."""


class BadRecords:
    """Stops at a bad record or, when `skip` is set, counts it and names the first few."""

    def __init__(self, skip: bool, *, quiet: bool = False) -> None:
        self.count = 0
        self.skip = skip
        self._quiet = quiet

    def add(self, where: str, cause: object) -> None:
        if not self.skip:
            raise DataError(
                f"{where}: {cause}. To pass over bad records, set data.skip_bad_records=true"
            ) from None
        self.count += 1
        if self.count <= _NAMED_SKIPS and not self._quiet:
            logger.warning("skipping %s: %s", where, cause)


@dataclass(frozen=True)
class Fields:
    """The fields to read, and whether their values are wanted as text."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    as_text: bool = True

    def locate(self, names: Sequence[str]) -> dict[str, int]:
        """Each field's position among a file's names, whatever their case and spacing."""
        plain = [plain_name(name) for name in names]
        positions = {}
        for field in self.required + self.optional:
            matches = [i for i, name in enumerate(names) if name == field]
            matches = matches or [i for i, name in enumerate(plain) if name == plain_name(field)]
            if len(matches) > 1:
                raise BadRecord(f"{len(matches)} fields could be {field!r}; rename all but one")
            if matches:
                positions[field] = matches[0]
            elif field in self.required:
                raise BadRecord(missing_field(field, names))
        return positions

    def pick(self, values: Mapping[str, Any], where: str) -> Record:
        """The record that a JSON object or a row of named values holds."""
        if self.optional or not all(field in values for field in self.required):
            names = list(values)
            found = self.locate([str(name) for name in names])
            values = {field: values[names[position]] for field, position in found.items()}
        present = [*self.required, *(f for f in self.optional if values.get(f) is not None)]
        return Record(((field, self._value(field, values[field])) for field in present), where)

    def _value(self, field: str, value: Any) -> Any:
        if value is None or (isinstance(value, float) and math.isnan(value)):
            raise BadRecord(f"{field!r} has no value")
        if not self.as_text:
            return value
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        if isinstance(value, str):
            if has_surrogates(value):
                raise BadRecord(f"{field!r} is not valid Unicode")
            return value
        if isinstance(value, list | tuple | Mapping):
            raise BadRecord(f"{field!r} holds a {type(value).__name__}, where text is needed")
        return str(value).lower() if isinstance(value, bool) else str(value)


def has_surrogates(text: str) -> bool:
    """Whether a text holds code points that UTF-8 cannot carry."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def missing_field(field: str, names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:12]) or "nothing"
    hint = suggestion(field, [name[:40] for name in names[:100]])
    if field == "text" and {"input", "target"} <= set(map(plain_name, names[:100])):
        hint += " To train on these pairs, set data.objective=seq2seq."
    return f"there is no field {field!r}, only {shown}.{hint} Name yours with {FIELD_KEYS}"
