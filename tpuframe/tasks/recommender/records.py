"""Checks a recommender's records, and holds them as arrays."""

import decimal
import itertools
import math
import reprlib
import unicodedata
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuframe.data import Record, read_records
from tpuframe.data.ragged import Ragged
from tpuframe.data.records.builtin import BUILTIN
from tpuframe.data.records.record import FIELD_KEYS, BadRecord, BadRecords
from tpuframe.embedding.entries import bag_denominators
from tpuframe.errors import DataError
from tpuframe.models.recommender.config import RecommenderConfig
from tpuframe.tasks.recommender.sections import (
    Names,
    RecommenderDataConfig,
    SparseFeatures,
    as_tuple,
)
from tpuframe.tasks.recommender.synthetic import read_clicks

# A larger id is more likely a raw key than a row number, so no size is inferred from it.
MOST_INFERRED_ROWS = 10_000_000
MOST_INFERRED_ITEMS = 1_000_000
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class TableColumn:
    """The bags of one table. Bag `example * num_features + feature` is `ids`' sequence there."""

    ids: Ragged
    weights: Ragged
    num_features: int

    def enqueue_inputs(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        bags = (examples[:, None] * self.num_features + np.arange(self.num_features)).ravel()
        ids = self.ids.take(bags)
        return (
            np.repeat(np.arange(len(bags)), ids.lengths),
            ids.values,
            self.weights.take(bags).values,
        )

    @property
    def most_ids_in_an_example(self) -> int:
        return int(np.diff(self.ids.offsets[:: self.num_features]).max())


@dataclass(frozen=True)
class Examples:
    labels: np.ndarray
    dense: np.ndarray
    tables: tuple[TableColumn, ...]

    def __len__(self) -> int:
        return len(self.labels)

    def fingerprint(self) -> str:
        sparse = ((t.ids.values, t.ids.offsets, t.weights.values) for t in self.tables)
        checksum = 0
        for values in itertools.chain((self.labels, self.dense), *sparse):
            checksum = zlib.crc32(values.ravel(), checksum)
        return f"{len(self):,} examples with checksum {checksum:08x}"


def read_examples(
    paths: Names,
    data: RecommenderDataConfig,
    model: RecommenderConfig,
    like: Examples | None = None,
) -> Examples:
    """Reads all records into memory. They must have as many dense values as those of `like`."""
    bad = BadRecords(data.skip_bad_records)
    tables = data.tables
    labels, dense = array("i"), array("f")
    columns = [(array("i"), array("f"), array("q")) for _ in tables]
    width = None if like is None else like.dense.shape[1]
    for record in _records(paths, data, bad):
        try:
            label = _label(data.label_field, record[data.label_field], model)
            values = [x for field in data.dense_fields for x in _dense(field, record[field])]
            if width not in (None, len(values)):
                raise BadRecord(f"it has {len(values)} dense values, but others have {width}")
            bags = [list(_bags(record, table)) for table in tables]
        except BadRecord as cause:
            bad.add(record.where, cause)
            continue
        width = len(values)
        labels.append(label)
        dense.extend(values)
        for (all_ids, all_weights, lengths), table_bags in zip(columns, bags, strict=True):
            for ids, weights in table_bags:
                all_ids.extend(ids)
                all_weights.extend(weights)
                lengths.append(len(ids))
    if not labels:
        raise DataError(f"there is no usable record in {', '.join(as_tuple(paths))}")
    return Examples(
        np.asarray(labels),
        np.asarray(dense).reshape(len(labels), width or 0),
        tuple(
            TableColumn(
                Ragged.from_lengths(np.asarray(ids), lengths),
                Ragged.from_lengths(np.asarray(weights), lengths),
                len(lengths) // len(labels),
            )
            for ids, weights, lengths in columns
        ),
    )


def _records(paths: Names, data: RecommenderDataConfig, bad: BadRecords) -> Iterator[Record]:
    fields = list(dict.fromkeys(data.all_fields))
    for name in as_tuple(paths):
        if name.startswith(BUILTIN):
            yield from read_clicks(name, fields)
    if files := [name for name in as_tuple(paths) if not name.startswith(BUILTIN)]:
        try:
            yield from read_records(files, fields, data.file_options(), as_text=False, bad=bad)
        except DataError as error:
            keys = "data.label_field, data.sparse_fields or data.dense_fields"
            raise DataError(str(error).replace(FIELD_KEYS, keys)) from None


def _label(field: str, value: Any, model: RecommenderConfig) -> int:
    if model.head == "next_item":
        limit = model.num_items or MOST_INFERRED_ITEMS
        return _index(field, value, limit, "number the items from 0, or set model.num_items")
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return int(value.strip().lower() == "true")
    if _as_number(value) not in (0, 1):
        raise BadRecord(f"{field!r} is {reprlib.repr(value)}, but a binary label is 0 or 1")
    return int(_as_number(value))


def _bags(record: Record, table: SparseFeatures) -> Iterator[tuple[list[int], list[float]]]:
    limit = table.vocabulary_size or MOST_INFERRED_ROWS
    remedy = "write several ids as [1, 2]; text ids need both a vocabulary_size and hashed: true"
    names = itertools.zip_longest(as_tuple(table.fields), as_tuple(table.weight_fields))
    for field, weight_field in names:
        values = _listed(record[field])
        if table.hashed:
            ids = [_hash(field, value) % limit for value in values]
        else:
            ids = [_index(field, value, limit, remedy) for value in values]
        if weight_field is None:
            yield ids, [1.0] * len(ids)
            continue
        weights = _numbers(weight_field, record[weight_field])
        if len(weights) != len(ids):
            raise BadRecord(f"{field!r} has {len(ids)} ids, but {weight_field!r} {len(weights)}")
        if ids and table.combiner != "sum" and _sum_to_zero(weights, table.combiner):
            raise BadRecord(f"{weight_field!r} sums to zero, so {table.combiner} is undefined")
        yield ids, weights


def _sum_to_zero(weights: list[float], combiner: str) -> bool:
    samples = np.zeros(len(weights), int)
    return bag_denominators(samples, np.array(weights, np.float32), combiner)[0] == 0


def _listed(value: Any) -> list[Any]:
    """A single value is a list of one, and an empty CSV cell is an empty list."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if isinstance(value, str) and not value.strip() else [value]


def _as_number(value: Any) -> Any:
    """Database exports often quote their numbers. Any other value passes unchanged."""
    if not isinstance(value, str | decimal.Decimal):
        return value
    try:
        number = float(value)
    except ValueError:
        return value
    return number if math.isfinite(number) and "_" not in str(value) else value


def _index(field: str, value: Any, limit: int, remedy: str) -> int:
    value = _as_number(value)
    # Tools that allow missing values write whole numbers as 3.0.
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    if not is_whole or not 0 <= value < limit:
        wanted = f"an id from 0 to {limit - 1:,}"
        raise BadRecord(f"{field!r} holds {reprlib.repr(value)}, not {wanted}; {remedy}")
    return int(value)


def _hash(field: str, value: Any) -> int:
    if value is None or isinstance(value, list | dict):
        raise BadRecord(f"{field!r} holds {reprlib.repr(value)}, where text or a number is needed")
    if isinstance(value, bytes):
        return zlib.crc32(value)
    is_whole = isinstance(value, float) and value.is_integer()
    text = unicodedata.normalize("NFC", str(int(value) if is_whole else value).strip())
    if text.startswith("[") and text.endswith("]"):
        raise BadRecord(f'{field!r} holds {reprlib.repr(text)}; write a list as JSON: ["a", "b"]')
    return zlib.crc32(text.encode(errors="replace"))


def _dense(field: str, value: Any) -> list[float]:
    if values := _numbers(field, value):
        return values
    raise BadRecord(f"{field!r} has no value")


def _numbers(field: str, value: Any) -> list[float]:
    values = [_as_number(each) for each in _listed(value)]
    for each in values:
        if not (isinstance(each, int | float) and abs(each) <= _LARGEST_FLOAT):
            raise BadRecord(f"{field!r} holds {reprlib.repr(each)}, where a number is needed")
    return [float(each) for each in values]
