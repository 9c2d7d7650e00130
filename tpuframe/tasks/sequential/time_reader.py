"""Reads the times of events, which are numbers or dates, one by one or a column at a time."""

import contextlib
import datetime
import functools
import math
import re
import reprlib
from array import array
from collections.abc import Callable

import dateutil.parser
import numpy as np
import pyarrow
import pyarrow.compute

from tpuframe.data.records.record import BadRecord
from tpuframe.errors import DataError
from tpuframe.tasks.recsys.values import as_number
from tpuframe.tasks.sequential.times import (
    DAY_FIRST,
    DIGITS_ONLY_FORMATS,
    FORMAT_REMEDY,
    MONTH_FIRST,
    Example,
    Times,
)

# A date whose first two numbers are the day and the month, in either order.
_DAY_AND_MONTH = re.compile(r"(?:^|(?<![\d:./-])(?=\d\d?[-/.]))(\d\d?)[-/., ]+(\d\d?)[-/., ]+\d\d")
_YEAR_FIRST = re.compile(r"\b\d{4}[-/. ](\d\d?)[-/. ]\d\d?(?![\d:])")
# As in 24-03-01, where the year may be the first number or the last.
_THREE_PAIRS = re.compile(r"(\d\d)[-/.](\d\d)[-/.](\d\d)(?!\d)")
# dateutil takes what a date leaves out from this one, so its year shows that a date has none.
_NO_YEAR = datetime.datetime(4, 1, 1)
# From here on, a float64 does not hold every whole number.
_INEXACT = 2**53
# What a column of text may hold that pyarrow parses as Python does: numbers, or ISO 8601.
_PARSED_TYPES = (
    pyarrow.int64(),
    pyarrow.float64(),
    *(pyarrow.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")),
)


class TimeReader:
    """Reads all the times of one log, which must be of one kind.

    A date such as 01/02/2024 may start with the day or with the month. Both readings are kept until
    another date of the log, such as 13/02/2024, rules one of them out.
    """

    def __init__(self, field: str, time_format: str | None) -> None:
        self._field, self._format = field, time_format
        self._possible_readings = [DAY_FIRST, MONTH_FIRST]
        self._two_digit_dates: set[tuple[int, ...]] = set()
        self._are_dates: bool | None = None
        self._first_event: Example | None = None
        self._first_ambiguous: Example | None = None

    def read(self, value: object, where: Callable[[], str]) -> tuple[float, float, float]:
        """The time with the day first, with the month first, and its remainder: see `Times`."""
        number = None if self._format else as_number(value)
        is_date = not (isinstance(number, int | float) and abs(number) < 2**100)
        readings = self._read_date(value) if is_date else (float(number),) * 2  # type: ignore[arg-type]
        self._note_kind(is_date, value, where)
        possible = [way for way in self._possible_readings if not math.isnan(readings[way])]
        if not possible:
            raise BadRecord(f"{self._field!r} mixes dates with the day first and the month first")
        self._possible_readings = possible
        if readings[DAY_FIRST] != readings[MONTH_FIRST] and not self._first_ambiguous:
            self._first_ambiguous = lambda: f"{where()}: {value!r}"
        remainder = number - int(readings[0]) if type(number) is int else 0
        return readings[DAY_FIRST], readings[MONTH_FIRST], remainder

    def collected(self, results: "array[float] | np.ndarray") -> Times:
        """The times whose results from `read` stand one after the other."""
        day_first, month_first, remainders = np.asarray(results).reshape(-1, 3).T
        is_ambiguous = self._first_ambiguous is not None
        return self._times(
            day_first.copy(), month_first.copy() if is_ambiguous else None, remainders
        )

    def read_column(self, column: pyarrow.Array, where: Callable[[int], str]) -> Times:
        """`where` finds a row in its file. A `BadRecord` does not say which row is bad."""
        parsed = column if self._format else _parsed(column)
        is_date = pyarrow.types.is_timestamp(parsed.type) or pyarrow.types.is_date(parsed.type)
        is_number = pyarrow.types.is_integer(parsed.type) or pyarrow.types.is_float64(parsed.type)
        if not (is_date or (is_number and not self._format)):
            return self._read_distinct(column, where)
        if is_date:
            microseconds = parsed.cast(pyarrow.timestamp("us"), safe=False).cast(pyarrow.int64())
            times = exact = microseconds.to_numpy() / 1e6
        else:
            exact = parsed.to_numpy()
            times = exact.astype(np.float64)
        remainders = None
        if not np.abs(times).max() < _INEXACT:
            if not pyarrow.types.is_integer(parsed.type) or np.abs(times).max() >= 2.0**63:
                return self._read_distinct(column, where)
            remainders = exact.astype(np.int64) - times.astype(np.int64)
        self._note_kind(is_date, column[:1].cast(pyarrow.string())[0].as_py(), lambda: where(0))
        return self._times(times, None, remainders)

    def refuse_two_digit_year_first(self) -> None:
        """dateutil reads 24-03-01 as a day of 2001. A log's years vary less than its days do."""
        if not (self._two_digit_dates and self._first_event):
            return
        first, middle, last = np.array(list(self._two_digit_dates)).T
        if (
            middle.max() <= 12
            and 1 <= last.min() <= last.max() <= 31
            and np.ptp(last) > np.ptp(first)
        ):
            raise DataError(
                f"{self._first_event()} may start or end with the year; {FORMAT_REMEDY}"
            )

    def _read_distinct(self, column: pyarrow.Array, where: Callable[[int], str]) -> Times:
        encoded = column.dictionary_encode()
        codes, results = encoded.indices.to_numpy(), array("d")

        def first_row_of(code: int) -> str:
            return where(int(np.argmax(codes == code)))

        for code, value in enumerate(encoded.dictionary.to_pylist()):
            results.extend(self.read(value, functools.partial(first_row_of, code)))
        return self.collected(results).take(codes)

    def _note_kind(self, is_date: bool, value: object, where: Callable[[], str]) -> None:
        if self._are_dates not in (None, is_date):
            raise BadRecord(f"{self._field!r} mixes numbers and dates; use one kind")
        self._are_dates = is_date
        if not self._first_event:
            self._first_event = lambda: f"{where()}: {value!r}"

    def _times(
        self, day_first: np.ndarray, month_first: np.ndarray | None, remainders: np.ndarray | None
    ) -> Times:
        both = day_first, day_first if month_first is None else month_first
        return Times(
            {way: both[way] for way in self._possible_readings},
            remainders.astype(np.float32) if remainders is not None and remainders.any() else None,
            self._are_dates,
            self._first_event,
            self._first_ambiguous,
        )

    def _read_date(self, value: object) -> tuple[float, float]:
        """Seconds since 1970 with the day first and with the month first; NaN if impossible."""
        text = str(value).strip()
        if self._format and not isinstance(value, datetime.date):
            if self._format in DIGITS_ONLY_FORMATS and len(text) == 7:
                text = f"0{text}"  # Stored as a number, it has lost its leading zero.
            try:
                return (_since_1970(datetime.datetime.strptime(text, self._format)),) * 2
            except ValueError as error:
                raise BadRecord(f"{self._field!r} does not fit data.time_format: {error}") from None
        # Most logs are in ISO 8601, which Python reads many times faster than dateutil does.
        with contextlib.suppress(ValueError):
            return (_since_1970(datetime.datetime.fromisoformat(text)),) * 2
        if pairs := _THREE_PAIRS.match(text):
            self._two_digit_dates.add(tuple(map(int, pairs.groups())))
        with contextlib.suppress(ValueError, ArithmeticError):
            return _both_readings(text)
        raise BadRecord(
            f"{self._field!r} holds {reprlib.repr(value)}, not a number or a date such as "
            f"2024-01-31 08:30:00. For dates in another form, {FORMAT_REMEDY}"
        )


@functools.lru_cache(maxsize=16384)
def _both_readings(text: str) -> tuple[float, float]:
    if len(text) > 100:
        raise ValueError("too long for a date")
    # dateutil would take GMT+1 for an hour behind, as POSIX does; logs mean an hour ahead.
    text = re.sub(r"(GMT|UTC)(?=[-+]\d)", "", text)
    date = dateutil.parser.parse(text, default=_NO_YEAR, tzinfos=_known_offset)
    if date.year == _NO_YEAR.year:
        raise ValueError("the date has no year")
    if (year_first := _YEAR_FIRST.match(text)) and int(year_first[1]) != date.month:
        raise ValueError("dateutil has swapped an impossible month with the day")
    if not (match := _DAY_AND_MONTH.search(text)):
        return (_since_1970(date),) * 2

    def reading(day: str, month: str) -> float:
        try:
            return _since_1970(date.replace(day=int(day), month=int(month)))
        except ValueError:
            return math.nan

    if {int(match[1]), int(match[2])} != {date.day, date.month}:
        raise ValueError("the date starts with a year of two digits")
    return reading(match[1], match[2]), reading(match[2], match[1])


def _known_offset(name: str | None, offset: int | None) -> int | None:
    """Refuses a zone that is only named, since names such as CST stand for several offsets."""
    if name and offset is None:
        raise BadRecord(f"the time zone {name} has no fixed meaning; write an offset, as in -0500")
    return offset


def _parsed(column: pyarrow.Array) -> pyarrow.Array:
    """A column of text as numbers or timestamps, if all of it is one or the other."""
    if column.type not in (pyarrow.string(), pyarrow.large_string()):
        return column
    trimmed = pyarrow.compute.ascii_trim_whitespace(column)
    for kind in _PARSED_TYPES:
        with contextlib.suppress(pyarrow.ArrowException):
            trimmed[:100].cast(kind)  # A cast that fails is slow, so try it on a few first.
            return trimmed.cast(kind)
    return column


def _since_1970(date: datetime.datetime) -> float:
    return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp()
