"""The times of events, and the order that they give."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from tpuframe.errors import DataError

DAY_FIRST, MONTH_FIRST = 0, 1
DIGITS_ONLY_FORMATS = ("%d%m%Y", "%m%d%Y")
FORMAT_REMEDY = "set data.time_format, as in '%d/%m/%Y %H:%M'"
# The time of an event that was stored without one. It comes before all others.
UNTIMED = -np.inf
# The digits that a recent time has, when it is counted from 1970 in each unit.
_EPOCH_DIGITS = {
    "seconds": (9, 10),
    "milliseconds": (12, 13),
    "microseconds": (15, 16),
    "nanoseconds": (18, 19),
}

Example = Callable[[], str]
"""Gives a time with its file and line. Finding those may take a read, so only an error asks."""


@dataclasses.dataclass(frozen=True)
class Times:
    """A time for each event: the log's own number, or a date's seconds since 1970."""

    readings: dict[int, np.ndarray]
    """float64 [events] for `DAY_FIRST` and `MONTH_FIRST`, or for the one that the dates allow.

    Both are the same array, unless there are dates such as 01/02/2024."""
    remainders: np.ndarray | None = None
    """What a float64 loses of a whole number, such as a count of nanoseconds since 1970."""
    are_dates: bool | None = None
    """None if every time is `UNTIMED`."""
    first_event: Example | None = None
    first_ambiguous: Example | None = None

    @classmethod
    def untimed(cls, count: int) -> "Times":
        return cls(dict.fromkeys((DAY_FIRST, MONTH_FIRST), np.full(count, UNTIMED)))

    @classmethod
    def concatenate(cls, parts: Sequence["Times"]) -> "Times":
        kinds = {part.are_dates for part in parts} - {None}
        ways = [way for way in (DAY_FIRST, MONTH_FIRST) if all(way in x.readings for x in parts)]
        if len(kinds) > 1 or not ways:
            mixed = "numbers and dates" if ways else "dates with the day first and the month first"
            raise DataError(f"the earlier events and the new ones mix {mixed}; use one kind")
        is_ambiguous = any(x.readings[ways[0]] is not x.readings[ways[-1]] for x in parts)
        readings = {
            way: np.concatenate([part.readings[way] for part in parts])
            for way in (ways if is_ambiguous else ways[:1])
        }
        remainders = None
        if any(part.remainders is not None for part in parts):
            remainders = np.concatenate([part._remainders_or_zeros() for part in parts])
        return cls(
            {way: readings.get(way, readings[ways[0]]) for way in ways},
            remainders,
            next(iter(kinds), None),
            next((part.first_event for part in parts if part.first_event), None),
            next((part.first_ambiguous for part in parts if part.first_ambiguous), None),
        )

    @property
    def values(self) -> np.ndarray:
        """By the first reading. Once `order_within` has passed, any other gives the same order."""
        return next(iter(self.readings.values()))

    @property
    def other_values(self) -> np.ndarray | None:
        """By the second reading, if there is one and it differs."""
        *_, last = self.readings.values()
        return None if last is self.values else last

    def take(self, events: np.ndarray) -> "Times":
        first = self.values[events]
        readings = {
            way: first if x is self.values else x[events] for way, x in self.readings.items()
        }
        remainders = None if self.remainders is None else self.remainders[events]
        return dataclasses.replace(self, readings=readings, remainders=remainders)

    def equal_to_previous(self) -> np.ndarray:
        """bool [events]: whether an event has the time of the one before it."""
        equal = np.zeros(len(self.values), bool)
        equal[1:] = (self.values[1:] == self.values[:-1]) & (self.values[1:] != UNTIMED)
        if self.remainders is not None:
            equal[1:] &= self.remainders[1:] == self.remainders[:-1]
        return equal

    def order_within(self, users: np.ndarray, field: str) -> np.ndarray:
        """The indices [events] that sort events by user [events], then by time. Ties stay put."""
        order = self._order_by(self.values, users)
        if (other := self.other_values) is not None and not np.array_equal(
            order, self._order_by(other, users)
        ):
            example = _shown(self.first_ambiguous)
            raise DataError(f"{example} may start with the day or the month; {FORMAT_REMEDY}")
        if self.are_dates is False:
            _refuse_mixed_units(self.values, field)
            for time_format, dates in _as_dates_without_separators(self.values).items():
                if not np.array_equal(order, self._order_by(dates, users)):
                    raise DataError(
                        f"{_shown(self.first_event)} and all other times look like dates with the "
                        "year last, which do not sort as numbers; set "
                        f"data.time_format='{time_format}' if they are, or another format that fits"
                    )
        return order

    def _order_by(self, times: np.ndarray, users: np.ndarray) -> np.ndarray:
        by_time = np.lexsort((times,) if self.remainders is None else (self.remainders, times))
        # With an event's place in the low half of its key, NumPy's fast unstable sort will do.
        keys = users[by_time].astype(np.int64)
        keys <<= 32
        keys |= np.arange(len(keys), dtype=np.uint32)
        keys.sort()
        keys &= 2**32 - 1
        return by_time[keys]

    def _remainders_or_zeros(self) -> np.ndarray:
        zeros = np.zeros(len(self.values), np.float32)
        return zeros if self.remainders is None else self.remainders


def _shown(example: Example | None) -> str:
    return example() if example else "a time of the earlier run"


def _refuse_mixed_units(numbers: np.ndarray, field: str) -> None:
    if numbers.max() < max(1e11, 10 * numbers.min()):
        return  # No two units are in range.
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
        raise DataError(f"{field!r} mixes {units} since 1970; convert all to one unit")


def _as_dates_without_separators(numbers: np.ndarray) -> dict[str, np.ndarray]:
    """For each format such as DDMMYYYY that fits all the numbers [events], those as YYYYMMDD."""
    if numbers.min() < 10**6 or numbers.max() >= 32 * 10**6:
        return {}
    first, second, year = numbers // 10**6, numbers // 10**4 % 100, numbers % 10**4
    has_year = (year >= 1900) & (year < 2100) & (year % 1 == 0)
    days_and_months = zip(DIGITS_ONLY_FORMATS, [(first, second), (second, first)], strict=True)
    return {
        time_format: year * 10**4 + month * 100 + day
        for time_format, (day, month) in days_and_months
        if (has_year & (day >= 1) & (day <= 31) & (month >= 1) & (month <= 12)).all()
    }
