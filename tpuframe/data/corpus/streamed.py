"""Corpora that stay where they are, and are tokenised a block at a time."""

import abc
import bisect
import hashlib
import io
import itertools
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tpuframe import storage
from tpuframe.data.config import DataConfig
from tpuframe.data.corpus.base import Blocks, Documents, Fetched, evenly_spaced
from tpuframe.data.corpus.encoding import RecordEncoder
from tpuframe.data.records.files import HUB, DataFile, compression_of, read_ranges
from tpuframe.data.records.indexed import IndexedRecords
from tpuframe.data.records.line_formats import is_json_document, read_lines
from tpuframe.data.records.lines import (
    HEAD_SIZE,
    decode_lines,
    detect_encoding,
    ends_lines_with_cr,
    text_lines,
)
from tpuframe.data.records.record import MAX_RECORD_SIZE, BadRecords, Fields, Record

_BLOCK_BYTES = 16 << 10
# A block's last line usually runs past its end, so this many more bytes are read with it.
_LOOK_AHEAD = 2 << 10
# Remote reads look further, since a second request costs more than the extra bytes.
_REMOTE_LOOK_AHEAD = 48 << 10
_BYTES_PER_SUBWORD = 4
_SAMPLES = 64
_LONGEST_NESTED_LINE = 4 << 20


class _Block(NamedTuple):
    file: DataFile
    offset: int
    lines: bytes


class StreamedCorpus(abc.ABC):
    """A subclass says what a block is and reads its records. This class tokenises them."""

    totals = None
    in_memory = False
    is_remote = False

    def __init__(self, encoder: RecordEncoder, config: DataConfig) -> None:
        self.encoder = encoder
        self._config = config
        self._fields = encoder.wanted

    def _read(self, blocks: Fetched) -> Documents:
        bad = BadRecords(self._config.skip_bad_records, quiet=True)
        documents = self.encoder.encode(list(self.encoder.kept(self._records(blocks, bad))))
        documents.tally.update(skipped=bad.count)
        return documents

    @abc.abstractmethod
    def _records(self, blocks: Fetched, bad: BadRecords) -> Iterator[Record]:
        """The records of some blocks."""


class IndexedCorpus(StreamedCorpus):
    """ArrayRecord files or a Grain source. A block is one record."""

    def __init__(
        self,
        indexed: IndexedRecords,
        encoder: RecordEncoder,
        config: DataConfig,
        files: Sequence[DataFile] = (),
    ) -> None:
        super().__init__(encoder, config)
        self._indexed = indexed
        self._files = [file for file in files if not storage.is_remote(file.path)]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for field in self._sample().fields.values():
            digest.update(field.values.astype("<i4").tobytes())
        return f"{len(self._indexed)} records, sampled sha256 {digest.hexdigest()[:16]}"

    def blocks(self, text_length: int) -> Blocks:
        tokens_per_block = self._sample().tally["tokens"] / max(
            1, min(len(self._indexed), _SAMPLES)
        )
        return Blocks(len(self._indexed), tokens_per_block + 1, self._read)

    def _sample(self) -> Documents:
        return self._read(evenly_spaced(len(self._indexed), _SAMPLES))

    def _records(self, blocks: Sequence[int], bad: BadRecords) -> Iterator[Record]:
        # Checking every file on every read would be slow, so each read checks a few of them.
        stride = 1 + len(self._files) // _SAMPLES
        for file in self._files[sum(blocks) % stride :: stride]:
            file.check_unchanged()
        return self._indexed.read(blocks, self._fields, bad)


class LineCorpus(StreamedCorpus):
    """Large text or JSONL files. A block is the lines that start within a range of bytes, so a
    host finds its share without an index and without reading the rest."""

    def __init__(
        self, files: Sequence[DataFile], encoder: RecordEncoder, config: DataConfig
    ) -> None:
        super().__init__(encoder, config)
        self._files = files
        counts = (-(-file.size // _BLOCK_BYTES) for file in files)
        self._first_blocks = [0, *itertools.accumulate(counts)]
        self._encodings: dict[str, str] = {}
        self.is_remote = any(storage.is_remote(file.path) for file in files)

    @staticmethod
    def can_read(files: Sequence[DataFile], fields: Fields, config: DataConfig) -> bool:
        is_line_a_record = config.documents == "line" and fields.fit_a_line
        if not is_line_a_record and any(file.format == "text" for file in files):
            return False
        # With `data.unnest`, one line may hold the whole data set.
        if fields.unnest and b"\n" not in files[0].read(0, _LONGEST_NESTED_LINE).rstrip():
            return False
        # Threads hide the delay of asking Cloud Storage about a thousand files.
        with ThreadPoolExecutor(16) as threads:
            return all(threads.map(_is_line_based, files))

    def fingerprint(self) -> str:
        sizes = [file.size for file in self._files]
        names = tuple(dict.fromkeys(x for t in self.encoder.templates.values() for x in t.fields))
        digest = hashlib.sha256(repr((sizes, names)).encode())
        starts = map(self._locate, evenly_spaced(self._first_blocks[-1], _SAMPLES))
        digest.update(b"".join(read_ranges([(f, at, at + _BLOCK_BYTES) for f, at in starts])))
        return f"{len(sizes)} files, {sum(sizes)} bytes, sampled sha256 {digest.hexdigest()[:16]}"

    def blocks(self, text_length: int) -> Blocks:
        bytes_per_token = 1 if self.encoder.tokenizer.kind == "bytes" else _BYTES_PER_SUBWORD
        mean_bytes = sum(file.size for file in self._files) / self._first_blocks[-1]
        return Blocks(self._first_blocks[-1], mean_bytes / bytes_per_token, self._fetch, self._read)

    def _locate(self, block: int) -> tuple[DataFile, int]:
        index = bisect.bisect_right(self._first_blocks, block) - 1
        return self._files[index], (block - self._first_blocks[index]) * _BLOCK_BYTES

    def _fetch(self, blocks: Sequence[int]) -> list[_Block]:
        starts = list(map(self._locate, blocks))
        look_ahead = _REMOTE_LOOK_AHEAD if self.is_remote else _LOOK_AHEAD
        # A line starts just after a newline, so each range begins one byte early.
        ranges = [(f, max(0, at - 1), at + _BLOCK_BYTES + look_ahead) for f, at in starts]
        for file, _ in starts:
            if file.path not in self._encodings:
                self._encodings[file.path] = detect_encoding(file, self._config.encoding, search=0)
        return [
            _Block(file, *_lines_starting_in(file, start, start + _BLOCK_BYTES, content))
            for (file, start), content in zip(starts, read_ranges(ranges), strict=True)
        ]

    def _records(self, blocks: Sequence[_Block], bad: BadRecords) -> Iterator[Record]:
        for file, offset, content in blocks:
            encoding = self._encodings[file.path]
            split = text_lines if file.format == "text" else decode_lines
            lines = split(io.BytesIO(content), encoding)
            yield from read_lines(file, lines, encoding, self._fields, bad, offset)


def _is_line_based(file: DataFile) -> bool:
    """Whether a newline byte, found anywhere in the file, is the end of a record."""
    # The hub limits the rate of requests, so it cannot serve small blocks.
    if file.format not in ("text", "jsonl") or file.path.startswith(HUB):
        return False
    head = file.read(0, HEAD_SIZE)
    is_wide = b"\0" in head[:256] or head.startswith((BOM_UTF16_LE, BOM_UTF16_BE))
    if is_wide or compression_of(head):
        return False
    text = head.decode("utf-8-sig", "replace")
    is_document = file.format == "jsonl" and is_json_document(text.lstrip().partition("\n")[0])
    return not is_document and not ends_lines_with_cr(text)


def _lines_starting_in(file: DataFile, start: int, stop: int, content: bytes) -> tuple[int, bytes]:
    """The offset and the bytes of the whole lines that start between `start` and `stop`.

    `content` was read from one byte before `start`. More is read if the last line runs past it.
    """
    first = max(0, start - 1)
    begin = content.find(b"\n", 0, stop - 1 - first) + 1 if start else 0
    if start and not begin:
        return start, b""
    while (end := content.find(b"\n", stop - 1 - first) + 1) == 0:
        reached = first + len(content)
        # A character takes at most four bytes, so past this the line will be refused as too long.
        if reached >= file.size or len(content) > 4 * MAX_RECORD_SIZE + _BLOCK_BYTES:
            return first + begin, content[begin:]
        if not (more := file.read(reached, reached + len(content))):
            raise file.changed()
        content += more
    return first + begin, content[begin:end]
