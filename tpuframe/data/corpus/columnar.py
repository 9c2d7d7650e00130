"""Parquet and Arrow files too large to load. A block is one of their groups of rows."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tpuframe.data.config import DataConfig
from tpuframe.data.corpus.base import Blocks, Documents, spread
from tpuframe.data.corpus.encoding import RecordEncoder
from tpuframe.data.corpus.streamed import StreamedCorpus
from tpuframe.data.records.columnar import RowGroup, read_row_group, records_in, row_groups
from tpuframe.data.records.files import DataFile
from tpuframe.data.records.record import BadRecords, Record

# Each shard holds the examples of several groups at a time.
_LARGEST_GROUP = 4 << 20
_SAMPLES = 8


def find_row_groups(files: Sequence[DataFile]) -> list[RowGroup]:
    """Empty unless every file comes in groups that are small enough to read in place."""
    if not all(file.format in ("parquet", "arrow") for file in files):
        return []
    with ThreadPoolExecutor(16) as threads:
        each = list(threads.map(row_groups, files))
    groups = [group for found in each for group in found or ()]
    is_fit = None not in each and sum(group.size for group in groups) <= _LARGEST_GROUP * len(
        groups
    )
    return groups if is_fit else []


class ColumnarCorpus(StreamedCorpus):
    def __init__(self, groups: list[RowGroup], encoder: RecordEncoder, config: DataConfig) -> None:
        super().__init__(encoder, config)
        self._groups = groups
        self.is_remote = any("://" in group.file.path for group in groups)
        sampled = spread(len(groups), _SAMPLES)
        sample: Documents = self._read(self._fetch(sampled))
        self._tokens_each = sample.tally["tokens"] / len(sampled) + 1
        digest = hashlib.sha256(repr([(x.rows_before, x.size) for x in groups]).encode())
        for field in sample.fields.values():
            digest.update(field.values.astype("<i4").tobytes())
        self._digest = digest.hexdigest()[:16]

    def fingerprint(self) -> str:
        return f"{len(self._groups)} row groups, sampled sha256 {self._digest}"

    def blocks(self, text_length: int) -> Blocks:
        return Blocks(len(self._groups), self._tokens_each, self._fetch, self._read)

    def _fetch(self, blocks: Sequence[int]) -> list[tuple[RowGroup, Any]]:
        groups = map(self._groups.__getitem__, blocks)
        return [(group, read_row_group(group, self._fields)) for group in groups]

    def _records(self, blocks: list[tuple[RowGroup, Any]], bad: BadRecords) -> Iterator[Record]:
        for group, batches in blocks:
            yield from records_in(batches, group.file, self._fields, bad, group.rows_before)
