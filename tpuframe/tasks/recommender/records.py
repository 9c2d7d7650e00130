"""Checks a recommender's records, and turns them into examples."""

import dataclasses
import functools
import itertools
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tpuframe.data import Record
from tpuframe.data.records.builtin import BUILTIN
from tpuframe.data.records.reader import read_part
from tpuframe.data.records.record import BadRecord, BadRecords, Fields
from tpuframe.embedding.entries import bag_denominators
from tpuframe.embedding.hashing import hash_key
from tpuframe.models.recommender.config import RecommenderConfig
from tpuframe.tasks.recommender import values
from tpuframe.tasks.recommender.examples import Examples
from tpuframe.tasks.recommender.files import as_tuple
from tpuframe.tasks.recommender.sections import RecommenderDataConfig, SparseFeatures
from tpuframe.tasks.recommender.synthetic import read_clicks

# A larger id is more likely a raw key than a row number, so no size is inferred from it.
MOST_INFERRED_ROWS = 10_000_000
MOST_INFERRED_ITEMS = 1_000_000

Faults = dict[int, BadRecord]


@dataclasses.dataclass(frozen=True)
class Sizes:
    """What the data decides of a model's shape."""

    table_rows: Mapping[str, int]
    dense_width: int
    num_outputs: int


class Encoder:
    """With `sizes`, the records must fit a trained model of those sizes."""

    def __init__(
        self,
        data: RecommenderDataConfig,
        model: RecommenderConfig,
        sizes: Sizes | None = None,
        *,
        with_labels: bool = True,
    ) -> None:
        self.data, self._model, self._sizes, self._with_labels = data, model, sizes, with_labels
        self.dense_width = None if sizes is None else sizes.dense_width
        """That of the first good record, which all others must share."""

    def records(self, part: Any, bad: BadRecords, whole: bool = False) -> Iterator[Record]:
        """Those of one result of `find_parts`."""
        data = self.data
        names = tuple(dict.fromkeys([data.label_field] * self._with_labels + data.feature_fields))
        if isinstance(part, str) and part.startswith(BUILTIN):
            yield from read_clicks(part, names)
            return
        # JSON leaves a missing value out, but a table's header must still name every field.
        may_lack = data.allow_missing and getattr(part, "format", "jsonl") in ("jsonl", "tfrecord")
        optional = tuple(n for n in names if n != data.label_field) if may_lack else ()
        required = tuple(name for name in names if name not in optional)
        fields = Fields(required, optional, as_text=False, raw=data.reader_version > 1, whole=whole)
        never_seen = set(optional)
        with values.naming_keys("data.label_field, data.sparse_fields or data.dense_fields"):
            for record in read_part(part, fields, bad, data.file_options()):
                never_seen.difference_update(record)
                yield record
        values.warn_of_absent(getattr(part, "path", part), never_seen)

    def encode(self, records: Sequence[Record], bad: BadRecords) -> tuple[Examples, list[int]]:
        """The examples of the good records, and where those stand among all."""
        faults: Faults = {}
        column = functools.partial(_column, records, faults)
        labels = column(self.data.label_field, self._label) if self._with_labels else None
        dense = [column(field, self._dense) for field in self.data.dense_fields]
        bags, weights = [], []
        has_weights = any(table.weight_fields for table in self.data.tables)
        for table in self.data.tables:
            names = itertools.zip_longest(as_tuple(table.fields), as_tuple(table.weight_fields))
            for field, weight_field in names:
                bags.append(column(field, self._id_reader(table)))
                if weight_field is not None:
                    weights.append(column(weight_field, self._weights))
                    _check_weights(field, weight_field, table, bags[-1], weights[-1], faults)
                elif has_weights:
                    weights.append([[1.0] * len(ids) for ids in bags[-1]])
        for number, width in enumerate(_lengths(dense, len(records)).sum(1).tolist()):
            if self.dense_width is None and number not in faults:
                self.dense_width = width
            elif width != self.dense_width:
                message = f"it has {width} dense values, but others have {self.dense_width}"
                faults.setdefault(number, BadRecord(message))
        for number in sorted(faults):
            bad.add(records[number].where, faults[number])

        good = [number for number in range(len(records)) if number not in faults]
        numbers = _flatten(dense, good, np.float32).reshape(len(good), self.dense_width or 0)
        if self.data.dense_transform == "log":
            numbers = np.sign(numbers) * np.log1p(np.abs(numbers))
        examples = Examples(
            np.zeros(len(good), np.int32) if labels is None else _flatten([labels], good, np.int32),
            numbers,
            _lengths(bags, len(records))[good],
            _flatten(bags, good, np.int32),
            _flatten(weights, good, np.float32) if has_weights else None,
        )
        return examples, good

    def _label(self, field: str, value: Any) -> list[int]:
        if values.is_missing(value):
            raise BadRecord(f"{field!r} has no value")
        if self._model.head == "next_item" and self._sizes:
            remedy = "to rank more items, train with model.num_items"
            return [values.index(field, value, self._sizes.num_outputs, remedy)]
        if self._model.head == "next_item":
            limit = self._model.num_items or MOST_INFERRED_ITEMS
            remedy = "number the items from 0, or set model.num_items"
            return [values.index(field, value, limit, remedy)]
        if isinstance(value, str) and value.strip().lower() in ("true", "false"):
            return [int(value.strip().lower() == "true")]
        if (label := values.as_number(value)) not in (0, 1):
            raise BadRecord(f"{field!r} is {reprlib.repr(label)}, but a binary label is 0 or 1")
        return [int(label)]

    def _dense(self, field: str, value: Any) -> list[float]:
        return [
            math.nan if self._is_absent(field, each) else values.number(field, each)
            for each in self._listed(field, value) or [None]
        ]

    def _weights(self, field: str, value: Any) -> list[float]:
        each = self._listed(field, value)
        return [values.number(field, x) for x in each if not self._is_absent(field, x)]

    def _id_reader(self, table: SparseFeatures) -> Callable[[str, Any], list[int]]:
        limit = table.vocabulary_size or MOST_INFERRED_ROWS
        remedy = "write several ids as [1, 2]; text ids need a vocabulary_size and hashed: true"
        if self._sizes:
            limit = self._sizes.table_rows[table.table_name]
            remedy = "the model has no row for it. A table with hashed: true takes any id"

        def hashed(field: str, value: Any) -> list[int]:
            keys = self._listed(field, value)
            present = (k for k in keys if not (values.is_null(k) and self._is_absent(field, k)))
            return [hash_key(self._key(field, key)) % limit for key in present]

        def numbered(field: str, value: Any) -> list[int]:
            present = (x for x in self._listed(field, value) if not self._is_absent(field, x))
            return [values.index(field, each, limit, remedy) for each in present]

        return hashed if table.hashed else numbered

    def _key(self, field: str, value: Any) -> str | bytes:
        if isinstance(value, bytes):
            return value
        text = values.id_text(field, value)
        if text.startswith("[") and text.endswith("]"):
            raise _no_list(field, text)
        return values.without_decimals(text) if self.data.reader_version > 1 else text

    def _listed(self, field: str, value: Any) -> list[Any]:
        each = values.listed(value)
        is_text = isinstance(value, str) and value.strip()
        if self.data.reader_version == 1 and is_text and each != [value]:
            raise _no_list(field, value)  # That reader parses CSV's lists, so this is JSON's text.
        return each

    def _is_absent(self, field: str, value: Any) -> bool:
        if not values.is_missing(value):
            return False
        if self.data.allow_missing:
            return True
        raise BadRecord(f"{field!r} has no value; to allow that, set data.allow_missing=true")


def _no_list(field: str, text: str) -> BadRecord:
    return BadRecord(f'{field!r} holds {reprlib.repr(text)}; write a list as JSON: ["a", "b"]')


def _column(
    records: Sequence[Record], faults: Faults, field: str, read: Callable[[str, Any], list[Any]]
) -> list[list[Any]]:
    """A field of every record. Each distinct text is read once, which is most of CSV's speed."""
    column = []
    known: dict[str, list[Any]] = {}
    for number, record in enumerate(records):
        value = record.get(field)
        if type(value) is not str or (found := known.get(value)) is None:
            try:
                found = read(field, value)
                if type(value) is str:
                    known[value] = found
            except BadRecord as cause:
                faults.setdefault(number, cause)
                found = []
        column.append(found)
    return column


def _check_weights(
    field: str,
    weight_field: str,
    table: SparseFeatures,
    bags: list[list[int]],
    all_weights: list[list[float]],
    faults: Faults,
) -> None:
    for number, (ids, weights) in enumerate(zip(bags, all_weights, strict=True)):
        if len(weights) != len(ids):
            message = f"{field!r} has {len(ids)} ids, but {weight_field!r} {len(weights)}"
        elif ids and table.combiner != "sum" and _sum_to_zero(weights, table.combiner):
            message = f"{weight_field!r} sums to zero, so {table.combiner} is undefined"
        else:
            continue
        faults.setdefault(number, BadRecord(message))


def _sum_to_zero(weights: list[float], combiner: str) -> bool:
    samples = np.zeros(len(weights), int)
    return bag_denominators(samples, np.array(weights, np.float32), combiner)[0] == 0


def _lengths(columns: list[list[list[Any]]], count: int) -> np.ndarray:
    lengths = np.fromiter(map(len, itertools.chain.from_iterable(columns)), np.int32)
    return lengths.reshape(len(columns), count).T


def _flatten(columns: list[list[list[Any]]], rows: list[int], dtype: type) -> np.ndarray:
    by_row = list(zip(*columns, strict=True))
    cells = itertools.chain.from_iterable(by_row[row] for row in rows) if columns else ()
    return np.fromiter(itertools.chain.from_iterable(cells), dtype)
