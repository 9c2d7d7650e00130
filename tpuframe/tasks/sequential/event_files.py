"""Reads the files of an event log into columns of users, items and times."""

import dataclasses
import itertools
import logging
from array import array
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow
import pyarrow.compute

from tpuframe.config import Problem
from tpuframe.data import Record
from tpuframe.data.records.column_batches import NeedsRecords, column_batches
from tpuframe.data.records.files import DataFile
from tpuframe.data.records.reader import find_parts, read_fields, read_part
from tpuframe.data.records.record import BadRecord, BadRecords, Fields
from tpuframe.errors import DataError
from tpuframe.tasks.recsys import values
from tpuframe.tasks.recsys.files import DataFiles, Names, as_tuple
from tpuframe.tasks.sequential.time_reader import TimeReader
from tpuframe.tasks.sequential.times import Times

logger = logging.getLogger(__name__)

# Above this many bytes, reading a file record by record takes long enough to say why.
_LARGE_FILE = 16 << 20
# An id that `read_id` may change or refuse: it is empty, padded, not ASCII, or ends as 3.0 does.
_UNUSUAL_ID = r"^$|^ | $|[^ -~]|\.0+$"


@dataclasses.dataclass(frozen=True)
class EventDataConfig(DataFiles):
    """The `data` section of a sequential recommender's config."""

    user_field: str = "user"
    item_field: str = "item"
    time_field: str = "time"
    time_format: str | None = None
    """For `strptime`, where dates have an unusual or an ambiguous form."""
    held_out_events: Literal[0, 1, 2] = 2
    """Each user's last events that are not trained on: with 2, an eval event and a test event."""
    keep_duplicates: bool = False
    """Whether an event counts again if its user, item and time all repeat."""
    item_vectors: Names | None = None
    """Files with the item field and `embedding`, as `tpuframe embed` writes them."""

    @property
    def fields(self) -> list[str]:
        return [self.user_field, self.item_field, self.time_field]

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        if len(set(self.fields)) < 3:
            yield "item_field", "data.user_field, it and data.time_field must be three fields."


class Ids(NamedTuple):
    """A column of ids."""

    texts: pyarrow.Array
    """Each id in its one spelling."""
    codes: np.ndarray
    """int32 [events]: where each event's id stands in `texts`."""

    @classmethod
    def sorted_union(cls, parts: Sequence["Ids"]) -> "Ids":
        """The columns joined, with each text once, and the texts in order."""
        encoded = pyarrow.concat_arrays([part.texts for part in parts]).dictionary_encode()
        order = pyarrow.compute.sort_indices(encoded.dictionary).to_numpy()
        places = np.empty(len(order), np.int32)
        places[order] = np.arange(len(order))
        ends = np.cumsum([len(part.texts) for part in parts])
        renumbered = np.split(places[encoded.indices.to_numpy()], ends[:-1])
        codes = [new[part.codes] for new, part in zip(renumbered, parts, strict=True)]
        return cls(encoded.dictionary.take(order), np.concatenate(codes))


class EventColumns(NamedTuple):
    """Events in the order of their files."""

    users: Ids
    items: Ids
    times: Times
    items_are_numbers: bool


def read_columns(paths: Names, data: EventDataConfig, split: str) -> EventColumns:
    """`split` is the part to take of a folder that has several."""
    bad, names = BadRecords(data.skip_bad_records), ", ".join(as_tuple(paths))
    times, blocks = TimeReader(data.time_field, data.time_format), []
    for file in find_parts(as_tuple(paths), data.file_options(), split):
        try:
            blocks += list(_read_by_columns(file, data, times))
        except (NeedsRecords, BadRecord, pyarrow.ArrowException) as cause:
            if isinstance(file, DataFile) and file.size > _LARGE_FILE:
                logger.info("%s is read record by record, which is slow: %s", file.path, cause)
            blocks += _read_by_records(file, data, times, bad)
    if bad.count:
        logger.warning("skipped %s bad records of %s", f"{bad.count:,}", names)
    if not blocks:
        raise DataError(f"there is no usable record in {names}")
    times.refuse_two_digit_year_first()
    return EventColumns(
        Ids.sorted_union([block.users for block in blocks]),
        Ids.sorted_union([block.items for block in blocks]),
        Times.concatenate([block.times for block in blocks]),
        all(block.items_are_numbers for block in blocks),
    )


def event_records(
    paths: Names,
    data: EventDataConfig,
    required: Sequence[str],
    *,
    optional: Sequence[str] = (),
    whole: bool = False,
    split: str = "eval",
) -> Generator[Record, None, None]:
    """The log's records, with each value as the file has it."""
    fields = _fields(required, optional, whole)
    yield from read_fields(paths, fields, data.file_options(), None, split)


def read_id(field: str, value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if values.is_null(value) or not (text := values.id_text(field, value)):
        raise BadRecord(f"{field!r} has no value")
    return values.without_decimals(text)


def _fields(required: Sequence[str], optional: Sequence[str] = (), whole: bool = False) -> Fields:
    keys = "data.user_field, data.item_field or data.time_field"
    return Fields(
        tuple(required), tuple(optional), as_text=False, raw=True, whole=whole, config_keys=keys
    )


def _read_by_columns(
    file: DataFile | str, data: EventDataConfig, times: TimeReader
) -> Iterator[EventColumns]:
    fields, options, rows_before = _fields(data.fields), data.file_options(), 0
    for columns in column_batches(file, fields, options):

        def where(row: int, rows_before: int = rows_before) -> str:
            records = read_part(file, fields, BadRecords(False), options)
            return next(itertools.islice(records, rows_before + row, None)).where

        users, items, column = map(_without_dictionary, columns)
        yield EventColumns(
            _ids(data.user_field, users),
            _ids(data.item_field, items),
            times.read_column(column, where),
            pyarrow.types.is_integer(items.type),
        )
        rows_before += len(column)


def _without_dictionary(column: pyarrow.Array) -> pyarrow.Array:
    """A categorical column may list values that no row has."""
    return column.dictionary_decode() if pyarrow.types.is_dictionary(column.type) else column


def _ids(field: str, column: pyarrow.Array) -> Ids:
    encoded = column.dictionary_encode()
    distinct, text = encoded.dictionary, pyarrow.large_string()
    if pyarrow.types.is_integer(distinct.type):
        texts = distinct.cast(text)
    elif distinct.type in (pyarrow.string(), text):
        unusual = pyarrow.compute.match_substring_regex(distinct, _UNUSUAL_ID)
        mended = [read_id(field, value) for value in distinct.filter(unusual).to_pylist()]
        texts = pyarrow.compute.replace_with_mask(
            distinct.cast(text), unusual, pyarrow.array(mended, text)
        )
    else:
        texts = pyarrow.array([read_id(field, value) for value in distinct.to_pylist()], text)
    return Ids(texts, encoded.indices.to_numpy())


def _read_by_records(
    file: DataFile | str, data: EventDataConfig, times: TimeReader, bad: BadRecords
) -> list[EventColumns]:
    users: dict[str, int] = {}
    items: dict[str, int] = {}
    user_codes, item_codes, readings = array("i"), array("i"), array("d")
    are_numbers, progress = True, values.Progress("read")
    for record in read_part(file, _fields(data.fields), bad, data.file_options()):
        progress.add(1)
        try:
            user = read_id(data.user_field, record[data.user_field])
            item = read_id(data.item_field, record[data.item_field])
            readings.extend(times.read(record[data.time_field], record.where.__str__))
        except BadRecord as cause:
            bad.add(record.where, cause)
            continue
        are_numbers &= type(record[data.item_field]) is int
        user_codes.append(users.setdefault(user, len(users)))
        item_codes.append(items.setdefault(item, len(items)))
    if not users:
        return []
    user_ids, item_ids = (
        Ids(pyarrow.array(list(texts), pyarrow.large_string()), np.asarray(codes))
        for texts, codes in ((users, user_codes), (items, item_codes))
    )
    return [EventColumns(user_ids, item_ids, times.collected(readings), are_numbers)]
