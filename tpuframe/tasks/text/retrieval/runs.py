"""Rankings in files: a first stage's candidates are read, and TREC runs are written."""

import dataclasses
import logging
import pathlib
from collections.abc import Collection, Container, Iterator, Sequence
from typing import Any

from tpuframe.data import DataConfig
from tpuframe.data.records.record import Fields, Record
from tpuframe.errors import DataError
from tpuframe.tasks.text.retrieval.texts import QUERY, TextReader, first_of, id_of

logger = logging.getLogger(__name__)

_TREC_SUFFIXES = {".trec", ".run", ".txt"}
_TREC_COLUMNS = "a query's id, Q0, a document's id, a rank, a score and a name"

Lists = Iterator[tuple[str, list[str], str]]
"""A query's id, some of its documents' ids, and the file and line."""


def is_trec_run(path: str) -> bool:
    return pathlib.PurePath(path.lower().removesuffix(".gz")).suffix in _TREC_SUFFIXES


def trec_lines(query_id: str, results: Sequence[dict[str, Any]]) -> str:
    return "".join(
        f"{query_id} Q0 {result['id']} {rank} {result['score']!r} tpuframe\n"
        for rank, result in enumerate(results, start=1)
    )


def check_trec_id(name: str, where: str) -> None:
    if name.split() != [name]:
        raise DataError(f"{where}: a TREC run cannot hold the id {name!r}; write a .jsonl instead")


@dataclasses.dataclass(frozen=True)
class Candidates:
    """The documents that a first stage found for each query."""

    path: str
    of_query: dict[str, dict[str, str]]
    """For each query, its documents in order, with the line that names each."""

    @property
    def places(self) -> dict[str, str]:
        """For each document, a line that names it."""
        return {name: where for own in self.of_query.values() for name, where in own.items()}

    def check_documents(self, known: Container[str], corpus: str) -> None:
        for name, where in self.places.items():
            if name not in known:
                remedy = "give the corpus that the candidates were found in"
                raise DataError(f"{where}: {corpus} has no document {name!r}; {remedy}")

    def for_queries(self, ids: Collection[str]) -> "Candidates":
        """Those of other queries are left out, so the corpus need not hold them."""
        missing = [name for name in ids if name not in self.of_query]
        if len(missing) == len(ids):
            theirs = f"its first is {next(iter(self.of_query))!r}, and theirs is {missing[0]!r}"
            raise DataError(f"{self.path} has none of the queries' ids: {theirs}")
        if missing:
            message = "%s has no candidates for %d of %d queries, such as %r"
            logger.warning(message, self.path, len(missing), len(ids), missing[0])
        return Candidates(self.path, {x: self.of_query[x] for x in ids if x in self.of_query})


def read_candidates(path: str) -> Candidates:
    """From a TREC run, or from records with a query's id and a list of documents."""
    of_query: dict[str, dict[str, str]] = {}
    for query, documents, where in _trec_lists(path) if is_trec_run(path) else _record_lists(path):
        of_query.setdefault(query, {}).update(dict.fromkeys(documents, where))
    if not any(of_query.values()):
        raise DataError(f"there is no candidate in {path}")
    return Candidates(path, of_query)


def _trec_lists(path: str) -> Lists:
    for line in TextReader(DataConfig(format="text")).records(path, Fields(("text",))):
        if columns := line["text"].split():
            if len(columns) != 6:
                raise DataError(f"{line.where}: a line of a TREC run has {_TREC_COLUMNS}")
            yield columns[0], [columns[2]], line.where


def _record_lists(path: str) -> Lists:
    id_field, field = None, ""
    records = TextReader(DataConfig()).records(path, Fields((), QUERY.id_fields, raw=True))
    for number, record in enumerate(records, start=1):
        if number == 1:
            id_field, field = first_of(QUERY.id_fields, record.own), _list_field(record)
        listed = record.own.get(field)
        items = listed if isinstance(listed, list) else [None]
        ids = [item.get("id") if isinstance(item, dict) else item for item in items]
        if not all(isinstance(name, str | int) for name in ids):
            raise DataError(f"{record.where}: {field!r} must be a list of the documents' ids")
        yield id_of(record, id_field, number), list(map(str, ids)), record.where


def _list_field(record: Record) -> str:
    lists = [name for name, value in record.own.items() if isinstance(value, list)]
    if field := first_of(("results", "candidates"), lists) or (len(lists) == 1 and lists[0]):
        return field
    raise DataError(
        f"{record.where}: has {len(lists)} lists. Name that of the documents' ids `candidates`, "
        "or give a TREC run, whose name ends in .trec"
    )
