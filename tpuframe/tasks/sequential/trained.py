"""`eval`, `predict` and `export` for a run of `task: sequential`."""

import ast
import collections
import contextlib
import functools
import itertools
import logging
import re
from typing import Any

import numpy as np
from etils import epath
from jax.sharding import Mesh

from tpuframe.checkpoint.reader import Manifest
from tpuframe.config.sources import merge
from tpuframe.data import Record
from tpuframe.data.ragged import Ragged
from tpuframe.data.records.record import BadRecord, BadRecords
from tpuframe.embedding import SGD
from tpuframe.errors import DataError, UserError
from tpuframe.file_jobs.job import FileJob
from tpuframe.tasks.recsys.saved import DEFAULT_TOP, SavedRecommender
from tpuframe.tasks.recsys.values import is_null, listed
from tpuframe.tasks.sequential.config import SequentialRunConfig
from tpuframe.tasks.sequential.events import (
    FOLDER,
    UNKNOWN,
    Events,
    event_records,
    read_events,
    read_id,
)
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
        return merge(super().inherited(stored), {"model": {"spec": "auto"}})

    def make_task(self, manifest: Manifest, mesh: Mesh, batch_size: int) -> SequentialTask:
        if manifest["identity"]["data.train"] != self._known.fingerprint():
            remedy = "run the same `tpuframe train` again to rewrite it"
            raise UserError(f"{self.path / FOLDER} is not this checkpoint's; {remedy}.")
        return self.config.sequential_task(len(self._known.items), batch_size, mesh, SGD(0))

    def export_extras(self, folder: epath.Path) -> None:
        self._known.save_items(folder)

    def evaluate(self, file: str) -> tuple[dict[str, float], str]:
        """Ranks each user's last event in a log, given that user's others in it."""
        ranker = self._ranker
        events = self._read_log(file)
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
        return ranker.evaluate(held_out) | {"examples": len(held_out.targets)}, ""

    def predict(self, file: str, top: int | None = None) -> FileJob:
        """The items to follow each record's own list of them, or else its user's events."""
        data, top = self.config.data, top or DEFAULT_TOP
        bad, counts = BadRecords(data.skip_bad_records), collections.Counter[str]()
        read = functools.partial(event_records, file, data, [data.user_field])
        with contextlib.closing(read(optional=[data.item_field])) as records:
            # A blank may be an empty list or an event that lacks its item, so it decides nothing.
            cells = (record.get(data.item_field) for record in records)
            sample = next(itertools.filterfalse(_is_blank, cells), None)
        has_lists = _is_list(sample)
        events = self._known if sample is None or has_lists else self._read_log(file)
        if sample is None:
            logger.info("no record has %r, so users' histories are the run's", data.item_field)

        def history(record: Record) -> bytes:
            try:
                if has_lists:
                    return self._listed_history(record, counts).tobytes()
                user = events.user_numbers.get(read_id(data.user_field, record[data.user_field]))
            except BadRecord as cause:
                bad.add(record.where, cause)
                return b""
            return b"" if user is None else events.history(user).tobytes()

        def process(records: list[Record], first: int) -> list[dict[str, Any]]:
            histories = [history(record) for record in records]
            distinct = list(dict.fromkeys(histories))
            found = dict(zip(distinct, self._next_items(distinct, top), strict=True))
            counts["empty"] += sum(not found[each]["items"] for each in histories)
            return [found[each] for each in histories]

        def finish() -> None:
            _warn_of_unknown(counts["unknown"])
            if counts["empty"]:
                logger.warning(
                    "records with no items, since their history is unknown or holds every item: %s",
                    f"{counts['empty']:,}",
                )

        facts = {"exclude_seen": self.config.model.exclude_seen, "events": events.fingerprint()}
        settings = functools.partial(self.job_settings, top=top, **facts)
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
        numbers = np.frombuffer(b"".join(histories), np.int32)
        lengths = [len(history) // numbers.itemsize for history in histories]
        top = self._ranker.top_items(Ragged.from_lengths(numbers, lengths), k)
        chances, is_item = (
            np.exp(top.scores - top.log_normalizers[:, None]),
            np.isfinite(top.scores),
        )
        return [
            {
                "items": [self._known.item_id(item) for item in items[kept].tolist()],
                "scores": scores[kept].tolist(),
            }
            for items, scores, kept in zip(top.items, chances, is_item, strict=True)
        ]

    def _read_log(self, file: str) -> Events:
        events = read_events(file, self.config.data, "eval").numbered_like(self._known)
        _warn_of_unknown(int(np.sum(events.histories.values == UNKNOWN)))
        return events

    @functools.cached_property
    def _known(self) -> Events:
        return Events.load(self.path)

    @functools.cached_property
    def _ranker(self) -> Ranker:
        return Ranker(self.loaded.task, self.loaded.model)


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
