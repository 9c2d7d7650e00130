"""Checks a recommender's records, and turns them into examples."""

import functools
import itertools
import math
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tpuframe.data import Record
from tpuframe.data.ragged import Ragged
from tpuframe.data.records.builtin import BUILTIN
from tpuframe.data.records.reader import read_part
from tpuframe.data.records.record import BadRecord, BadRecords, Fields
from tpuframe.embedding.entries import bag_denominators
from tpuframe.embedding.hashing import hash_key
from tpuframe.models.recommender.config import RecommenderConfig
from tpuframe.tasks.recommender.columns import plain_hashes, plain_indices, plain_numbers
from tpuframe.tasks.recommender.examples import Examples
from tpuframe.tasks.recommender.sections import RecommenderDataConfig, SparseFeatures
from tpuframe.tasks.recommender.synthetic import read_clicks
from tpuframe.tasks.recommender.table_sizes import Sizes
from tpuframe.tasks.recsys import values
from tpuframe.tasks.recsys.files import as_tuple

# A larger id is more likely a raw key than a row number, so no size is inferred from it.
MOST_INFERRED_ROWS = 10_000_000
MOST_INFERRED_ITEMS = 1_000_000

Faults = dict[int, BadRecord]
ReadValue = Callable[[str, Any], list[Any]]
ReadColumn = Callable[[list[Any]], Ragged | None]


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
        fields = Fields(
            required,
            optional,
            as_text=False,
            raw=data.reader_version > 1,
            whole=whole,
            config_keys="data.label_field, data.sparse_fields or data.dense_fields",
        )
        never_seen = set(optional)
        for record in read_part(part, fields, bad, data.file_options()):
            never_seen.difference_update(record)
            yield record
        values.warn_of_absent(getattr(part, "path", part), never_seen)

    def encode(self, records: Sequence[Record], bad: BadRecords) -> tuple[Examples, list[int]]:
        """The examples of the good records, and where those stand among all."""
        data, faults = self.data, Faults()
        column = functools.partial(_column, records, faults)
        label_limit = 2 if self._model.head == "binary" else self._most_items
        plain_labels = functools.partial(plain_indices, limit=label_limit, allow_missing=False)
        labels = [column(data.label_field, self._label, plain_labels)] if self._with_labels else []
        plain_dense = functools.partial(plain_numbers, allow_missing=data.allow_missing)
        dense = [column(field, self._dense, plain_dense) for field in data.dense_fields]
        bags, weights = [], []
        for table in data.tables:
            names = itertools.zip_longest(as_tuple(table.fields), as_tuple(table.weight_fields))
            for field, weight_field in names:
                bags.append(ids := column(field, *self._id_readers(table)))
                if weight_field is None:
                    weights.append(Ragged(np.ones(len(ids.values)), ids.offsets))
                else:
                    weights.append(column(weight_field, self._weights, lambda cells: None))
                    _check_weights(field, weight_field, table, ids, weights[-1], faults)
        widths = sum((each.lengths for each in dense), np.zeros(len(records), int))
        for number, width in enumerate(widths.tolist()):
            if self.dense_width is None and number not in faults:
                self.dense_width = width
            elif width != self.dense_width:
                message = f"it has {width} dense values, but others have {self.dense_width}"
                faults.setdefault(number, BadRecord(message))
        for number in sorted(faults):
            bad.add(records[number].where, faults[number])

        good = np.delete(np.arange(len(records)), list(faults))
        numbers = _by_row(dense, good, np.float32).reshape(len(good), self.dense_width or 0)
        if data.dense_transform == "log":
            numbers = np.sign(numbers) * np.log1p(np.abs(numbers))
        has_weights = any(table.weight_fields for table in data.tables)
        examples = Examples(
            _by_row(labels, good, np.int32) if labels else np.zeros(len(good), np.int32),
            numbers,
            np.stack([ids.lengths[good] for ids in bags], axis=1).astype(np.int32),
            _by_row(bags, good, np.int32),
            _by_row(weights, good, np.float32) if has_weights else None,
        )
        return examples, good.tolist()

    @property
    def _most_items(self) -> int:
        if self._sizes:
            return self._sizes.num_outputs
        return self._model.num_items or MOST_INFERRED_ITEMS

    def _label(self, field: str, value: Any) -> list[int]:
        if values.is_missing(value):
            raise BadRecord(f"{field!r} has no value")
        if self._model.head == "next_item":
            remedy = "number the items from 0, or train with model.num_items"
            return [values.index(field, value, self._most_items, remedy)]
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

    def _id_readers(self, table: SparseFeatures) -> tuple[ReadValue, ReadColumn]:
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

        if table.hashed:
            return hashed, lambda cells: plain_hashes(cells, limit)
        return numbered, lambda cells: plain_indices(cells, limit, self.data.allow_missing)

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
    records: Sequence[Record], faults: Faults, field: str, read: ReadValue, read_plain: ReadColumn
) -> Ragged:
    """A field's numbers in every record. A record with a bad value has none, and a fault."""
    cells = [record.get(field) for record in records]
    if (column := read_plain(cells)) is not None:
        return column
    found = []
    for number, cell in enumerate(cells):
        try:
            found.append(read(field, cell))
        except BadRecord as cause:
            faults.setdefault(number, cause)
            found.append([])
    flat = np.fromiter(itertools.chain.from_iterable(found), np.float64)
    return Ragged.from_lengths(flat, list(map(len, found)))


def _check_weights(
    field: str,
    weight_field: str,
    table: SparseFeatures,
    bags: Ragged,
    all_weights: Ragged,
    faults: Faults,
) -> None:
    for number, (ids, weights) in enumerate(zip(bags, all_weights, strict=True)):
        if len(weights) != len(ids):
            message = f"{field!r} has {len(ids)} ids, but {weight_field!r} {len(weights)}"
        elif len(ids) and table.combiner != "sum" and _sum_to_zero(weights, table.combiner):
            message = f"{weight_field!r} sums to zero, so {table.combiner} is undefined"
        else:
            continue
        faults.setdefault(number, BadRecord(message))


def _sum_to_zero(weights: np.ndarray, combiner: str) -> bool:
    samples = np.zeros(len(weights), int)
    return bag_denominators(samples, np.array(weights, np.float32), combiner)[0] == 0


def _by_row(columns: list[Ragged], rows: np.ndarray, dtype: type) -> np.ndarray:
    if not columns:
        return np.zeros(0, dtype)
    cells = rows[:, None] + len(columns[0]) * np.arange(len(columns))
    return Ragged.concatenate(columns).take(cells.ravel()).values.astype(dtype)
