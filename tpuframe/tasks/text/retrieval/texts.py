"""Reads the queries and the corpus of a search, under the field names that such files use."""

import dataclasses
import json
import logging
import zlib
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tpuframe.data import DataConfig
from tpuframe.data.features import Field
from tpuframe.data.pairs import fields_of
from tpuframe.data.records.beir import BeirFolder, titled
from tpuframe.data.records.reader import read_fields
from tpuframe.data.records.record import Fields, Record, missing_field
from tpuframe.data.templates import Template
from tpuframe.errors import DataError

logger = logging.getLogger(__name__)

_VECTOR_FIELD = "embedding"


class Side(NamedTuple):
    """How files name the parts of a query, or of a document."""

    name: str
    role: str
    """The objective's field, whose `data.ROLE_field` and `data.ROLE_template` come first."""
    text_fields: tuple[str, ...]
    id_fields: tuple[str, ...]


QUERY = Side("queries", "input", ("query", "question", "text"), ("query_id", "qid", "_id", "id"))
DOCUMENT = Side(
    "corpus", "target", ("text", "contents", "passage"), ("doc_id", "docid", "pid", "_id", "id")
)


class Text(NamedTuple):
    """A query or a document. It has a text, a vector, or both."""

    id: str
    text: str | None
    vector: np.ndarray | None
    record: Record


@dataclasses.dataclass(frozen=True)
class TextReader:
    data: DataConfig
    given_keys: Collection[str] = ()
    """The keys of `data` that the command set. A field that one of them names must be there."""

    def read(self, path: str, side: Side) -> Iterator[Text]:
        """The first record decides which fields are read."""
        names = self.field_names(path, side)
        id_field, has_vectors = first_of(side.id_fields, names), _VECTOR_FIELD in names
        fields, text_of = self._text_source(path, names, side)
        used = [*fields.optional, *fields.required, *([_VECTOR_FIELD] if has_vectors else [])]
        ids = f"the field {id_field}" if id_field else "the records' numbers, from 1"
        logger.info("%s: reading %s; ids are %s", path, " and ".join(dict.fromkeys(used)), ids)
        for number, record in enumerate(self.records(path, fields), start=1):
            vector = _vector(record) if has_vectors else None
            yield Text(id_of(record, id_field, number), text_of(record), vector, record)

    def _text_source(
        self, path: str, names: Sequence[str], side: Side
    ) -> tuple[Fields, Callable[[Record], str | None]]:
        """The fields to read, and how a record's text is made from them."""
        template = self.data.template(side.role)
        own = fields_of([Field(side.role, "input")], {side.role: template}), template.render
        is_given = any(f"{side.role}_{key}" in self.given_keys for key in ("field", "template"))
        if is_given or has_fields(names, template):
            return own
        if (usual := first_of(side.text_fields, names)) is None:
            if _VECTOR_FIELD in names:
                return Fields((_VECTOR_FIELD,), raw=True), lambda _: None
            cause = missing_field(side.text_fields[0], names, f"data.{side.role}_field")
            raise DataError(f"{path}, read as the {side.name}: {cause}")

        def text_of(record: Record) -> str:
            """It fills a template of one field, as `generate --text` does."""
            text = titled(record["title"], record[usual]) if "title" in record else record[usual]
            return template.render({template.only_field: text}) if template.only_field else text

        return Fields(
            (usual,), ("title",) if side is DOCUMENT and "title" in names else ()
        ), text_of

    def records(self, path: str, fields: Fields) -> Iterator[Record]:
        whole = dataclasses.replace(fields, whole=True, line_field="text")
        data = dataclasses.replace(self.data, documents="line")
        return read_fields(path, whole, data, None, "eval")

    def field_names(self, path: str, side: Side) -> list[str]:
        # A table's header is the line that has one of these.
        known = (*side.text_fields, *self.data.template(side.role).fields, *side.id_fields)
        return list(next(self.records(path, Fields((), known, raw=True))).own)


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Documents in memory. `texts` or `vectors` is None if the file has none."""

    path: str
    ids: list[str]
    places: list[str]
    """Each document's file and line, for messages."""
    texts: list[str] | None
    vectors: np.ndarray | None
    """float32[documents, width]"""

    @classmethod
    def read(cls, reader: TextReader, path: str, only: Container[str] | None = None) -> Self:
        """Keeps the documents whose ids are in `only`, or all of them."""
        path = folder.corpus if (folder := BeirFolder.named_by(path)) else path
        places: dict[str, str] = {}
        texts, vectors = [], []
        for name, text, vector, record in reader.read(path, DOCUMENT):
            if only is not None and name not in only:
                continue
            if name in places:
                cause = f"the id {name!r} is that of {places[name]} too"
                raise DataError(f"{record.where}: {cause}; give each document its own")
            places[name] = record.where
            if text is not None:
                texts.append(text)
            if vector is not None:
                vectors.append(vector)
        stacked = stack(vectors, list(places.values())) if vectors else None
        return cls(path, list(places), list(places.values()), texts or None, stacked)

    def checksum(self) -> int:
        checksum = checksum_of([self.ids, *(self.texts or ())])
        return checksum if self.vectors is None else zlib.crc32(self.vectors.data, checksum)


def checksum_of(values: Iterable[Any]) -> int:
    checksum = 0
    for value in values:
        checksum = zlib.crc32(json.dumps(value).encode(), checksum)
    return checksum


def stack(vectors: Sequence[np.ndarray], places: Sequence[str]) -> np.ndarray:
    for vector, where in zip(vectors, places, strict=True):
        if len(vector) != len(vectors[0]):
            sizes = f"{len(vector)} numbers, but that of {places[0]} has {len(vectors[0])}"
            raise DataError(f"{where}: the embedding has {sizes}; make all with one model")
    return np.stack(vectors)


def first_of(wanted: Iterable[str], names: Container[str]) -> str | None:
    return next((name for name in wanted if name in names), None)


def has_fields(names: Container[str], template: Template) -> bool:
    return all(x in names or x.partition(".")[0] in names for x in template.required)


def id_of(record: Record, field: str | None, number: int) -> str:
    value = number if field is None else record.own.get(field)
    if not isinstance(value, str | int) or value == "":
        raise DataError(f"{record.where}: {field!r} is {value!r}; give a text or a whole number")
    return str(value)


def _vector(record: Record) -> np.ndarray:
    try:
        vector = np.array(record.own.get(_VECTOR_FIELD), np.float32)
    except (TypeError, ValueError):
        vector = np.zeros(0, np.float32)
    if vector.ndim != 1 or not vector.size or not np.isfinite(vector).all():
        remedy = "write it with `tpuframe embed`, or remove the field"
        raise DataError(f"{record.where}: the embedding is no list of finite numbers; {remedy}")
    return vector
