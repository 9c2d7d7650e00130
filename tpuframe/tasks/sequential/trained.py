"""`eval`, `predict` and `export` for a run of `task: sequential`."""

import ast
import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath
from flax import nnx
from jax.sharding import Mesh

from tpuframe.checkpoint.reader import Arrays, Manifest
from tpuframe.config.sources import merge
from tpuframe.data import Record
from tpuframe.data.ragged import Ragged
from tpuframe.data.records.record import BadRecord, BadRecords
from tpuframe.embedding import SGD
from tpuframe.errors import ConfigError, DataError, UserError
from tpuframe.file_jobs.job import FileJob
from tpuframe.models.sequential.model import TABLE
from tpuframe.tasks.recsys.saved import DEFAULT_TOP, SavedRecommender
from tpuframe.tasks.recsys.values import is_null, listed
from tpuframe.tasks.sequential import summary
from tpuframe.tasks.sequential.config import VECTOR_KEYS, SequentialRunConfig
from tpuframe.tasks.sequential.dataset import Catalogue
from tpuframe.tasks.sequential.event_files import event_records, read_id
from tpuframe.tasks.sequential.events import UNKNOWN, Events, read_events
from tpuframe.tasks.sequential.item_vectors import VectorFile, read_vectors
from tpuframe.tasks.sequential.joining import joined
from tpuframe.tasks.sequential.popularity import Popularity
from tpuframe.tasks.sequential.ranking import HeldOut, Ranker
from tpuframe.tasks.sequential.task import SequentialTask

logger = logging.getLogger(__name__)

_RECORDS_A_BATCH = 256
_PRINTED_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+"""
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_PRINTED_ITEM})(?:[,\s]+|(?=\])))+\]")


class TrainedSequential(SavedRecommender):
    config_class = SequentialRunConfig
    config: SequentialRunConfig

    def inherited(self, stored: dict[str, Any]) -> dict[str, Any]:
        # A run from before `data.keep_duplicates` existed kept them.
        values = merge({"data": {"keep_duplicates": True}}, super().inherited(stored))
        for_training = (*VECTOR_KEYS, "new_event_weight")
        model = {key: value for key, value in values["model"].items() if key not in for_training}
        return values | {"model": model | {"spec": "auto"}}

    def make_task(self, manifest: Manifest, mesh: Mesh, batch_size: int) -> SequentialTask:
        self._stored.check_belongs_to(manifest, self.path)
        return self.config.sequential_task(self._stored, batch_size, mesh, SGD(0))

    def exported_rows(self, blocks: Iterator[np.ndarray], dense: Arrays) -> Iterator[np.ndarray]:
        """Each item's whole embedding, so that a score stays one dot product."""
        if (vectors := self._stored.vectors) is None:
            yield from blocks
            return
        first, kernel, bias = 0, dense["projection.kernel"], dense["projection.bias"]
        for block in blocks:
            yield block + vectors.values[first : first + len(block)] @ kernel + bias
            first += len(block)

    def exported_dense(self, dense: Arrays) -> Arrays:
        """The projection is exported for vectors as `tpuframe embed` writes them."""
        if (vectors := self._stored.vectors) is None:
            return dense
        kernel = vectors.components @ dense["projection.kernel"]
        bias = dense["projection.bias"] - vectors.mean @ kernel
        return dense | {"projection.kernel": kernel, "projection.bias": bias}

    def export(self, out_dir: str, *, dtype: str = "float32", adapter: bool = False) -> None:
        if self.config.data.item_vectors:
            message = "an export holds the run's own items; its `projection` embeds further ones."
            raise ConfigError([("data.item_vectors", message)])
        super().export(out_dir, dtype=dtype, adapter=adapter)

    def export_extras(self, folder: epath.Path) -> None:
        self._stored.events.save_items(folder)

    def evaluate(self, file: str) -> tuple[dict[str, float], str]:
        """Ranks each user's last event in a log, given that user's others in it."""
        ranker, model = self._ranker, self.config.model
        events = self._with_known_items(self._read_log(file))
        held_out = HeldOut.of(events.histories, from_end=1)
        if not len(held_out.targets):
            raise DataError(f"no user of {file} has 2 events: one to rank, and one before it")
        if single := len(events.users) - len(held_out.targets):
            logger.info("users left out for having only one event: %s", f"{single:,}")
        if misses := int(np.sum(~held_out.can_be_ranked())):
            logger.warning(
                "users who count as misses, since the run never saw their last item or any "
                "earlier one: %s",
                f"{misses:,}",
            )
        summary.report_ties(events, "ranked", from_end=1)
        stored = self._stored.events
        trained = stored.histories.values[stored.is_trained_on(self.config.data.held_out_events)]
        popularity = Popularity(trained, len(events.items))
        baseline = popularity.evaluate(held_out, model.recall_at, model.exclude_seen)
        logger.info("baseline: %s", "  ".join(f"{k} {v:.4g}" for k, v in baseline.items()))
        return ranker.evaluate(held_out) | {"examples": len(held_out.targets)}, ""

    def predict(self, file: str, top: int | None = None, *, events: str | None = None) -> FileJob:
        """The items to follow each record's own list of them, or else its user's events.

        `events` is a log to add to the run's histories, for this job only.
        """
        data, top = self.config.data, top or DEFAULT_TOP
        bad, counts = BadRecords(data.skip_bad_records), collections.Counter[str]()
        read = functools.partial(event_records, file, data, [data.user_field])
        with contextlib.closing(read(optional=[data.item_field])) as records:
            # A blank may be an empty list or an event that lacks its item, so it decides nothing.
            cells = (record.get(data.item_field) for record in records)
            sample = next(itertools.filterfalse(_is_blank, cells), None)
        has_lists = _is_list(sample)
        if has_lists and events:
            raise UserError(f"the records of {file} list their own histories; leave out --events.")
        if sample is None:
            logger.info("no record has %r, so users' histories are the run's", data.item_field)
        log = None if sample is None or has_lists else file
        if events:
            histories = self._stored_with([events, log] if log and log != events else [events])
        else:
            histories = self._with_known_items(self._read_log(log)) if log else self._known
        counted = histories if events else self._known
        popular = self._result(*Popularity(counted.histories.values, len(counted.items)).top(top))

        def history(record: Record) -> bytes | None:
            """The item numbers, as bytes so that equal histories are ranked once."""
            try:
                if has_lists:
                    return self._listed_history(record, counts).tobytes()
                user = histories.user_numbers.get(read_id(data.user_field, record[data.user_field]))
            except BadRecord as cause:
                bad.add(record.where, cause)
                return None
            return b"" if user is None else histories.history(user).tobytes()

        def process(records: list[Record], first: int) -> list[dict[str, Any]]:
            keys = [history(record) for record in records]
            distinct = [key for key in dict.fromkeys(keys) if key and _has_a_known_item(key)]
            found: dict[bytes | None, Any] = {None: self._result(*np.zeros((2, 0), int))}
            found.update(zip(distinct, self._next_items(distinct, top), strict=True))
            results = [found.get(key, popular) | {"popular": key not in found} for key in keys]
            counts["popular"] += sum(result["popular"] for result in results)
            counts["empty"] += sum(not result["items"] for result in results)
            return results

        def finish() -> None:
            _warn_of_unknown(counts["unknown"])
            if counts["popular"]:
                message = "records given popular items, since they have no known history: %s"
                logger.warning(message, f"{counts['popular']:,}")
            if counts["empty"]:
                message = "records with no items, since they are bad or have seen every item: %s"
                logger.warning(message, f"{counts['empty']:,}")

        settings = functools.partial(
            self.job_settings,
            top=top,
            exclude_seen=self.config.model.exclude_seen,
            events=histories.fingerprint(),
            item_vectors=self._further_vectors and self._further_vectors.fingerprint(),
        )
        whole = read(optional=[data.item_field], whole=True)
        pairs = ((record.own, record) for record in whole)
        return FileJob(pairs, process, settings, _RECORDS_A_BATCH, finish)

    def _listed_history(self, record: Record, counts: collections.Counter[str]) -> np.ndarray:
        field = self.config.data.item_field
        value = record.get(field)
        items = [] if _is_blank(value) else [read_id(field, item) for item in items_in(value)]
        numbers = self._known.numbers_of(items)
        counts["unknown"] += int(np.sum(numbers == UNKNOWN))
        return numbers

    def _next_items(self, histories: list[bytes], k: int) -> list[dict[str, Any]]:
        if not histories:
            return []
        numbers = np.frombuffer(b"".join(histories), np.int32)
        lengths = [len(history) // numbers.itemsize for history in histories]
        top = self._ranker.top_items(Ragged.from_lengths(numbers, lengths), k)
        chances, is_item = (
            np.exp(top.scores - top.log_normalizers[:, None]),
            np.isfinite(top.scores),
        )
        return [
            self._result(np.asarray(items[kept]), scores[kept])
            for items, scores, kept in zip(top.items, chances, is_item, strict=True)
        ]

    def _result(self, items: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
        return {"items": list(map(self._known.item_id, items.tolist())), "scores": scores.tolist()}

    def _read_log(self, file: str) -> Events:
        events = read_events(file, self.config.data, "eval")
        summary.report_duplicates(events.num_duplicates, self.config.data.keep_duplicates)
        return events

    def _stored_with(self, logs: list[str]) -> Events:
        events = self._known
        for log in logs:
            events = joined(events, self._read_log(log), self.config.data.time_field)
        return self._with_known_items(events)

    def _with_known_items(self, events: Events) -> Events:
        events = events.numbered_like(self._known)
        _warn_of_unknown(int(np.sum(events.histories.values == UNKNOWN)))
        return events

    @functools.cached_property
    def _stored(self) -> Catalogue:
        return Catalogue.load(self.path)

    @functools.cached_property
    def _further_vectors(self) -> VectorFile | None:
        data = self.config.data
        if data.item_vectors and self._stored.vectors is None:
            message = "the run was trained without vectors, so it cannot rank items by them."
            raise ConfigError([("data.item_vectors", message)])
        return read_vectors(data.item_vectors, data) if data.item_vectors else None

    @functools.cached_property
    def _catalogue(self) -> Catalogue:
        """The run's, with any further items that `data.item_vectors` brings."""
        file, width = self._further_vectors, self.config.model.item_vector_dim
        return self._stored.with_vectors(file, width) if file else self._stored

    @property
    def _known(self) -> Events:
        return self._catalogue.events

    @functools.cached_property
    def _ranker(self) -> Ranker:
        num_items, model = len(self._known.items), self.loaded.model
        model.embedding.grow({TABLE: num_items}, rngs=nnx.Rngs(0))  # Such rows are zeros.
        changes = {"num_items": num_items, "vectors": self._catalogue.vectors}
        return Ranker(dataclasses.replace(self.loaded.task, **changes), model)


def _has_a_known_item(history: bytes) -> bool:
    return bool((np.frombuffer(history, np.int32) != UNKNOWN).any())


def _is_blank(value: Any) -> bool:
    return is_null(value) or (isinstance(value, str) and not value.strip())


def _is_list(value: Any) -> bool:
    return value is not None and items_in(value) != [value]


def items_in(value: Any) -> list[Any]:
    """Also reads a list as pandas writes it to CSV: `['a', 'b']`, or `['a' 'b']` for an array."""
    items = listed(value)
    if items == [value] and isinstance(value, str) and _PRINTED_LIST.fullmatch(value.strip()):
        with contextlib.suppress(SyntaxError, ValueError):
            return [ast.literal_eval(item) for item in re.findall(_PRINTED_ITEM, value)]
    return items


def _warn_of_unknown(count: int) -> None:
    if count:
        message = "events left out of histories, since the run never saw their items: %s"
        logger.warning(message, f"{count:,}")
