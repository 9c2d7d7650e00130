"""Runs a model of any task over the records of a file, in constant memory, and resumes."""

import contextlib
import dataclasses
import itertools
import json
import logging
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tpuframe.errors import UserError
from tpuframe.generation.result_files import Position, ResultFile, Row, json_line, open_results
from tpuframe.parallel import pod

logger = logging.getLogger(__name__)

_MOST_BATCHES_A_CHUNK = 16
_SECONDS_BETWEEN_REPORTS = 10


@dataclasses.dataclass(frozen=True)
class FileJob:
    """On a pod, every host reads all records and processes them together; the first one writes."""

    records: Iterable[tuple[Row, Any]]
    """Each record's own fields, and what `process` needs of it. They are read once."""
    process: Callable[[list[Any], int], Sequence[Row]]
    """The new fields for some consecutive records, given the index of the first."""
    settings: Callable[[], Mapping[str, Any]]
    """All else that decides the results, as JSON values. A resume must find the same."""
    batch_size: int
    finish: Callable[[], None] = lambda: None
    """Reports on the records that this run has processed."""

    def results(self) -> Iterator[tuple[Row, Any, Row]]:
        """Each record's two parts and its new fields, as they become known."""
        for first, chunk in self._chunks(iter(self.records), 0):
            found = self.process([item for _, item in chunk], first)
            yield from ((*record, new) for record, new in zip(chunk, found, strict=True))
        self.finish()

    def run(self, out: str | None) -> None:
        """Adds the results that `out` still lacks or, with no `out`, prints them as JSON lines."""
        if out is None:
            merge = _Merger()
            for own, _, new in self.results():
                if pod.is_leader():
                    print(json_line(merge(own, new)), flush=True)
            return
        settings = json.loads(json.dumps(self.settings()))
        with contextlib.ExitStack() as stack:
            file = pod.on_each(
                lambda: (
                    stack.enter_context(open_results(out, settings)) if pod.is_leader() else None
                )
            )
            self._write(out, file, Position(*pod.gather(file and file.position)[0]))

    def _write(self, out: str, file: ResultFile | None, start: Position) -> None:
        records, merge = iter(self.records), _Merger()
        done = _after(Position(), itertools.islice(records, start.records))
        if done != start:
            raise UserError(
                f"{out} holds results for other records than the first {start.records:,} of this "
                "input; choose another --out, or remove it to start again."
            )
        if start.records:
            logger.info("%s has %s results already", out, f"{start.records:,}")
        started_at = reported_at = time.monotonic()
        for first, chunk in self._chunks(records, start.records):
            found = self.process([item for _, item in chunk], first)
            done = _after(done, chunk)
            if file:
                rows = [merge(own, new) for (own, _), new in zip(chunk, found, strict=True)]
                file.add(rows, done)
            if (now := time.monotonic()) - reported_at > _SECONDS_BETWEEN_REPORTS:
                rate, reported_at = (done.records - start.records) / (now - started_at), now
                logger.info("%s records done, %s a second", f"{done.records:,}", f"{rate:,.1f}")
        pod.on_each(lambda: file and file.complete())
        self.finish()
        logger.info("%s is complete, with %s results", out, f"{done.records:,}")

    def _chunks(self, records: Iterator[Any], first: int) -> Iterator[tuple[int, list[Any]]]:
        """Chunks start small, so that results soon appear. A resume cuts them at the same places.

        Their records therefore share the same batches, and give the same floats to the last bit.
        """
        sizes = self.batch_size, self.batch_size * _MOST_BATCHES_A_CHUNK
        while chunk := list(itertools.islice(records, min(max(first, sizes[0]), sizes[1]))):
            yield first, chunk
            first += len(chunk)


def _after(position: Position, records: Iterable[tuple[Row, Any]]) -> Position:
    count, checksum = position
    for own, _ in records:
        count, checksum = count + 1, zlib.crc32(json_line(own).encode(), checksum)
    return Position(count, checksum)


class _Merger:
    """Puts new fields beside a record's own, none of which may be lost."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def __call__(self, own: Row, new: Row) -> Row:
        row = dict(own)
        for name in filter(own.__contains__, new):
            kept = name
            while kept in row:
                kept = f"original_{kept}"
            row[kept] = row.pop(name)
            if name not in self._reported:
                logger.warning("the records' own field %r is kept as %r", name, kept)
                self._reported.add(name)
        return {**row, **new}
