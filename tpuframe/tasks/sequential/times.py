"""Puts events in order by their times, which are numbers or dates."""

import contextlib
import datetime
import functools
import math
import re
import reprlib
from array import array
from typing import Any

import numpy as np

from tpuframe.data.records.record import BadRecord
from tpuframe.errors import DataError
from tpuframe.tasks.recommender.values import as_number

_DAY_AND_CLOCK = re.compile(
    r"(?P<day>.{,20}?)(?:[T, ]+(?P<hour>\d\d?)(?P<rest>:[\d:.]+) ?(?P<half>[AP]M)?"
    r" ?(?:UTC|GMT|(?P<zone>Z|[-+][\d:]+))?)?",
    re.IGNORECASE,
)
_CLEAR_DAYS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_REMEDY = "set data.time_format, as in '%d/%m/%Y %H:%M'"


class Times:
    """A date such as 01/02/2024 is read both ways, until the whole log tells which is meant."""

    def __init__(self, field: str, time_format: str | None) -> None:
        self._field, self._format = field, time_format
        self._readings = array("d"), array("d")  # With the day first, and with the month first.
        self._remainders = array("f")  # A float cannot count nanoseconds since 1970.
        self._possible = [0, 1]
        self._are_dates: bool | None = None
        self._first_unclear = ""

    def add(self, value: Any, where: str) -> None:
        number = None if self._format else as_number(value)
        is_date = not (isinstance(number, int | float) and abs(number) < 2**100)
        readings = self._seconds(value) if is_date else (float(number),) * 2  # type: ignore[arg-type]
        if self._are_dates not in (None, is_date):
            raise BadRecord(f"{self._field!r} mixes numbers and dates; use one kind")
        if not (possible := [way for way in self._possible if not math.isnan(readings[way])]):
            raise BadRecord(f"{self._field!r} mixes dates with the day first and the month first")
        if readings[0] != readings[1] and not self._first_unclear:
            self._first_unclear = f"{where}: {value!r}"
        self._are_dates, self._possible = is_date, possible
        self._readings[0].append(readings[0])
        self._readings[1].append(readings[1])
        self._remainders.append(number - int(readings[0]) if type(number) is int else 0)

    def order_within(self, users: np.ndarray) -> np.ndarray:
        """The events by user and then by time. Ties keep their order."""
        orders = [
            np.lexsort((np.asarray(self._remainders), np.asarray(self._readings[way]), users))
            for way in (self._possible if self._first_unclear else [0])
        ]
        if not np.array_equal(orders[0], orders[-1]):
            raise DataError(f"{self._first_unclear} may start with the day or the month; {_REMEDY}")
        return orders[0]

    def _seconds(self, value: Any) -> tuple[float, float]:
        text = str(value).strip()
        if self._format and not isinstance(value, datetime.date):
            try:
                return (_since_1970(datetime.datetime.strptime(text, self._format)),) * 2
            except ValueError as error:
                raise BadRecord(f"{self._field!r} does not fit data.time_format: {error}") from None
        with contextlib.suppress(ValueError):
            return (_since_1970(datetime.datetime.fromisoformat(text)),) * 2
        with contextlib.suppress(ValueError):
            if match := _DAY_AND_CLOCK.fullmatch(text):
                (day_first, month_first), clock = _days(match["day"]), _clock(match)
                return day_first + clock, month_first + clock
        raise BadRecord(
            f"{self._field!r} holds {reprlib.repr(value)}, not a number or a date such as "
            f"2024-01-31 08:30:00. For dates in another form, {_REMEDY}"
        )


def _since_1970(date: datetime.datetime) -> float:
    return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp()


@functools.lru_cache(maxsize=16384)
def _days(text: str) -> tuple[float, float]:
    """The start of the day by each reading, or NaN where that reading is impossible."""
    words = re.sub(r"[-/., ]+", " ", text)

    def read(*formats: str) -> float:
        for each in formats:
            with contextlib.suppress(ValueError):
                return _since_1970(datetime.datetime.strptime(words, each))
        return math.nan

    readings = read(*_CLEAR_DAYS, "%d %m %Y"), read(*_CLEAR_DAYS, "%m %d %Y")
    if all(map(math.isnan, readings)):
        raise ValueError(text)
    return readings


def _clock(match: re.Match[str]) -> float:
    if not match["hour"]:
        return 0
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].upper() == "PM")
    text = f"1970-01-01T{hour:02}{match['rest']}{match['zone'] or ''}"
    return _since_1970(datetime.datetime.fromisoformat(text))
