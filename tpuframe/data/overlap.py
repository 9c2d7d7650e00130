"""Counts the held-out inputs that also occur in the training data, for whatever reason."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tpuframe.data.config import DataConfig
from tpuframe.data.corpus.streamed import StreamedCorpus
from tpuframe.data.corpus.tokens import TokenCorpus
from tpuframe.data.evaluation import EvalSet
from tpuframe.data.ragged import Ragged
from tpuframe.data.records import BadRecords
from tpuframe.data.streams import Stream, by_source
from tpuframe.errors import DataError

# A source that is read in place is searched only so far, which keeps the start of a run short.
_MOST_CHARACTERS = 64 << 20
_MOST_RECORDS = 500_000
_MOST_TOKENS = 1 << 23

#: An input as its text, or as the bytes of its token ids.
_Key = str | bytes


class Overlap(NamedTuple):
    """What one held-out set shares with the training data."""

    name: str
    shared: int
    total: int
    #: Whether all of the training data was searched.
    is_exact: bool

    def __str__(self) -> str:
        where = "the training data" if self.is_exact else "the searched part of the training data"
        found = f"{self.name}: {self.shared:,} of {self.total:,} eval inputs also occur in {where}"
        if not self.shared:
            return found
        return f"{found} ({self.shared / self.total:.1%}), so its scores may be too good"


def find_overlaps(
    streams: Sequence[Stream], sets: Sequence[EvalSet], config: DataConfig
) -> list[Overlap]:
    """Inputs are compared whole, without their prefix. For running text they are the documents."""
    keys = [_keys_of(part, streams[0]) for part in sets]
    wanted = {key for own in keys for pair in own for key in pair}
    found, is_exact = set[_Key](), True
    for stream, *_ in by_source(streams):
        for key in _training_inputs(stream, config):
            if key in wanted:
                found.add(key)
            is_exact = is_exact and key is not None
    return [
        Overlap(
            part.name or part.source.name,
            sum(not found.isdisjoint(pair) for pair in own),
            len(own),
            is_exact,
        )
        for part, own in zip(sets, keys, strict=True)
    ]


def _keys_of(part: EvalSet, stream: Stream) -> list[tuple[_Key, _Key]]:
    ids, texts = part.inputs
    texts = texts or list(map(stream.maker.framing.tokenizer.decode, ids))
    return list(zip(_as_bytes(ids), texts, strict=True))


def _training_inputs(stream: Stream, config: DataConfig) -> Iterator[_Key | None]:
    """A source's inputs in the form that is at hand, and then None if some were left out."""
    corpus, first = stream.corpus, stream.maker.converter.fields[0].name
    if isinstance(corpus, TokenCorpus) and corpus.in_memory:
        yield from _as_bytes(corpus.everything().fields[first])
        return
    if isinstance(corpus, StreamedCorpus):
        records, size = corpus.encoder.read(stream.source, config, BadRecords(True, quiet=True)), 0
        # A fault in the files is for training to report, when it gets there.
        with contextlib.suppress(DataError):
            for count, text in enumerate(map(corpus.encoder.holdout_key, records)):
                yield text
                if (size := size + len(text)) > _MOST_CHARACTERS or count > _MOST_RECORDS:
                    break
            else:
                return
    else:
        yield from _as_bytes(stream.blocks.read(stream.blocks.sample(_MOST_TOKENS)).fields[first])
    yield None


def _as_bytes(ids: Ragged) -> Iterator[bytes]:
    content, edges = ids.values.astype("<i4").tobytes(), (4 * ids.offsets).tolist()
    return map(content.__getitem__, map(slice, edges, edges[1:]))
