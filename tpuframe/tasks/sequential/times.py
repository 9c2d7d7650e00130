"""An event's time, from a number or a date."""

import contextlib
import datetime
import math
import re
import reprlib
from typing import Any, NamedTuple

from tpuframe.data.records.record import BadRecord
from tpuframe.tasks.recommender.values import as_number

_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)(?:[T ]+(\d\d?)(:.*?))?(?: ?UTC)?")


class Time(NamedTuple):
    value: float
    remainder: float
    """What `value` rounds away: a float cannot count nanoseconds since 1970."""
    is_date: bool


def read_time(field: str, value: Any, time_format: str | None) -> Time:
    """A date counts in seconds since 1970, and one with no zone is in UTC."""
    if time_format and not isinstance(value, datetime.date):
        try:
            value = datetime.datetime.strptime(str(value).strip(), time_format)
        except ValueError as error:
            raise BadRecord(f"{field!r} does not fit data.time_format: {error}") from None
    value = as_number(value)
    if type(value) is int and abs(value) < 2**100:
        return Time(float(value), value - int(float(value)), False)
    if type(value) is float and math.isfinite(value):
        return Time(value, 0, False)
    with contextlib.suppress(ValueError):
        date = datetime.datetime.fromisoformat(_as_iso(str(value).strip()))
        return Time(date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp(), 0, True)
    raise BadRecord(
        f"{field!r} holds {reprlib.repr(value)}, not a number or a date such as 2024-01-31 "
        "08:30:00. For dates in another form, set data.time_format, as in '%d/%m/%Y %H:%M'"
    )


def _as_iso(text: str) -> str:
    if not (match := _YEAR_FIRST.fullmatch(text)):
        return text
    year, _, month, day, hour, rest = match.groups()
    return f"{year}-{month:0>2}-{day:0>2}" + (f"T{hour:0>2}{rest}" if hour else "")
