"""Streams records once into a temporary file of examples, from which batches are read.

Each host parses its share of the records, and the hosts exchange the compact results. So any host
can read any example, and a run's batches do not depend on the number of hosts.
"""

import dataclasses
import errno
import itertools
import logging
import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

import jax
import numpy as np
from jax.experimental import multihost_utils

from tpuframe.data.ragged import Ragged, offsets_of
from tpuframe.data.records.reader import find_parts
from tpuframe.data.records.record import BadRecords
from tpuframe.errors import DataError, RunError
from tpuframe.parallel import pod
from tpuframe.tasks.recommender.examples import Examples, Widths
from tpuframe.tasks.recommender.records import Encoder
from tpuframe.tasks.recsys.files import Names, as_tuple
from tpuframe.tasks.recsys.values import Progress

logger = logging.getLogger(__name__)

CHUNK_RECORDS = 4096


class Spool:
    """Chunks may arrive in any order. Examples are numbered in that of the files."""

    def __init__(self) -> None:
        self.widths: Widths | None = None
        self._words, self._offsets = self._temporary_file(), self._temporary_file()
        self._chunks: list[tuple[int, int, int, int]] = []
        self._count = self._size = 0
        _append(self._offsets, np.zeros(1, np.int64))

    def add(self, message: np.ndarray) -> int:
        """Takes a result of `_message`, with any padding after it. Returns its examples' count."""
        part, chunk, count, dense, bags, has_weights = message[:6].tolist()
        if not count:
            return 0
        if self.widths and self.widths.dense != dense:
            widths = f"{self.widths.dense} dense values, but others have {dense}"
            raise DataError(f"some records have {widths}; train on one host to find the line")
        self.widths = Widths(dense, bags, bool(has_weights))
        ends = message[6 : 6 + count].cumsum(dtype=np.int64)
        _append(self._words, message[6 + count :][: ends[-1]])
        _append(self._offsets, self._size + ends)
        self._chunks.append((part, chunk, self._count, count))
        self._count, self._size = self._count + count, self._size + int(ends[-1])
        return count

    def finish(self) -> "Dataset":
        _, _, self._stored_at, counts = np.array(sorted(self._chunks)).T
        self._firsts = offsets_of(counts)
        return Dataset(self, range(self._count))

    def read(self, numbers: np.ndarray) -> Examples:
        assert self.widths is not None
        chunks = np.searchsorted(self._firsts, numbers, side="right") - 1
        stored = numbers - self._firsts[chunks] + self._stored_at[chunks]
        firsts = np.flatnonzero(np.diff(stored, prepend=-2) != 1)  # Neighbours share one read.
        counts = np.diff(firsts, append=len(stored))
        offsets = _read(self._offsets, stored[firsts], counts + 1, np.int64)
        ends = (counts + 1).cumsum() - 1
        starts = offsets[ends - counts]
        words = _read(self._words, starts, offsets[ends] - starts, np.int32)
        lengths = np.delete(np.diff(offsets), ends[:-1])
        return Examples.from_rows(Ragged.from_lengths(words, lengths), self.widths)

    def _temporary_file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the spool)
        weakref.finalize(self, file.close)
        return file


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Consecutive examples of a spool."""

    spool: Spool
    span: range

    def __len__(self) -> int:
        return len(self.span)

    def take(self, numbers: np.ndarray) -> Examples:
        return self.spool.read(self.span.start + numbers)

    def chunks(self) -> Iterator[Examples]:
        for start in range(0, len(self), CHUNK_RECORDS):
            yield self.take(np.arange(start, min(start + CHUNK_RECORDS, len(self))))

    def split_at(self, count: int) -> tuple["Dataset", "Dataset"]:
        return Dataset(self.spool, self.span[:count]), Dataset(self.spool, self.span[count:])


def read_dataset(paths: Names, encoder: Encoder, split: str) -> Dataset:
    """All hosts call it. `split` is the part to take of a folder that has several."""
    spool, progress = Spool(), Progress("read")
    bad = BadRecords(encoder.data.skip_bad_records)
    own = own_messages(paths, encoder, split, bad, jax.process_index(), jax.process_count())
    while messages := _exchange(pod.on_each(lambda: next(own, None))):
        progress.add(pod.on_each(lambda: sum(map(spool.add, messages))))
    names = ", ".join(as_tuple(paths))
    if skipped := sum(pod.gather(bad.count)):
        logger.warning("skipped %s bad records of %s", f"{skipped:,}", names)
    if spool.widths is None:
        raise DataError(f"there is no usable record in {names}")
    encoder.dense_width = spool.widths.dense
    return spool.finish()


def own_messages(
    paths: Names, encoder: Encoder, split: str, bad: BadRecords, host: int, hosts: int
) -> Iterator[np.ndarray]:
    """Hosts take the files in turn. With too few files, those that share one take turns in it."""
    parts = find_parts(as_tuple(paths), encoder.data.file_options(), split)
    for number, part in enumerate(parts):
        if host not in (readers := range(number % hosts, hosts, len(parts))):
            continue
        unreadable = bad if host == readers[0] else BadRecords(bad.skip, quiet=True)
        records = encoder.records(part, unreadable)
        for chunk in itertools.count():
            if not (some := list(itertools.islice(records, CHUNK_RECORDS))):
                break
            if readers[chunk % len(readers)] == host:
                yield _message(number, chunk, encoder.encode(some, bad)[0])


def _message(part: int, chunk: int, examples: Examples) -> np.ndarray:
    rows, header = examples.to_rows(), [part, chunk, len(examples), *examples.widths]
    return np.concatenate([header, rows.lengths, rows.values], dtype=np.int32)


def _exchange(own: np.ndarray | None) -> list[np.ndarray]:
    """Every host's message; none once all have run out."""
    if not (longest := max(pod.gather(0 if own is None else len(own)))):
        return []
    own = np.zeros(0, np.int32) if own is None else own
    if jax.process_count() == 1:
        return [own]
    size = 1 << longest.bit_length()  # Each size is a compile.
    return list(multihost_utils.process_allgather(np.pad(own, (0, size - len(own)))))


def _append(file: IO[bytes], values: np.ndarray) -> None:
    try:
        file.write(values.tobytes())
        file.flush()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        remedy = "set TMPDIR to a folder with as much room as the data's text"
        raise RunError(f"the examples do not fit in {tempfile.gettempdir()}; {remedy}") from None


def _read(file: IO[bytes], starts: np.ndarray, counts: np.ndarray, dtype: type) -> np.ndarray:
    """Not through a memory map, whose pages would count as the process's memory."""
    size = np.dtype(dtype).itemsize
    spans = (counts * size).tolist(), (starts * size).tolist()
    return np.frombuffer(b"".join(map(os.pread, itertools.repeat(file.fileno()), *spans)), dtype)
