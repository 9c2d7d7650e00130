"""`eval`, `predict` and `export` for a run of `task: recommender`."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.sharding import Mesh

from tpuframe.checkpoint.reader import Manifest
from tpuframe.config.sources import merge
from tpuframe.data import Record
from tpuframe.data.records.reader import find_parts
from tpuframe.data.records.record import BadRecords
from tpuframe.errors import DataError, UserError
from tpuframe.file_jobs.job import FileJob
from tpuframe.tasks.recommender.batches import Batcher
from tpuframe.tasks.recommender.config import RecommenderRunConfig
from tpuframe.tasks.recommender.records import Encoder
from tpuframe.tasks.recommender.spool import read_dataset
from tpuframe.tasks.recommender.table_sizes import Sizes, StoredTable, stored_sizes
from tpuframe.tasks.recommender.task import RecommenderTask, Scorer
from tpuframe.tasks.recsys.saved import DEFAULT_TOP, SavedRecommender
from tpuframe.tasks.recsys.tables import host_rows

logger = logging.getLogger(__name__)


class TrainedRecommender(SavedRecommender):
    config_class = RecommenderRunConfig
    config: RecommenderRunConfig

    def inherited(self, stored: dict[str, Any]) -> dict[str, Any]:
        values = merge({"data": {"reader_version": 1}}, super().inherited(stored))
        return merge(values, {"model": {"backend": "xla"}})

    def make_task(self, manifest: Manifest, mesh: Mesh, batch_size: int) -> RecommenderTask:
        model = dataclasses.replace(self.config.model, embedding_optimizer="sgd")
        config, sizes = dataclasses.replace(self.config, model=model), self._sizes(manifest)
        moments = np.zeros(sizes.dense_width), np.ones(sizes.dense_width)
        arguments = config.tables(sizes), moments, sizes.num_outputs, batch_size, mesh
        return RecommenderTask(model.head, functools.partial(config.create_model, *arguments))

    def evaluate(self, file: str) -> tuple[dict[str, float], str]:
        sizes, (scorer, batcher) = self._sizes(self.loaded.manifest), self._scoring
        examples = read_dataset(file, Encoder(self.config.data, self.config.model, sizes), "eval")
        metrics = scorer.evaluate(batcher.in_order(examples))
        if self.config.model.head == "binary" and "auc" not in metrics:
            logger.warning("every label is the same, so there is no AUC")
        return metrics | {"examples": len(examples)}, ""

    def predict(self, file: str, top: int | None = None, *, events: str | None = None) -> FileJob:
        data, model = self.config.data, self.config.model
        if events:
            raise UserError("only a sequential run keeps users' histories; omit --events.")
        if top and model.head == "binary":
            raise UserError("this run gives each record one score, and ranks no items; omit --top.")
        parts = find_parts([file], data.file_options(), "eval")
        bad = BadRecords(data.skip_bad_records)
        nothing = dict.fromkeys(["score"] if model.head == "binary" else ["items", "scores"])

        def records() -> Iterator[tuple[dict[str, Any], Record]]:
            for part in parts:
                yield from ((r.own, r) for r in self._reader(part).records(part, bad, whole=True))

        def process(records: list[Record], first: int) -> list[dict[str, Any]]:
            scorer, batcher = self._scoring
            encoder = Encoder(data, model, self._sizes(self.loaded.manifest), with_labels=False)
            examples, good = encoder.encode(records, bad)
            found = scorer.predict(batcher.in_order(examples), top or DEFAULT_TOP) if good else []
            results = dict(zip(good, found, strict=True))
            return [results.get(number, nothing) for number in range(len(records))]

        def finish() -> None:
            if bad.count:
                logger.warning("%s bad records have no prediction", f"{bad.count:,}")

        settings = functools.partial(self.job_settings, top=top or DEFAULT_TOP)
        return FileJob(records(), process, settings, lambda: self.loaded.batch_size, finish)

    def _reader(self, part: Any) -> Encoder:
        """A file with no header may lack the label's column, as Criteo's test set does."""
        data, model = self.config.data, self.config.model
        if data.label_field in (data.columns or ()):
            columns = tuple(name for name in data.columns or () if name != data.label_field)
            shorter = Encoder(dataclasses.replace(data, columns=columns), model, with_labels=False)
            if _all_rows_fit(shorter, part) and not _all_rows_fit(Encoder(data, model), part):
                return shorter
        return Encoder(data, model, with_labels=False)

    @functools.cached_property
    def _scoring(self) -> tuple[Scorer, Batcher]:
        model, mesh, size = self.loaded.model, self.loaded.mesh, self.loaded.batch_size
        batcher = Batcher(model.embedding, self.config.data.tables, size, host_rows(mesh, size))
        return Scorer(self.config.model, model, mesh), batcher

    def _sizes(self, manifest: Manifest) -> Sizes:
        rows = {}
        for table in self.config.data.tables:
            stored = StoredTable.from_identity(manifest["identity"], table.table_name)
            if (
                stored is None
                or stored.combiner != table.combiner
                or table.vocabulary_size not in (None, stored.rows)
            ):
                raise self._run.misfit(f"table {table.table_name!r}")
            rows[table.table_name] = stored.rows
        return stored_sizes(manifest, rows)


def _all_rows_fit(encoder: Encoder, part: Any) -> bool:
    """As far as the first few tell."""
    with contextlib.suppress(DataError):
        return bool(list(itertools.islice(encoder.records(part, BadRecords(False)), 10)))
    return False
