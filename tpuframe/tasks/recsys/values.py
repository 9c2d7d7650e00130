"""Ids and numbers from a record's values: typed in JSON and Parquet, but text in CSV."""

import contextlib
import decimal
import json
import logging
import math
import re
import reprlib
from typing import Any

import numpy as np

from tpuframe.data.records.record import BadRecord
from tpuframe.embedding.hashing import key_text
from tpuframe.throttle import Throttle

logger = logging.getLogger(__name__)

_LARGEST_FLOAT = float(np.finfo(np.float32).max)
# Tools that allow missing values write whole numbers as 3.0.
_WHOLE_AS_FLOAT = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
_NULL_WORDS = {"", "nan", "na", "n/a", "null", "none", "\\n"}


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_missing(value: Any) -> bool:
    """Whether a number's place holds a null, or what tools write for one in a CSV file."""
    return value.strip().lower() in _NULL_WORDS if isinstance(value, str) else is_null(value)


def listed(value: Any) -> list[Any]:
    """A single value is a list of one, an empty cell is an empty list, and a cell may hold JSON."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple) else [value]
    text = value.strip()
    if text.startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
    return [value] if text else []


def as_number(value: Any) -> Any:
    """The number that a text spells. Any other value passes unchanged."""
    if not isinstance(value, str | decimal.Decimal):
        return value
    try:
        parsed = float(value)
    except ValueError:
        return value
    if not math.isfinite(parsed) or "_" in str(value):
        return value
    return int(value) if str(value).strip().lstrip("-").isdecimal() else parsed


def number(field: str, value: Any) -> float:
    value = as_number(value)
    if not (isinstance(value, int | float) and abs(value) <= _LARGEST_FLOAT):
        raise BadRecord(f"{field!r} holds {reprlib.repr(value)}, where a number is needed")
    return float(value)


def index(field: str, value: Any, limit: int, remedy: str) -> int:
    value = as_number(value)
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    if not is_whole or not 0 <= value < limit:
        wanted = f"an id from 0 to {limit - 1:,}"
        raise BadRecord(f"{field!r} holds {reprlib.repr(value)}, not {wanted}; {remedy}")
    return int(value)


def id_text(field: str, value: Any) -> str:
    """A raw key in the one spelling that every file format gives it."""
    if value is None or isinstance(value, list | tuple | dict):
        raise BadRecord(f"{field!r} holds {reprlib.repr(value)}, where text or a number is needed")
    return key_text(value)


def without_decimals(text: str) -> str:
    return whole[1] if "." in text and (whole := _WHOLE_AS_FLOAT.fullmatch(text)) else text


def warn_of_absent(path: str, fields: set[str]) -> None:
    if fields:
        names = ", ".join(map(repr, sorted(fields)))
        logger.warning("no record of %s has %s; check the spelling", path, names)


class Progress:
    """Plain lines, so that a long read shows in a log file too."""

    def __init__(self, verb: str) -> None:
        self._verb, self._count = verb, 0
        self._throttle = Throttle()

    def add(self, count: int) -> None:
        self._count += count
        if self._throttle.is_due():
            rate = self._throttle.per_second(self._count)
            logger.info(f"{self._verb} {self._count:,} records, {rate:,.0f} a second")
