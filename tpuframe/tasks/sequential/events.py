"""An event log as each user's items in order of time, and its copy in a run directory."""

import dataclasses
import functools
import io
import json
import zlib
from array import array
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Self

import numpy as np
import pyarrow
import pyarrow.parquet
from etils import epath

from tpuframe.config import Problem
from tpuframe.data import Record
from tpuframe.data.ragged import Ragged
from tpuframe.data.records.reader import read_fields
from tpuframe.data.records.record import BadRecord, BadRecords, Fields
from tpuframe.errors import DataError, UserError
from tpuframe.storage import write_atomically
from tpuframe.tasks.recsys import values
from tpuframe.tasks.recsys.files import DataFiles, Names, as_tuple
from tpuframe.tasks.sequential.times import Times

FORMAT_VERSION = 1
FOLDER = "catalogue"
UNKNOWN = -1


@dataclasses.dataclass(frozen=True)
class EventDataConfig(DataFiles):
    """The `data` section of a sequential recommender's config."""

    user_field: str = "user"
    item_field: str = "item"
    time_field: str = "time"
    time_format: str | None = None
    """For `strptime`, where dates have an unusual or an ambiguous form."""

    @property
    def fields(self) -> list[str]:
        return [self.user_field, self.item_field, self.time_field]

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        if len(set(self.fields)) < 3:
            yield "item_field", "data.user_field, it and data.time_field must be three fields."


@dataclasses.dataclass(frozen=True)
class Events:
    """Users and items are numbered in the order of their ids' text, whatever the rows' order."""

    users: list[str]
    items: list[str]
    histories: Ragged
    """Each user's items, by number, oldest first."""
    items_are_numbers: bool
    """The log held them as whole numbers, not as text."""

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

    def numbered_like(self, other: "Events") -> "Events":
        """With the items of `other`. Those that it lacks become `UNKNOWN`."""
        numbers = other.numbers_of(self.items)[self.histories.values]
        histories = Ragged(numbers, self.histories.offsets)
        return Events(self.users, other.items, histories, other.items_are_numbers)

    def fingerprint(self) -> str:
        checksum = zlib.crc32(json.dumps([self.users, self.items]).encode())
        for numbers in (self.histories.values, self.histories.offsets):
            checksum = zlib.crc32(numbers.data, checksum)
        return f"{len(self.histories.values):,} events with checksum {checksum:08x}"

    def save(self, run_dir: epath.Path) -> None:
        lists = pyarrow.LargeListArray.from_arrays(self.histories.offsets, self.histories.values)
        (run_dir / FOLDER).mkdir(exist_ok=True)
        self._write(run_dir / FOLDER / "users.parquet", {"user": self.users, "items": lists})
        self.save_items(run_dir / FOLDER)

    def save_items(self, folder: epath.Path) -> None:
        self._write(folder / "items.parquet", {"item": self.items})

    @classmethod
    def load(cls, run_dir: epath.Path) -> Self:
        users, items = (_read(run_dir / FOLDER / f"{name}.parquet") for name in ("users", "items"))
        lists = users["items"].combine_chunks()
        return cls(
            users["user"].to_pylist(),
            items["item"].to_pylist(),
            Ragged(lists.values.to_numpy(), lists.offsets.to_numpy()),
            _notes(items)["items_are_numbers"],
        )

    def _write(self, path: epath.Path, columns: dict[str, Any]) -> None:
        notes = {"format_version": FORMAT_VERSION, "items_are_numbers": self.items_are_numbers}
        table, content = (
            pyarrow.table(columns, metadata={"tpuframe": json.dumps(notes)}),
            io.BytesIO(),
        )
        pyarrow.parquet.write_table(table, content, write_page_checksum=True)
        write_atomically(path, content.getvalue())


def _read(path: epath.Path) -> pyarrow.Table:
    try:
        content = pyarrow.BufferReader(path.read_bytes())
        table = pyarrow.parquet.ParquetFile(content, page_checksum_verification=True).read()
        version = _notes(table)["format_version"]
    except (FileNotFoundError, pyarrow.ArrowException, KeyError, TypeError) as error:
        remedy = "run the same `tpuframe train` again to rewrite it"
        raise UserError(f"{path} is missing or corrupt ({error}); {remedy}.") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; upgrade tpuframe to read it.")
    return table


def _notes(table: pyarrow.Table) -> dict[str, Any]:
    return json.loads(table.schema.metadata[b"tpuframe"])


def read_events(paths: Names, data: EventDataConfig, split: str = "train") -> Events:
    """Events of one user at one time keep the order of the file."""
    bad, progress = BadRecords(data.skip_bad_records), values.Progress("read")
    users: dict[str, int] = {}
    items: dict[str, int] = {}
    user_column, item_column = array("i"), array("i")
    times, are_numbers = Times(data.time_field, data.time_format), True
    for record in event_records(paths, data, data.fields, bad=bad, split=split):
        progress.add(1)
        try:
            user = read_id(data.user_field, record[data.user_field])
            item = read_id(data.item_field, record[data.item_field])
            times.add(record[data.time_field], record.where)
        except BadRecord as cause:
            bad.add(record.where, cause)
            continue
        are_numbers &= type(record[data.item_field]) is int
        user_column.append(users.setdefault(user, len(users)))
        item_column.append(items.setdefault(item, len(items)))
    if not users:
        raise DataError(f"there is no usable record in {', '.join(as_tuple(paths))}")
    (user_ids, owners), (item_ids, numbers) = _sort(users, user_column), _sort(items, item_column)
    order = times.order_within(owners)
    histories = Ragged.from_lengths(numbers[order], np.bincount(owners))
    return Events(user_ids, item_ids, histories, are_numbers)


def event_records(
    paths: Names,
    data: EventDataConfig,
    required: Sequence[str],
    *,
    optional: Sequence[str] = (),
    whole: bool = False,
    bad: BadRecords | None = None,
    split: str = "eval",
) -> Generator[Record, None, None]:
    """The log's records, with each value as the file has it."""
    keys = "data.user_field, data.item_field or data.time_field"
    fields = Fields(
        tuple(required), tuple(optional), as_text=False, raw=True, whole=whole, config_keys=keys
    )
    yield from read_fields(paths, fields, data.file_options(), bad, split)


def read_id(field: str, value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if values.is_null(value) or not (text := values.id_text(field, value)):
        raise BadRecord(f"{field!r} has no value")
    return values.without_decimals(text)


def _sort(numbers: dict[str, int], column: "array[int]") -> tuple[list[str], np.ndarray]:
    """The ids in order, and the column renumbered to match."""
    ids = sorted(numbers)
    return ids, np.argsort([numbers[text] for text in ids]).astype(np.int32)[np.asarray(column)]
