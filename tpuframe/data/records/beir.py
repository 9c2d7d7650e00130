"""BEIR's layout: `corpus.jsonl`, `queries.jsonl`, and relevance grades in `qrels/SPLIT.tsv`."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

from etils import epath

from tpuframe import storage
from tpuframe.data.records.record import Fields, Record
from tpuframe.errors import DataError

QRELS_COLUMNS = ("query-id", "corpus-id", "score")

Read = Callable[[str, Fields], Iterator[Record]]
"""Reads the records of one file."""


class Judgment(NamedTuple):
    query_id: str
    document_id: str
    grade: float
    where: str


class BeirFolder(NamedTuple):
    path: epath.Path

    @classmethod
    def named_by(cls, name: str) -> Self | None:
        """The data set that `name` is the folder of, or a file of grades in."""
        if "://" in name.removeprefix("gs://"):
            return None
        path = storage.to_path(name)
        folder = cls(path.parent.parent if path.parent.name == "qrels" else path)
        files = map(storage.to_path, (folder.corpus, folder.queries))
        return folder if all(x.exists() for x in files) and folder.qrels.is_dir() else None

    @property
    def corpus(self) -> str:
        return str(self.path / "corpus.jsonl")

    @property
    def queries(self) -> str:
        return str(self.path / "queries.jsonl")

    @property
    def qrels(self) -> epath.Path:
        return self.path / "qrels"

    def read_queries(self, read: Read, judgments: Sequence[Judgment]) -> dict[str, str]:
        """The texts of the judged queries by id, in the order of the judgments."""
        texts = {x["_id"]: x["text"] for x in read(self.queries, Fields(("_id", "text")))}
        for judgment in judgments:
            if judgment.query_id not in texts:
                raise _missing(judgment.where, "query", judgment.query_id, self.queries)
        return {x.query_id: texts[x.query_id] for x in judgments}

    def read_documents(self, read: Read) -> Iterator[tuple[str, str]]:
        """Each document's id and text."""
        for record in read(self.corpus, Fields(("_id", "text"), ("title",))):
            yield record["_id"], titled(record.get("title", ""), record["text"])

    def read_pairs(self, read: Read, qrels: str) -> Iterator[tuple[Judgment, str, str]]:
        """Each query with each of its relevant documents."""
        judgments = [x for x in read_judgments(read, qrels) if x.grade > 0]
        queries, wanted = self.read_queries(read, judgments), {x.document_id for x in judgments}
        documents = {name: text for name, text in self.read_documents(read) if name in wanted}
        for x in judgments:
            if x.document_id not in documents:
                raise _missing(x.where, "document", x.document_id, self.corpus)
            yield x, queries[x.query_id], documents[x.document_id]


def read_judgments(read: Read, qrels: str) -> list[Judgment]:
    judgments = []
    for record in read(qrels, Fields(QRELS_COLUMNS, config_keys="BEIR's header")):
        query_id, document_id, grade = (record[name] for name in QRELS_COLUMNS)
        judgments.append(
            Judgment(query_id, document_id, grade_of(grade, record.where), record.where)
        )
    return judgments


def grade_of(text: str, where: str, field: str = "score") -> float:
    """A relevance grade. `true` and `false` stand for 1 and 0."""
    try:
        grade = float({"true": 1, "false": 0}.get(text.lower(), text))
    except ValueError:
        grade = math.nan
    if not math.isfinite(grade):
        raise DataError(f"{where}: {field!r} is {text!r}; give every record a number there")
    return grade


def titled(title: str, text: str) -> str:
    """A document as BEIR gives it to a model."""
    return f"{title} {text}".strip()


def _missing(where: str, kind: str, name: str, file: str) -> DataError:
    return DataError(f"{where}: {file} has no {kind} {name!r}; add it, or remove this line")
