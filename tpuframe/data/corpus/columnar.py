"""Parquet and Arrow files too large to load. A block is a row group, or a piece of one."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import pyarrow

from tpuframe.data.config import DataConfig
from tpuframe.data.corpus.base import Blocks, Documents, evenly_spaced
from tpuframe.data.corpus.encoding import RecordEncoder
from tpuframe.data.corpus.streamed import StreamedCorpus
from tpuframe.data.records.columnar import RowGroup, read_row_group, records_in, row_groups
from tpuframe.data.records.files import DataFile
from tpuframe.data.records.record import BadRecords, Record

# The limit on the mean size of a block. Every virtual shard holds several in memory.
_LARGEST_GROUP = 4 << 20
# Larger row groups, such as those of about 100 MB that `datasets` writes, are cut to this size.
_PIECE = 1 << 20
_SAMPLES = 8

_LoadedGroup = tuple[RowGroup, list[pyarrow.RecordBatch]]


def find_row_groups(files: Sequence[DataFile]) -> list[RowGroup]:
    """The row groups of all files, or none if any file can only be read from its start."""
    if not all(file.format in ("parquet", "arrow") for file in files):
        return []
    with ThreadPoolExecutor(16) as threads:
        each = list(threads.map(row_groups, files))
    return [] if None in each else [group for found in each for group in found or ()]


def are_large(groups: Sequence[RowGroup]) -> bool:
    return sum(group.size for group in groups) > _LARGEST_GROUP * len(groups)


class ColumnarCorpus(StreamedCorpus):
    def __init__(self, groups: list[RowGroup], encoder: RecordEncoder, config: DataConfig) -> None:
        super().__init__(encoder, config)
        if are_large(groups):
            groups = [piece for group in groups for piece in group.pieces(_PIECE)]
        self._groups = groups
        self.is_remote = any("://" in group.file.path for group in groups)
        sampled = evenly_spaced(len(groups), _SAMPLES)
        sample: Documents = self._read(self._fetch(sampled))
        self._tokens_per_block = sample.tally["tokens"] / len(sampled) + 1
        digest = hashlib.sha256(repr([(x.rows_before, x.size) for x in groups]).encode())
        for field in sample.fields.values():
            digest.update(field.values.astype("<i4").tobytes())
        self._digest = digest.hexdigest()[:16]

    def fingerprint(self) -> str:
        return f"{len(self._groups)} row groups, sampled sha256 {self._digest}"

    def blocks(self, text_length: int) -> Blocks:
        return Blocks(len(self._groups), self._tokens_per_block, self._fetch, self._read)

    def _fetch(self, blocks: Sequence[int]) -> list[_LoadedGroup]:
        groups = map(self._groups.__getitem__, blocks)
        return [(group, read_row_group(group, self._fields)) for group in groups]

    def _records(self, blocks: list[_LoadedGroup], bad: BadRecords) -> Iterator[Record]:
        for group, batches in blocks:
            yield from records_in(batches, group.file, self._fields, bad, group.rows_before)
