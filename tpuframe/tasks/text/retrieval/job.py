"""`tpuframe search` as a job over the queries."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tpuframe.data.features import PAIR_FIELDS
from tpuframe.data.pairs import fields_of
from tpuframe.data.records.beir import BeirFolder
from tpuframe.errors import DataError
from tpuframe.file_jobs.job import FileJob
from tpuframe.file_jobs.result_files import Row, remove_results
from tpuframe.storage import to_path
from tpuframe.tasks.text.retrieval.index import VectorIndex
from tpuframe.tasks.text.retrieval.ranker import Ranker, best_first
from tpuframe.tasks.text.retrieval.runs import (
    Candidates,
    check_trec_id,
    is_trec_run,
    read_candidates,
    trec_lines,
)
from tpuframe.tasks.text.retrieval.texts import (
    QUERY,
    Corpus,
    Text,
    TextReader,
    checksum_of,
    has_fields,
    stack,
)

logger = logging.getLogger(__name__)

_DEFAULT_TOP = 10
# Results are saved after this many queries at first, and then after more at a time.
_QUERIES_A_CHUNK = {"search": 128, "rerank": 4}


@dataclasses.dataclass(frozen=True)
class SearchJob:
    """Ranks the whole corpus for each query or, with `candidates_path`, only its candidates."""

    reader: TextReader
    load: Callable[[], Ranker]
    """Starts the devices, which nothing needs until the job runs."""
    model_settings: Callable[[], Row]
    """What decides the model's vectors and scores."""
    uses_reranker: bool
    corpus_path: str
    queries_path: str
    candidates_path: str | None
    top: int | None
    out: str | None

    def job(self) -> FileJob:
        # A wrong path or field fails here, before the model loads.
        self._corpus  # noqa: B018
        chunk = _QUERIES_A_CHUNK["rerank" if self.uses_reranker else "search"]
        records = ((query.record.own, query) for query in self._queries)
        as_text = (lambda row: row["trec"]) if self._writes_trec else None
        return FileJob(records, self._process, self._settings, chunk, self._finish, as_text=as_text)

    def _process(self, queries: list[Text], _first: int) -> list[Row]:
        rows: list[Row] = []
        for query, (documents, scores) in zip(queries, self._ranked(queries), strict=True):
            found = zip(documents[: self.top].tolist(), scores.tolist(), strict=False)
            results = [self._result(document, score) for document, score in found]
            if self._writes_trec:
                rows.append({"trec": trec_lines(query.id, results)})
            elif positives := self._positives.get(query.text):
                negatives = [x["text"] for x in results if x["text"] not in positives]
                rows.append({"results": results, "negatives": negatives})
            else:
                rows.append({"results": results})
        return rows

    def _ranked(self, queries: Sequence[Text]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each query, its documents' places in the corpus and their scores, best first."""
        if self._candidates is None:
            found = self._index.search(self._query_vectors(queries), self.top or _DEFAULT_TOP)
            return zip(*found, strict=True)
        of_query, corpus = self._candidates.of_query, self._corpus
        lists = [[self._rows[name] for name in of_query.get(x.id, ())] for x in queries]
        if self.uses_reranker:
            texts = [_text_of(query) for query in queries]
            scores = self._ranker.by_reranker(texts, corpus.texts or [], lists, corpus.places)
        else:
            vectors = self._query_vectors(queries), self._document_vectors
            scores = self._ranker.by_vectors(*vectors, lists)
        return map(best_first, lists, scores)

    def _result(self, document: int, score: float) -> dict[str, Any]:
        ids, texts = self._corpus.ids, self._corpus.texts
        return {"id": ids[document], "score": score} | ({"text": texts[document]} if texts else {})

    def _query_vectors(self, queries: Sequence[Text]) -> np.ndarray:
        places, ranker = [query.record.where for query in queries], self._ranker
        if given := [query.vector for query in queries if query.vector is not None]:
            return stack(given, places)
        return ranker.embedder.queries(ranker.model, [_text_of(x) for x in queries], places)

    def _settings(self) -> Row:
        found = self._candidates
        lists = found and checksum_of([name, *own] for name, own in found.of_query.items())
        return self._corpus_settings | {"--top": self.top, "the candidates' checksum": lists}

    def _finish(self) -> None:
        if self._vectors_path:
            remove_results(self._vectors_path)
        if "_ranker" in vars(self):
            self._ranker.report_warnings()

    @functools.cached_property
    def _corpus_settings(self) -> dict[str, Any]:
        return {**self.model_settings(), "the corpus's checksum": self._corpus.checksum()}

    @functools.cached_property
    def _ranker(self) -> Ranker:
        return self.load()

    @functools.cached_property
    def _queries(self) -> list[Text]:
        """A TREC run has each query once, though a file of pairs may repeat it."""
        queries = list(self.reader.read(self.queries_path, QUERY))
        if BeirFolder.named_by(self.queries_path):  # It has a record for each relevant document.
            queries = list({query.id: query for query in queries}.values())
        by_id: dict[str, Text] = {}
        for query in queries if self._writes_trec or self.candidates_path else ():
            if (first := by_id.setdefault(query.id, query)).text != query.text:
                cause = f"the id {query.id!r} is that of another query, in {first.record.where}"
                raise DataError(f"{query.record.where}: {cause}; give each query its own")
            if self._writes_trec:
                check_trec_id(query.id, query.record.where)
        return list(by_id.values()) if self._writes_trec else queries

    @functools.cached_property
    def _positives(self) -> dict[str | None, set[str]]:
        """Every relevant text of each query, if the queries' file is one of training pairs."""
        reader, path = self.reader, self.queries_path
        templates = {name: reader.data.template(name) for name, _ in PAIR_FIELDS}
        names = reader.field_names(path, QUERY)
        if not self._corpus.texts or not all(has_fields(names, x) for x in templates.values()):
            return {}
        positives: dict[str | None, set[str]] = {}
        for record in reader.records(path, fields_of(PAIR_FIELDS, templates)):
            own = positives.setdefault(templates["input"].render(record), set())
            own.update(templates["target"].render_each(record))
        return positives

    @functools.cached_property
    def _candidates(self) -> Candidates | None:
        if self.candidates_path is None:
            return None
        ids = dict.fromkeys(query.id for query in self._queries)
        return read_candidates(self.candidates_path).for_queries(ids)

    @functools.cached_property
    def _corpus(self) -> Corpus:
        candidates = self._candidates
        corpus = Corpus.read(
            self.reader, self.corpus_path, candidates.places if candidates else None
        )
        if candidates:
            candidates.check_documents(set(corpus.ids), corpus.path)
        if self.uses_reranker and corpus.texts is None:
            raise DataError(f"{corpus.path} has only vectors, but a reranker reads texts")
        for name, where in zip(corpus.ids, corpus.places, strict=True) if self._writes_trec else ():
            check_trec_id(name, where)
        return corpus

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self._corpus.ids)}

    @functools.cached_property
    def _index(self) -> VectorIndex:
        return self._ranker.index(self._document_vectors)

    @functools.cached_property
    def _document_vectors(self) -> np.ndarray:
        """Encoding the corpus is most of the work, so it is a job too, which resumes."""
        corpus, ranker = self._corpus, self._ranker
        if corpus.vectors is not None:
            return corpus.vectors
        texts = corpus.texts or []
        logger.info("encoding %s documents", f"{len(texts):,}")

        def encode(rows: list[int], _first: int) -> list[Row]:
            some, places = [texts[i] for i in rows], [corpus.places[i] for i in rows]
            return [{"embedding": x} for x in ranker.embedder.documents(ranker.model, some, places)]

        records: Iterator[tuple[Row, int]] = (({}, row) for row in range(len(texts)))
        size = ranker.embedder.batch_size
        job = FileJob(records, encode, lambda: self._corpus_settings, size, is_temporary=True)
        if self._vectors_path is None:
            return np.stack([new["embedding"] for _, _, new in job.results()])
        job.run(self._vectors_path)
        return _read_vectors(self._vectors_path)

    @property
    def _vectors_path(self) -> str | None:
        """Where the documents' vectors wait. On a pod, only the first host could read them."""
        return f"{self.out}.vectors.parquet" if self.out and jax.process_count() == 1 else None

    @property
    def _writes_trec(self) -> bool:
        return self.out is not None and is_trec_run(self.out)


def _text_of(query: Text) -> str:
    if query.text is None:
        raise DataError(f"{query.record.where} has only a vector, but a reranker reads texts")
    return query.text


def _read_vectors(path: str) -> np.ndarray:
    import pyarrow.parquet as pq

    with to_path(path).open("rb") as file:
        return np.stack(pq.read_table(file)["embedding"].to_numpy())
