"""Held-out queries with graded documents, from a BEIR folder or from a file of pairs."""

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tpuframe.data import DataConfig
from tpuframe.data.config import Source
from tpuframe.data.features import PAIR_FIELDS
from tpuframe.data.pairs import fields_of, text_pair
from tpuframe.data.records.beir import BeirFolder, grade_of, read_judgments
from tpuframe.data.records.reader import find_parts, read_fields, read_plainly
from tpuframe.data.streams import Pipeline
from tpuframe.data.templates import Template, names_in_records
from tpuframe.objectives.retrieval import RetrievalObjective
from tpuframe.tasks.text.retrieval.runs import Candidates

logger = logging.getLogger(__name__)


class GradedPair(NamedTuple):
    query: str
    document: str
    grade: float


@dataclasses.dataclass(frozen=True)
class Judgments:
    """Documents are in falling order of their ids, which is how trec_eval breaks ties."""

    queries: list[str]
    documents: list[str]
    grades: list[dict[int, float]]
    """For each query, the grades of its judged documents, by their places in `documents`."""
    candidates: list[list[int]] | None
    """What to rank for each query. With None, it is every document."""

    def first(self, count: int | None) -> "Judgments":
        lists = self.candidates and self.candidates[:count]
        return Judgments(self.queries[:count], self.documents, self.grades[:count], lists)


def beir_judgments(
    source: Source, data: DataConfig, candidates: Candidates | None
) -> Judgments | None:
    """None if the source is not a BEIR data set."""
    folder = BeirFolder.named_by(source.paths[0])
    if folder is None:
        return None
    read = functools.partial(read_plainly, config=data)
    files = find_parts(source.paths, data, source.split)
    judged = [x for file in files for x in read_judgments(read, getattr(file, "path", str(file)))]
    queries, texts = folder.read_queries(read, judged), dict(folder.read_documents(read))
    ids = sorted(texts, reverse=True)
    places = {name: place for place, name in enumerate(ids)}
    if absent := [x for x in judged if x.document_id not in texts]:
        message = "%d judged documents are not in the corpus, and count as not found: %s"
        logger.warning(message, len(absent), absent[0].where)
    grades: dict[str, dict[int, float]] = {name: {} for name in queries}
    for x in judged:
        grades[x.query_id][places.setdefault(x.document_id, len(places))] = x.grade
    lists = None
    if candidates:
        candidates = candidates.for_queries(queries)
        candidates.check_documents(texts, folder.corpus)
        lists = [sorted(places[x] for x in candidates.of_query.get(name, ())) for name in queries]
    inputs = [text_pair(text, folder.queries, data).input for text in queries.values()]
    return Judgments(inputs, [texts[name] for name in ids], list(grades.values()), lists)


def pair_judgments(pairs: Sequence[GradedPair], *, ranks_all: bool) -> Judgments:
    """A document's text is its id. Without `ranks_all`, a query ranks only its own documents."""
    documents = sorted({pair.document for pair in pairs}, reverse=True)
    places = {text: place for place, text in enumerate(documents)}
    grades: dict[str, dict[int, float]] = {}
    for query, document, grade in pairs:
        own = grades.setdefault(query, {})
        own[places[document]] = max(grade, own.get(places[document], grade))
    lists = None if ranks_all else [sorted(own) for own in grades.values()]
    return Judgments(list(grades), documents, list(grades.values()), lists)


def read_graded_pairs(
    pipeline: Pipeline, data: DataConfig, score_field: str
) -> tuple[list[GradedPair], bool]:
    """The pairs, and whether the records give their grades.

    A record without `score_field` has grade 1 for its target, and 0 for each of its negatives.
    """
    source, templates = pipeline.source, _without_prefixes(pipeline.source)
    fields = fields_of(PAIR_FIELDS, templates, source.unnest)
    negative = templates["negative"].only_field if "negative" in templates else data.negative_field
    names = names_in_records(negative) if negative else ()
    optional, listed = (*fields.optional, score_field, *names), (*fields.listed, *names)
    fields = dataclasses.replace(fields, optional=optional, listed=listed)
    pairs: list[GradedPair] = []
    is_scored = None
    queries: Counter[str] = Counter()
    for record in pipeline.encoder.kept(
        read_fields(source.paths, fields, data, None, source.split)
    ):
        query = templates["input"].render(record)
        queries[query] += 1
        is_scored = score_field in record if is_scored is None else is_scored
        grade = grade_of(
            record.get(score_field, "" if is_scored else "1"), record.where, score_field
        )
        pairs += _graded(query, templates["target"].render_each(record), grade)
        negatives = next(filter(None, map(record.get, names)), ())
        pairs += _graded(query, [negatives] if isinstance(negatives, str) else negatives, 0.0)
    if not is_scored and not negative and len(queries) < queries.total():
        remedy = "if the pairs have grades, name their field in eval.score_field"
        message = "%s has no field %r, so every pair counts as relevant; %s"
        logger.info(message, source.name, score_field, remedy)
    return pairs, bool(is_scored)


def _without_prefixes(source: Source) -> dict[str, Template]:
    """Training puts the prefixes in the templates, but a `Ranker` adds them itself."""
    if not isinstance(source.converter, RetrievalObjective):
        return source.templates
    of_query, of_document = source.converter.openings(source.prefix)

    def plain(name: str, template: Template) -> Template:
        first, *others = template.literals
        first = first.removeprefix(of_query if name == "input" else of_document)
        return dataclasses.replace(template, literals=(first, *others))

    return {name: plain(name, template) for name, template in source.templates.items()}


def _graded(query: str, documents: Iterable[str], grade: float) -> Iterator[GradedPair]:
    return (GradedPair(query, document, grade) for document in documents if document)
