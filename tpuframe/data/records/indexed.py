"""Sources with random access: ArrayRecord files, and a user's own Grain source."""

import importlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tpuframe.data.records.files import HUB
from tpuframe.data.records.labels import ClassNames
from tpuframe.data.records.line_formats import from_json
from tpuframe.data.records.objects import records_of
from tpuframe.data.records.record import (
    MAX_RECORD_SIZE,
    TOO_LONG,
    BadRecord,
    BadRecords,
    Fields,
    Record,
    has_surrogates,
)
from tpuframe.data.records.tf_example import parse_tf_example
from tpuframe.errors import DataError

GRAIN = "grain:"


@dataclass(frozen=True)
class IndexedRecords:
    """One `grain:package.module:name`, or some ArrayRecord files. Each process opens its own."""

    names: tuple[str, ...]
    class_names: ClassNames = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self._elements)

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexedRecords, (self.names, self.class_names)

    def read_all(self, fields: Fields, bad: BadRecords) -> Iterator[Record]:
        return self.read(range(len(self)), fields, bad)

    def read(self, indices: Iterable[int], fields: Fields, bad: BadRecords) -> Iterator[Record]:
        name = self.names[0] + (" and the files after it" if len(self.names) > 1 else "")
        for index in indices:
            where = f"{name}, record {index}"
            # A Grain dataset gives None for an element that it has filtered out.
            if (element := self._elements[index]) is not None:
                try:
                    yield from to_records(element, fields, where, bad, self.class_names)
                except BadRecord as cause:
                    bad.add(where, cause)

    @cached_property
    def _elements(self) -> Any:
        if self.names[0].startswith(GRAIN):
            return _import_elements(self.names[0])
        if self.names[0].startswith(HUB):
            raise DataError(f"{self.names[0]}: download ArrayRecord files, and give their folder")
        import grain

        try:
            return grain.sources.ArrayRecordDataSource(self.names)
        except (RuntimeError, ValueError) as error:
            raise DataError(f"{self.names[0]} cannot be read as ArrayRecord: {error}") from error


def _import_elements(spec: str) -> Any:
    module, _, attribute = spec.removeprefix(GRAIN).partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        source = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise DataError(f"cannot load {spec}: {error}. Write grain:package.module:name") from error
    if callable(source):
        source = source()
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise DataError(
            f"{spec} gives a {type(source).__name__}, but a source needs __len__ and __getitem__, "
            "as a grain.MapDataset has"
        )
    if len(source) == sys.maxsize:
        raise DataError(f"{spec} is endless. Leave out repeat(): the loader repeats and shuffles")
    return source


def to_records(
    element: Any, fields: Fields, where: str, bad: BadRecords, class_names: ClassNames
) -> Iterable[Record]:
    """An element is a mapping, a tf.train.Example, a JSON object or one document's text."""
    if isinstance(element, Mapping):
        return records_of(element, fields, where, bad)
    if isinstance(element, bytes):
        if features := parse_tf_example(element):
            return records_of(features, fields, where, bad, class_names=class_names)
        element = element.decode(errors="surrogateescape")
    if not isinstance(element, str):
        raise BadRecord(f"it is a {type(element).__name__}, not a mapping, text or bytes")
    if has_surrogates(element):
        raise BadRecord("it is not UTF-8, JSON or a tf.train.Example; decode it in a Grain source")
    if not fields.fit_a_line or element.startswith('{"'):
        return from_json(element, fields, where, bad)
    if len(element) > MAX_RECORD_SIZE:
        raise BadRecord(TOO_LONG)
    return [fields.of_line(element, where)]
