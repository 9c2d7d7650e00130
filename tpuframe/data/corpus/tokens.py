"""A corpus that is already tokenised: one long array, in memory or in a file."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO

import numpy as np

from tpuframe import storage
from tpuframe.data.corpus.base import Blocks, Documents
from tpuframe.data.corpus.encoding import RecordEncoder
from tpuframe.data.features import Field, Sequences, are_documents
from tpuframe.data.ragged import Ragged, offsets_of
from tpuframe.data.records.files import DataFile, read_ranges

OFFSET_TYPE = "<i8"

# A block of a file is large enough to be worth a request, and small enough to shuffle well.
_FILE_BLOCK_TOKENS = 4096


@dataclass(frozen=True)
class FileArray:
    """An array that stays in its file. Unlike a memory map, it adds nothing to resident memory."""

    file: DataFile
    dtype: str
    size: int

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        width = np.dtype(self.dtype).itemsize
        spans = [(self.file, start * width, min(stop, self.size) * width) for start, stop in ranges]
        return [np.frombuffer(content, self.dtype) for content in read_ranges(spans)]


@dataclass(frozen=True)
class TokenStats:
    """A tokenised corpus's size and checksum. The fields' names are keys of its manifest."""

    dtype: str
    num_tokens: int
    digest: str
    totals: Counter[str]
    #: The most tokens in each field.
    longest: tuple[int, ...]


@dataclass(frozen=True)
class TokenCorpus:
    """The token ids of every field of every record, end to end, with EOS after each field."""

    fields: tuple[Field, ...]
    #: [tokens]
    tokens: np.ndarray | FileArray
    #: [records + 1]: where each record starts, then the total. Running text has none, since it is
    #: read in blocks of equal size, whatever its documents.
    offsets: np.ndarray | FileArray | None
    stats: TokenStats
    eos_id: int

    @property
    def totals(self) -> Counter[str]:
        return self.stats.totals

    @property
    def in_memory(self) -> bool:
        return isinstance(self.tokens, np.ndarray)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.tokens, FileArray) and storage.is_remote(self.tokens.file.path)

    def fingerprint(self) -> str:
        layout = "" if self.in_memory else ", read in blocks"
        return f"{self.totals['records']} records, sha256 {self.stats.digest[:16]}{layout}"

    def blocks(self, text_length: int) -> Blocks:
        wanted = 0 if self.in_memory else _FILE_BLOCK_TOKENS
        if self.offsets is None:
            size = text_length * max(1, wanted // text_length)
            read = partial(self._read_text, size=size, max_shift=text_length)
            return Blocks(-(-self.tokens.size // size), size, read)
        records = self.offsets.size - 1
        size = max(1, wanted * records // self.tokens.size)
        read = partial(self._read_records, size=size)
        return Blocks(-(-records // size), size * self.tokens.size / records, read)

    def everything(self) -> Documents:
        tokens = _read(self.tokens, [(0, self.tokens.size)])[0]
        return Documents(self._split(tokens), self.totals)

    def _split(self, tokens: np.ndarray) -> Sequences:
        """Splits the tokens of whole records at each EOS, into one `Ragged` for each field."""
        is_end = tokens == self.eos_id
        lengths = np.diff(np.flatnonzero(is_end), prepend=-1) - 1
        every = Ragged.from_lengths(tokens[~is_end], lengths)
        if self.offsets is None:
            return {self.fields[0].name: every}
        return {
            field.name: every.take(slice(place, None, len(self.fields)))
            for place, field in enumerate(self.fields)
        }

    def _read_text(self, blocks: Sequence[int], size: int, max_shift: int) -> Documents:
        """Reads blocks of `size` tokens of running text.

        Each edge of a block moves back to the start of a document, if one is within `max_shift`
        tokens. So a document is cut only if it is too long for an example anyway.
        """
        ranges = [(max(0, block * size - max_shift), (block + 1) * size) for block in blocks]
        pieces = []
        end = np.array([self.eos_id], self.stats.dtype)
        for block, (first, _), tokens in zip(
            blocks, ranges, _read(self.tokens, ranges), strict=True
        ):
            starts = np.flatnonzero(tokens == self.eos_id) + 1
            edges = (block * size - first, len(tokens))
            start, stop = (_snap_to_document_start(edge, starts, max_shift) for edge in edges)
            pieces += [tokens[start:stop], end]
        return Documents(self._split(np.concatenate(pieces)))

    def _read_records(self, blocks: Sequence[int], size: int) -> Documents:
        """Reads blocks of `size` records."""
        assert self.offsets is not None
        indexes = _read(self.offsets, [(block * size, (block + 1) * size + 1) for block in blocks])
        pieces = _read(self.tokens, [(index.item(0), index.item(-1)) for index in indexes])
        return Documents(self._split(np.concatenate(pieces)))


def write_tokens(
    chunks: Iterable[Documents], encoder: RecordEncoder, tokens: IO[bytes], offsets: IO[bytes]
) -> TokenStats:
    """Writes the arrays of a `TokenCorpus`. For running text, `offsets` stays empty."""
    tokenizer = encoder.tokenizer
    dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    digest, totals, written = hashlib.sha256(), Counter[str](), 0
    longest: tuple[int, ...] = ()
    for documents in chunks:
        fields = list(documents.fields.values())
        lengths = np.stack([field.lengths for field in fields], axis=1)  # [records, fields]
        content = _interleave(fields, lengths, tokenizer.eos_id).astype(dtype)
        tokens.write(content.tobytes())
        digest.update(content.data)
        if not are_documents(encoder.fields):
            edges = written + offsets_of((lengths + 1).sum(axis=1))
            offsets.write(edges[1 if written else 0 :].astype(OFFSET_TYPE).tobytes())
        written += len(content)
        totals.update(documents.tally)
        longest = tuple(
            map(max, itertools.zip_longest(longest, lengths.max(0).tolist(), fillvalue=0))
        )
    return TokenStats(dtype, written, digest.hexdigest(), totals, longest)


def _interleave(fields: list[Ragged], lengths: np.ndarray, eos_id: int) -> np.ndarray:
    """The first record's fields, then the second's and so on, with EOS after each."""
    values = fields[0].values
    if len(fields) > 1:
        order = np.arange(lengths.size).reshape(len(fields), -1).T.ravel()
        values = Ragged.concatenate(fields).take(order).values
    return np.insert(values, np.cumsum(lengths), eos_id)


def _snap_to_document_start(edge: int, starts: np.ndarray, max_shift: int) -> int:
    before = starts.searchsorted(edge, "right")
    return (
        starts.item(before - 1) if before and starts.item(before - 1) > edge - max_shift else edge
    )


def _read(array: np.ndarray | FileArray, ranges: Sequence[tuple[int, int]]) -> list[np.ndarray]:
    if isinstance(array, FileArray):
        return array.read(ranges)
    return [array[start:stop] for start, stop in ranges]
