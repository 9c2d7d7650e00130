"""Turns an object of named values into records, for every format that holds objects."""

from collections.abc import Iterator, Mapping
from typing import Any

from tpuframe.data.records.labels import ClassNames, with_class_names
from tpuframe.data.records.nesting import unnest
from tpuframe.data.records.record import (
    MAX_RECORD_SIZE,
    TOO_LONG,
    BadRecord,
    BadRecords,
    Fields,
    Record,
)


def records_of(
    values: Mapping[str, Any],
    fields: Fields,
    where: str,
    bad: BadRecords,
    *,
    own: Mapping[str, Any] | None = None,
    class_names: ClassNames | None = None,
) -> Iterator[Record]:
    """The object's one record or, with `data.unnest`, those of its items.

    `own` is the same object as a job should write it back, if that differs from `values`.
    """
    own = values if own is None else own
    if class_names and fields.as_text:
        values = with_class_names(values, class_names)
    parts: list[tuple[Mapping[str, Any], Mapping[str, Any], str]] = [(values, own, where)]
    if fields.unnest and not fields.is_flat(list(values)):
        items = unnest(values, fields.unnest)
        own_items = unnest(own, fields.unnest) if fields.whole else items
        parts = [
            (item.steps | item.fields, own_item.fields, f"{where}, {item.place}")
            for item, own_item in zip(items, own_items, strict=True)
        ]
    for seen, kept, place in parts:
        try:
            record = fields.pick(seen, place)
            if _size_of(record) > MAX_RECORD_SIZE:
                raise BadRecord(TOO_LONG)
        except BadRecord as cause:
            bad.add(place, cause)
            continue
        if fields.whole:
            record.own = kept if isinstance(kept, dict) else dict(kept)
        yield record


def _size_of(record: Record) -> int:
    """The characters of its texts, among which may be several references."""
    size = 0
    for value in record.values():
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, tuple):
            size += sum(len(text) for text in value if isinstance(text, str))
    return size
