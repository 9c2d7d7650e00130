"""A stream turns the records of one source into the rows of batches, with one converter.

Most sources have one stream. UL2 mixes four converters, so it has four streams for each source.

A stream works one window at a time: it reads some shuffled blocks of the corpus, makes their
examples, shuffles those and packs them into rows. A window depends only on the seed, its virtual
shard (see `loader`) and its number. So any process can make any window, and a position in the data
is just a window's number and a row in it.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from tpuframe.data.config import DataConfig, Source
from tpuframe.data.corpus.base import Corpus, Documents, Fetched
from tpuframe.data.corpus.encoding import RecordEncoder
from tpuframe.data.corpus.opening import find_holdout, find_sources, open_corpus
from tpuframe.data.examples import Conversion, ExampleMaker
from tpuframe.data.packing import Rows, make_rows
from tpuframe.data.shortening import Shortening
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.errors import ConfigError, DataError

# A window has enough rows to pack well and to amortise NumPy's overhead for each call, and few
# enough that a resumed run makes its first batch at once.
_WINDOW_ROWS = 32
_MAX_WINDOW_TOKENS = 1 << 17
_MIN_WINDOW_BLOCKS = 4
# The size of the samples behind estimates, such as the number of steps in an epoch.
_SAMPLE_TOKENS = 1 << 17
_SAMPLE_TOKENS_IN_MEMORY = 1 << 22
# Up to this many blocks, an epoch's order is kept as a list. Beyond it, Grain's shuffle computes
# the order without memory. That is slow for few blocks, since it searches at least 65,536 indices:
# a look-up takes 8 microseconds among 100,000 blocks, but 9 milliseconds among 3.
_MOST_BLOCKS_LISTED = 4096


@dataclass(frozen=True)
class WindowTask:
    """Names a window, so that another process can make it."""

    #: The stream's index in the run's list of streams.
    stream: int
    shard: int
    #: Counts this shard's windows of this stream, from 0.
    number: int
    blocks: list[int]


@dataclass(frozen=True)
class Window:
    """The rows that were made from a few blocks."""

    rows: Rows
    #: Counts the examples and the records skipped.
    tally: Counter[str]
    #: The settings to which some record was cut, such as "data.input_length=128".
    exceeded_settings: list[str]


class Sample(NamedTuple):
    """A small part of a corpus, before and after conversion to examples."""

    documents: Documents
    converted: Conversion
    #: How many times larger than the sample the whole corpus is.
    scale: float


class Stream:
    """Makes any window of one corpus on request. It keeps no position: the loader does."""

    def __init__(
        self, source: Source, corpus: Corpus, maker: ExampleMaker, *, pack: bool, seed: int
    ) -> None:
        self.source = source
        self.corpus = corpus
        self.maker = maker
        self.blocks = corpus.blocks(maker.text_length)
        self._pack = pack
        self._seed = seed
        has_no_tokens = corpus.totals and not corpus.totals["tokens"]
        if not self.blocks.count or (maker.reads_documents and has_no_tokens):
            raise DataError(f"there is no text in {source.name}")
        # With one record in each block, the blocks' order already shuffles the examples. Keeping
        # that order means that each epoch holds every example exactly once.
        self._one_record_per_block = corpus.in_memory and not maker.reads_documents
        row_length = sum(group.length for group in maker.groups)
        row_tokens = maker.text_length if maker.reads_documents else row_length
        tokens = min(_WINDOW_ROWS * row_tokens, max(_MAX_WINDOW_TOKENS, 4 * row_tokens))
        self.window_blocks = max(
            _MIN_WINDOW_BLOCKS, math.ceil(tokens / self.blocks.tokens_per_block)
        )
        if self._one_record_per_block and not pack:
            self.window_blocks = _WINDOW_ROWS

    @property
    def weight(self) -> float:
        return self.source.weight * self.maker.converter.share

    def blocks_of(self, shard: int, num_shards: int, number: int) -> list[int]:
        """The blocks of a shard's window with this number.

        All shards share one shuffled order. Shard v of V takes its positions v, v + V, v + 2V, ...
        """
        first = shard + number * self.window_blocks * num_shards
        positions = range(first, first + self.window_blocks * num_shards, num_shards)
        return shuffled_blocks(self.blocks.count, self._seed, positions)

    def window(self, shard: int, number: int, blocks: list[int], fetched: Fetched = None) -> Window:
        """Makes a shard's window from its `blocks`, which may have been `fetched` already."""
        rng = np.random.default_rng([self._seed, shard, number])
        documents = self.blocks.read(blocks, fetched)
        converted = self.maker(documents.fields, rng)
        examples = converted.examples
        if not self._one_record_per_block:
            examples = examples.take(rng.permutation(len(examples)))
        rows = make_rows(examples, self.maker.groups, pack=self._pack)
        tally = Counter(examples=len(examples), skipped=documents.tally["skipped"])
        return Window(rows, tally, converted.exceeded_settings)

    def sample(self) -> Sample:
        """A sample of the corpus, which is the same on every host and for every seed."""
        # A larger sample counts truncated records better. Running text is never truncated.
        blocks = self.blocks.sample(
            _SAMPLE_TOKENS_IN_MEMORY if self._one_record_per_block else _SAMPLE_TOKENS
        )
        documents = self.blocks.read(blocks)
        converted = self.maker(documents.fields, np.random.default_rng(0))
        return Sample(documents, converted, self.blocks.count / len(blocks))

    @functools.cached_property
    def rows_per_epoch(self) -> float:
        """The rows of one pass: exact for unpacked records in memory, else an estimate."""
        if self._one_record_per_block and not self._pack:
            documents, converted, _ = self.sample()
            records = len(next(iter(documents.fields.values())))
            # An objective may leave records out, or make several examples of one.
            return self.blocks.count * len(converted.examples) / records
        count = min(
            1024, math.ceil(8 * _SAMPLE_TOKENS / self.blocks.tokens_per_block / self.window_blocks)
        )
        count = min(count, math.ceil(self.blocks.count / self.window_blocks))
        rows = sum(len(self.window(0, n, self.blocks_of(0, 1, n)).rows) for n in range(count))
        return rows * self.blocks.count / (count * self.window_blocks)


def open_streams(config: DataConfig, tokenizer: Tokenizer, seed: int) -> list[Stream]:
    """Opens every source of `data.train`, and gives each of its streams a seed of its own."""
    if config.train is None:
        raise ConfigError("data.train: is not set. Give a file, a folder, a glob or builtin:NAME")
    streams: list[Stream] = []
    sources = find_sources(config.train, config)
    for source, makers, encoder in source_pipelines(sources, config, tokenizer, "train"):
        corpus = open_corpus(source, encoder, config)
        own = []
        for number, maker in enumerate(makers, start=len(streams)):
            own_seed = np.random.SeedSequence([seed, number]).generate_state(1).item()
            own.append(Stream(source, corpus, maker, pack=config.packs_examples, seed=own_seed))
        if config.size_exponent and len(sources) > 1:
            weight = source.weight * rows_per_pass(own) ** config.size_exponent
            for stream in own:
                stream.source = replace(source, weight=weight)
        streams += own
    return streams


def rows_per_pass(streams: Iterable[Stream]) -> float:
    """The rows that these streams make of one pass over their sources."""
    return sum(stream.rows_per_epoch * stream.maker.converter.share for stream in streams)


def by_source(streams: Iterable[Stream]) -> list[list[Stream]]:
    """The streams of each source, which share its corpus."""
    return [list(own) for _, own in itertools.groupby(streams, lambda x: id(x.corpus))]


class Pipeline(NamedTuple):
    """What turns one source's records into examples."""

    source: Source
    #: One for each of the source's streams.
    makers: list[ExampleMaker]
    encoder: RecordEncoder


def source_pipelines(
    sources: Sequence[Source],
    config: DataConfig,
    tokenizer: Tokenizer,
    side: Literal["train", "eval"] | None,
) -> list[Pipeline]:
    """`side` says which side of the `data.holdout` split to read. None reads every record."""
    # Reader version 1 skipped a record with a list of targets, and its runs must resume alike.
    skipped_lists = side is not None and config.reader_version == 1 and config.skip_bad_records
    pipelines = []
    for source in sources:
        parts, lengths = source.converter.mixture(), config.lengths()
        makers = [ExampleMaker(part, source.prefix, tokenizer, lengths) for part in parts]
        encoder = RecordEncoder(
            tokenizer,
            source.converter.fields,
            source.templates,
            makers[0].framing.limits if config.overlong == "error" else None,
            allows_target_lists=not skipped_lists,
            shortening=Shortening.of_source(source, config, tokenizer),
            unnest=source.unnest,
            first_overlong=makers[0].first_overlong,
        )
        pipelines.append(Pipeline(source, makers, encoder))
    readers = [(x.source, x.encoder) for x in pipelines]
    holdout = find_holdout(readers, config, is_eval=side == "eval") if side else None
    return [x._replace(encoder=replace(x.encoder, holdout=holdout)) for x in pipelines]


def shuffled_blocks(count: int, seed: int, positions: range) -> list[int]:
    """The blocks at some positions of an endless order, which is shuffled anew for each epoch."""
    if count > _MOST_BLOCKS_LISTED:
        order = _grain_order(count, seed)
        return [order[position] for position in positions]
    return [
        _epoch_order(count, seed, position // count)[position % count] for position in positions
    ]


@functools.lru_cache(maxsize=64)
def _grain_order(count: int, seed: int) -> Sequence[int]:
    import grain

    return grain.MapDataset.range(count).shuffle(seed).repeat()


@functools.lru_cache(maxsize=256)
def _epoch_order(count: int, seed: int, epoch: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(count).tolist()
