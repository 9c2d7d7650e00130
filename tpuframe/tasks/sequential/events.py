"""An event log as each user's items in order of time, and its copy in a run directory."""

import dataclasses
import functools
import json
import re
import zlib
from collections.abc import Sequence
from typing import Self

import numpy as np
import pyarrow
from etils import epath

from tpuframe.data.ragged import Ragged, offsets_of
from tpuframe.tasks.recsys.files import Names
from tpuframe.tasks.sequential import catalogue
from tpuframe.tasks.sequential.event_files import EventDataConfig, read_columns
from tpuframe.tasks.sequential.times import Times

UNKNOWN = -1
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]*")


@dataclasses.dataclass(frozen=True)
class Events:
    """A log numbers users and items in the order of their ids' text. Later ids follow those."""

    users: list[str]
    items: list[str]
    histories: Ragged
    """Each user's items, by number, oldest first."""
    items_are_numbers: bool
    """The log held them as whole numbers, not as text."""
    times: Times
    learned: np.ndarray
    """bool [events]: those that the model had been trained on before this run began."""
    num_duplicates: int = 0
    """The events in the log's files that repeat a user, an item and a time."""

    @functools.cached_property
    def user_numbers(self) -> dict[str, int]:
        return {user: number for number, user in enumerate(self.users)}

    @functools.cached_property
    def item_numbers(self) -> dict[str, int]:
        return {item: number for number, item in enumerate(self.items)}

    def history(self, user: int) -> np.ndarray:
        return self.histories.values[slice(*self.histories.offsets[user : user + 2])]

    def item_id(self, number: int) -> str | int:
        return int(self.items[number]) if self.items_are_numbers else self.items[number]

    def numbers_of(self, items: Sequence[str]) -> np.ndarray:
        return np.array([self.item_numbers.get(item, UNKNOWN) for item in items], np.int32)

    def numbered_like(self, other: "Events") -> Self:
        """With the items of `other`. Those that it lacks become `UNKNOWN`."""
        numbers = other.numbers_of(self.items)[self.histories.values]
        return dataclasses.replace(
            self,
            items=other.items,
            histories=Ragged(numbers, self.histories.offsets),
            items_are_numbers=other.items_are_numbers,
        )

    def with_items(self, items: Sequence[str]) -> Self:
        """With those of `items` that it lacks, numbered after its own."""
        new = sorted(set(items).difference(self.items))
        are_numbers = self.items_are_numbers and all(map(_WHOLE_NUMBER.fullmatch, new))
        return dataclasses.replace(self, items=self.items + new, items_are_numbers=are_numbers)

    def without(self, is_dropped: np.ndarray) -> Self:
        """Without the events that bool [events] marks."""
        if not is_dropped.any():
            return self
        kept = np.flatnonzero(~is_dropped)
        offsets = offsets_of(~is_dropped)[self.histories.offsets]
        return dataclasses.replace(
            self,
            histories=Ragged(self.histories.values[kept], offsets),
            times=self.times.take(kept),
            learned=self.learned[kept],
        )

    def ties(self) -> np.ndarray:
        """bool [events]: whether an event has the time of its user's previous one."""
        is_tied = self.times.equal_to_previous()
        is_tied[self.histories.starts] = False
        return is_tied

    def duplicates(self) -> tuple[np.ndarray, np.ndarray]:
        """The events that repeat a user, an item and a time, and the first event like each."""
        is_tied = self.ties()
        tied = np.flatnonzero(is_tied | np.roll(is_tied, -1))
        keys = np.cumsum(~is_tied[tied]) * len(self.items) + self.histories.values[tied]
        order = np.argsort(keys, kind="stable")
        is_first = np.diff(keys[order], prepend=-1) != 0
        firsts = order[is_first][np.cumsum(is_first) - 1]
        return tied[order[~is_first]], tied[firsts[~is_first]]

    def held_out_counts(self, most: int) -> np.ndarray:
        """[users]: how many of each user's last `most` events to hold out.

        One that the model has already learned could only flatter it, so the count stops there.
        """
        counts, ends = np.zeros(len(self.users), np.int64), self.histories.offsets[1:]
        for before in range(most):
            may_follow = (counts == before) & (self.histories.lengths > before)
            counts[may_follow] += ~self.learned[ends[may_follow] - before - 1]
        return counts

    def is_trained_on(self, held_out_events: int) -> np.ndarray:
        """bool [events]: all but the held-out ones."""
        is_trained = np.ones(len(self.learned), bool)
        counts = self.held_out_counts(held_out_events)
        for before in range(held_out_events):
            is_trained[self.histories.offsets[1:][counts > before] - before - 1] = False
        return is_trained

    def fingerprint(self) -> str:
        checksum = zlib.crc32(json.dumps([self.users, self.items]).encode())
        for numbers in (self.histories.values, self.histories.offsets):
            checksum = zlib.crc32(numbers.data, checksum)
        return f"{len(self.histories.values):,} events with checksum {checksum:08x}"

    def save(self, run_dir: epath.Path) -> None:
        folder, times = run_dir / catalogue.FOLDER, self.times
        by_event = {
            "items": self.histories.values,
            "times": times.values,
            "month_first_times": times.other_values,
            "time_remainders": times.remainders,
            "learned": self.learned if self.learned.any() else None,
        }
        lists = {
            name: pyarrow.LargeListArray.from_arrays(self.histories.offsets, values)
            for name, values in by_event.items()
            if values is not None
        }
        notes = {"times_are_dates": times.are_dates, "readings": list(times.readings)}
        catalogue.write(folder, "users", {"user": self.users, **lists}, **notes)
        self.save_items(folder)

    def save_items(self, folder: epath.Path) -> None:
        are_numbers = self.items_are_numbers
        catalogue.write(folder, "items", {"item": self.items}, items_are_numbers=are_numbers)

    @classmethod
    def load(cls, run_dir: epath.Path) -> Self:
        folder = run_dir / catalogue.FOLDER
        (users, notes), (items, item_notes) = (
            catalogue.read(folder, x) for x in ("users", "items")
        )
        lists = {name: users[name].combine_chunks() for name in users.column_names[1:]}
        by_event = {name: x.values.to_numpy(zero_copy_only=False) for name, x in lists.items()}
        histories = Ragged(by_event["items"], lists["items"].offsets.to_numpy())
        times = Times.untimed(len(histories.values))
        if "times" in by_event:
            both = by_event["times"], by_event.get("month_first_times", by_event["times"])
            readings = dict(zip(notes["readings"], both, strict=False))
            times = Times(readings, by_event.get("time_remainders"), notes["times_are_dates"])
        return cls(
            users["user"].to_pylist(),
            items["item"].to_pylist(),
            histories,
            item_notes["items_are_numbers"],
            times,
            by_event.get("learned", np.zeros(len(histories.values), bool)),
        )


def read_events(paths: Names, data: EventDataConfig, split: str = "train") -> Events:
    """Events of one user at one time keep the order of the file."""
    users, items, times, are_numbers = read_columns(paths, data, split)
    order = times.order_within(users.codes, data.time_field)
    histories = Ragged.from_lengths(items.codes[order], np.bincount(users.codes))
    user_ids, item_ids = (
        ids.texts.to_numpy(zero_copy_only=False).tolist() for ids in (users, items)
    )
    times, learned = times.take(order), np.zeros(len(order), bool)
    del users, items, order  # They are half of the peak memory.
    events = Events(user_ids, item_ids, histories, are_numbers, times, learned)
    is_duplicate = np.zeros(len(learned), bool)
    is_duplicate[events.duplicates()[0]] = True
    events = dataclasses.replace(events, num_duplicates=int(is_duplicate.sum()))
    return events if data.keep_duplicates else events.without(is_duplicate)
