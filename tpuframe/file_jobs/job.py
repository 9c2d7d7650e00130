"""Runs a model of any task over the records of a file, in constant memory, and resumes."""

import contextlib
import dataclasses
import itertools
import json
import logging
import signal
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.experimental import multihost_utils

from tpuframe.data.records.record import TypedRow
from tpuframe.errors import Preempted, UserError
from tpuframe.file_jobs.result_files import (
    AsText,
    Position,
    ResultFile,
    Row,
    is_parquet,
    json_line,
    open_results,
)
from tpuframe.parallel import pod
from tpuframe.throttle import Throttle

logger = logging.getLogger(__name__)

_MOST_BATCHES_A_CHUNK = 16


@dataclasses.dataclass(frozen=True)
class FileJob:
    """On a pod, every host reads all records and processes them together; the first one writes."""

    records: Iterable[tuple[Row, Any]]
    """Each record's own fields, and what `process` needs of it. They are read once."""
    process: Callable[[list[Any], int], Sequence[Row]]
    """The new fields for some consecutive records, given the index of the first."""
    settings: Callable[[], Mapping[str, Any]]
    """All else that decides the results, as JSON values. A resume must find the same."""
    batch_size: int | Callable[[], int]
    """A function, if the devices must start first."""
    finish: Callable[[], None] = lambda: None
    """Reports on the records that this run has processed."""
    preview: Callable[[], Iterable[Row]] | None = None
    """Reads the records' own fields afresh, to learn before any work whether Parquet holds them."""
    as_text: AsText | None = None
    """How the output file holds a record with its result, where that is not as JSON."""
    is_temporary: bool = False
    """Whether the output only serves another job, so that the log need not name it."""

    def results(self) -> Iterator[tuple[Row, Any, Row]]:
        """For each record: its own fields, what `process` was given of it, and its new fields."""
        for first, chunk in self._chunks(self._opened(), 0):
            found = self.process([item for _, item in chunk], first)
            for (own, item), new in zip(chunk, found, strict=True):
                yield own, item, new
        self.finish()

    def run(self, out: str | None) -> None:
        """Adds the results that `out` still lacks or, with no `out`, prints them as JSON lines."""
        if out is None:
            merge = _Merger()
            for own, _, new in self.results():
                if pod.is_leader():
                    print(json_line(merge(own, new)), flush=True)
            return
        records = self._opened()
        if self.preview and is_parquet(out):
            from tpuframe.file_jobs.parquet import check_columns

            check_columns(out, self.preview)
        settings = json.loads(json.dumps(self.settings()))
        with contextlib.ExitStack() as stack:
            results = open_results(out, settings, self.as_text)
            file = pod.on_each(lambda: stack.enter_context(results) if pod.is_leader() else None)
            start = Position(*pod.gather(file and file.position)[0])
            self._write(records, out, file, start, stack.enter_context(_stoppable(out)))

    def _opened(self) -> Iterator[Any]:
        """Reads one record, so that a wrong path or field fails before the model loads."""
        records = iter(self.records)
        return itertools.chain(list(itertools.islice(records, 1)), records)

    def _write(
        self,
        records: Iterator[Any],
        out: str,
        file: ResultFile | None,
        start: Position,
        stop_if_asked: Callable[[], None],
    ) -> None:
        merge = _Merger()
        done = _after(Position(), itertools.islice(records, start.records))
        if done != start:
            raise UserError(
                f"{out} holds results for other records than the first {start.records:,} of this "
                f"input; choose another --out, or remove it and any {out}.parts to start again."
            )
        if start.records:
            logger.info("%s has %s results already", out, f"{start.records:,}")
        throttle = Throttle()
        for first, chunk in self._chunks(records, start.records):
            stop_if_asked()
            found = self.process([item for _, item in chunk], first)
            done = _after(done, chunk)
            if file:
                rows = [merge(own, new) for (own, _), new in zip(chunk, found, strict=True)]
                file.add(rows, done)
            if throttle.is_due():
                rate = throttle.per_second(done.records - start.records)
                logger.info("%s records done, %s a second", f"{done.records:,}", f"{rate:,.1f}")
        pod.on_each(lambda: file and file.complete())
        self.finish()
        if not self.is_temporary:
            logger.info("%s is complete, with %s results", out, f"{done.records:,}")

    def _chunks(self, records: Iterator[Any], first: int) -> Iterator[tuple[int, list[Any]]]:
        """Chunks start small, so that results soon appear. A resume cuts them at the same places.

        Their records therefore share the same batches, and give the same floats to the last bit.
        """
        least = self.batch_size() if callable(self.batch_size) else self.batch_size
        most = least * _MOST_BATCHES_A_CHUNK
        while chunk := list(itertools.islice(records, min(max(first, least), most))):
            yield first, chunk
            first += len(chunk)


@contextlib.contextmanager
def _stoppable(out: str) -> Iterator[Callable[[], None]]:
    """On SIGTERM, one process stops at once, and the hosts of a pod before the same chunk."""
    chunks = itertools.count()
    signals: list[int] = []
    in_pod = jax.distributed.is_initialized()  # Then JAX's runtime listens for the signal.

    def stop_if_asked() -> None:
        if multihost_utils.reached_preemption_sync_point(next(chunks)) if in_pod else signals:
            raise Preempted(f"stopped; the same command goes on with {out}")

    def on_signal(number: int, _frame: object) -> None:
        signals.append(number)
        stop_if_asked()

    with contextlib.ExitStack() as stack:
        if not in_pod and threading.current_thread() is threading.main_thread():
            replaced = signal.signal(signal.SIGTERM, on_signal)
            stack.callback(signal.signal, signal.SIGTERM, replaced or signal.SIG_DFL)
        yield stop_if_asked


def _after(position: Position, records: Iterable[tuple[Row, Any]]) -> Position:
    """`position` moved past `records`: their count, and the running checksum of their fields."""
    count, checksum = position
    for own, _ in records:
        count, checksum = count + 1, zlib.crc32(json_line(own).encode(), checksum)
    return Position(count, checksum)


class _Merger:
    """Puts new fields beside a record's own, none of which may be lost."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def __call__(self, own: Row, new: Row) -> Row:
        row, renamed = dict(own), {}
        for name in filter(own.__contains__, new):
            kept = name
            while kept in row:
                kept = f"original_{kept}"
            row[kept], renamed[name] = row.pop(name), kept
            if name not in self._reported:
                logger.warning("the records' own field %r is kept as %r", name, kept)
                self._reported.add(name)
        if not isinstance(own, TypedRow):
            return {**row, **new}
        return TypedRow({**row, **new}, own.batch, own.index, renamed)
