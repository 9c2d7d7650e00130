"""Puts events in order by their times, which are numbers or dates."""

import contextlib
import datetime
import functools
import math
import re
import reprlib
from array import array

import dateutil.parser
import numpy as np

from tpuframe.data.records.record import BadRecord
from tpuframe.errors import DataError
from tpuframe.tasks.recsys.values import as_number

_DAY_FIRST, _MONTH_FIRST = 0, 1
# A date whose first two numbers are the day and the month, in either order.
_DAY_AND_MONTH = re.compile(r"(?:^|(?<![\d:./-])(?=\d\d?[-/.]))(\d\d?)[-/., ]+(\d\d?)[-/., ]+\d\d")
_YEAR_FIRST = re.compile(r"\b\d{4}[-/. ](\d\d?)[-/. ]\d\d?(?![\d:])")
# As in 24-03-01, where the year may be the first number or the last.
_THREE_PAIRS = re.compile(r"(\d\d)[-/.](\d\d)[-/.](\d\d)(?!\d)")
# dateutil takes what a date leaves out from this one, so its year shows that a date has none.
_NO_YEAR = datetime.datetime(4, 1, 1)
# The digits that a recent time has, when it is counted from 1970 in each unit.
_EPOCH_DIGITS = {
    "seconds": (9, 10),
    "milliseconds": (12, 13),
    "microseconds": (15, 16),
    "nanoseconds": (18, 19),
}
_DIGITS_ONLY_FORMATS = ("%d%m%Y", "%m%d%Y")
_REMEDY = "set data.time_format, as in '%d/%m/%Y %H:%M'"


class Times:
    """Collects the time of each event, and then sorts the events.

    A date such as 01/02/2024 may start with the day or with the month. Both readings are kept until
    another date of the log, such as 13/02/2024, rules one of them out.
    """

    def __init__(self, field: str, time_format: str | None) -> None:
        self._field, self._format = field, time_format
        # Each event's time by each reading: seconds since 1970 for a date, or the number itself.
        self._readings = array("d"), array("d")
        # What a float64 loses of a whole number, such as a count of nanoseconds since 1970.
        self._remainders = array("f")
        self._possible_readings = [_DAY_FIRST, _MONTH_FIRST]
        self._two_digit_dates: set[tuple[int, ...]] = set()
        self._are_dates: bool | None = None
        self._first_event = self._first_ambiguous = ""

    def add(self, value: object, where: str) -> None:
        number = None if self._format else as_number(value)
        is_date = not (isinstance(number, int | float) and abs(number) < 2**100)
        readings = self._read_date(value) if is_date else (float(number),) * 2  # type: ignore[arg-type]
        if self._are_dates not in (None, is_date):
            raise BadRecord(f"{self._field!r} mixes numbers and dates; use one kind")
        possible = [way for way in self._possible_readings if not math.isnan(readings[way])]
        if not possible:
            raise BadRecord(f"{self._field!r} mixes dates with the day first and the month first")
        self._first_event = self._first_event or f"{where}: {value!r}"
        if readings[_DAY_FIRST] != readings[_MONTH_FIRST] and not self._first_ambiguous:
            self._first_ambiguous = f"{where}: {value!r}"
        self._are_dates, self._possible_readings = is_date, possible
        self._readings[_DAY_FIRST].append(readings[_DAY_FIRST])
        self._readings[_MONTH_FIRST].append(readings[_MONTH_FIRST])
        self._remainders.append(number - int(readings[0]) if type(number) is int else 0)

    def order_within(self, users: np.ndarray) -> np.ndarray:
        """The indices [events] that sort events by user [events], then by time. Ties stay put."""

        def order_by(times: "np.ndarray | array[float]") -> np.ndarray:
            return np.lexsort((np.asarray(self._remainders), np.asarray(times), users))

        ways = self._possible_readings if self._first_ambiguous else [_DAY_FIRST]
        order, *others = (order_by(self._readings[way]) for way in ways)
        if not all(np.array_equal(order, other) for other in others):
            message = f"{self._first_ambiguous} may start with the day or the month; {_REMEDY}"
            raise DataError(message)
        self._refuse_two_digit_year_first()
        if not self._are_dates:
            numbers = np.asarray(self._readings[0])
            self._refuse_mixed_units(numbers)
            for time_format, dates in _as_dates_without_separators(numbers).items():
                if not np.array_equal(order, order_by(dates)):
                    raise DataError(
                        f"{self._first_event} and all other times look like dates with the year "
                        f"last, which do not sort as numbers; set data.time_format='{time_format}' "
                        "if they are, or another format that fits"
                    )
        return order

    def _refuse_two_digit_year_first(self) -> None:
        """dateutil reads 24-03-01 as a day of 2001. A log's years vary less than its days do."""
        if not self._two_digit_dates:
            return
        first, middle, last = np.array(list(self._two_digit_dates)).T
        if (
            middle.max() <= 12
            and 1 <= last.min() <= last.max() <= 31
            and np.ptp(last) > np.ptp(first)
        ):
            raise DataError(f"{self._first_event} may start or end with the year; {_REMEDY}")

    def _refuse_mixed_units(self, numbers: np.ndarray) -> None:
        examples = {}
        unexplained = numbers >= 1e8
        for unit, (fewest, most) in _EPOCH_DIGITS.items():
            in_unit = (numbers >= 10.0 ** (fewest - 1)) & (numbers < 10.0**most)
            unexplained &= ~in_unit
            if in_unit.any():
                examples[unit] = numbers[in_unit.argmax()]
        # A counter that only happens to span two of the ranges also has values between them.
        if len(examples) > 1 and not unexplained.any():
            units = " and ".join(f"{unit} ({number:.0f})" for unit, number in examples.items())
            raise DataError(f"{self._field!r} mixes {units} since 1970; convert all to one unit")

    def _read_date(self, value: object) -> tuple[float, float]:
        """Seconds since 1970 with the day first and with the month first; NaN if impossible."""
        text = str(value).strip()
        if self._format and not isinstance(value, datetime.date):
            if self._format in _DIGITS_ONLY_FORMATS and len(text) == 7:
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
            f"2024-01-31 08:30:00. For dates in another form, {_REMEDY}"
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


def _as_dates_without_separators(numbers: np.ndarray) -> dict[str, np.ndarray]:
    """For each format such as DDMMYYYY that fits all the numbers [events], those as YYYYMMDD."""
    first, second, year = numbers // 10**6, numbers // 10**4 % 100, numbers % 10**4
    has_year = (year >= 1900) & (year < 2100) & (year % 1 == 0)
    days_and_months = zip(_DIGITS_ONLY_FORMATS, [(first, second), (second, first)], strict=True)
    return {
        time_format: year * 10**4 + month * 100 + day
        for time_format, (day, month) in days_and_months
        if (has_year & (day >= 1) & (day <= 31) & (month >= 1) & (month <= 12)).all()
    }


def _since_1970(date: datetime.datetime) -> float:
    return date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp()
