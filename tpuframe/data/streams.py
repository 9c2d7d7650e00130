"""A stream turns the records of one source into rows, in one way (UL2 has four streams a source).

It works a window at a time: it reads some shuffled blocks of the corpus, makes their examples,
shuffles those and packs them. A window depends only on the seed, its virtual shard and its number.
So any process can make any window, and a position in the data is a window's number and a row in it.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from tpuframe.data.config import DataConfig, Source
from tpuframe.data.corpus.base import Corpus, Documents
from tpuframe.data.corpus.encoding import RecordEncoder
from tpuframe.data.corpus.opening import find_holdout, find_sources, open_corpus
from tpuframe.data.examples import Conversion, ExampleMaker
from tpuframe.data.order import shuffled_blocks
from tpuframe.data.packing import Rows, make_rows
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.errors import ConfigError, DataError

# Enough rows to pack well and to spread NumPy's cost a call; few enough to resume at once.
_WINDOW_ROWS = 32
_MOST_WINDOW_TOKENS = 1 << 17
_FEWEST_WINDOW_BLOCKS = 4
_SAMPLE_TOKENS = 1 << 17
_SAMPLE_TOKENS_IN_MEMORY = 1 << 22


@dataclass(frozen=True)
class WindowTask:
    """Names a window, so that another process can make it."""

    stream: int
    shard: int
    number: int
    blocks: list[int]


@dataclass(frozen=True)
class Window:
    rows: Rows
    #: Counts the examples and the records skipped.
    tally: Counter[str]
    #: The settings to which some record was cut, such as "data.input_length=128".
    too_short: list[str]


class Sample(NamedTuple):
    documents: Documents
    converted: Conversion
    #: How many times larger the corpus is.
    scale: float


class Stream:
    def __init__(
        self, source: Source, corpus: Corpus, maker: ExampleMaker, *, pack: bool, seed: int
    ) -> None:
        self.source = source
        self.corpus = corpus
        self.maker = maker
        self.weight = source.weight * maker.converter.share
        self.blocks = corpus.blocks(maker.text_length)
        self._pack = pack
        self._seed = seed
        has_no_tokens = corpus.totals and not corpus.totals["tokens"]
        if not self.blocks.count or (maker.reads_documents and has_no_tokens):
            raise DataError(f"there is no text in {source.name}")
        # In memory, a block is a single record. The blocks' order then shuffles the examples, and
        # keeping that order makes every epoch exact.
        self._is_shuffled = corpus.in_memory and not maker.reads_documents
        row_length = sum(group.length for group in maker.groups)
        row_tokens = maker.text_length if maker.reads_documents else row_length
        tokens = min(_WINDOW_ROWS * row_tokens, max(_MOST_WINDOW_TOKENS, 4 * row_tokens))
        self.window_blocks = max(_FEWEST_WINDOW_BLOCKS, math.ceil(tokens / self.blocks.tokens_each))
        if self._is_shuffled and not pack:
            self.window_blocks = _WINDOW_ROWS

    def blocks_of(self, shard: int, num_shards: int, number: int) -> list[int]:
        """Shard v of V takes positions v, v + V, v + 2V and so on of one shuffled order."""
        first = shard + number * self.window_blocks * num_shards
        positions = range(first, first + self.window_blocks * num_shards, num_shards)
        return shuffled_blocks(self.blocks.count, self._seed, positions)

    def window(self, shard: int, number: int, blocks: list[int], fetched: Any = None) -> Window:
        rng = np.random.default_rng([self._seed, shard, number])
        documents = self.blocks.read(blocks, fetched)
        converted = self.maker(documents.fields, rng)
        examples = converted.examples
        if not self._is_shuffled:
            examples = examples.take(rng.permutation(len(examples)))
        rows = make_rows(examples, self.maker.groups, pack=self._pack)
        tally = Counter(examples=len(examples), skipped=documents.tally["skipped"])
        return Window(rows, tally, converted.too_short)

    def sample(self) -> Sample:
        """The same part of the corpus on every host and for every seed."""
        # Running text is never truncated, so only whole records are worth a full pass.
        blocks = self.blocks.sample(
            _SAMPLE_TOKENS_IN_MEMORY if self._is_shuffled else _SAMPLE_TOKENS
        )
        documents = self.blocks.read(blocks)
        converted = self.maker(documents.fields, np.random.default_rng(0))
        return Sample(documents, converted, self.blocks.count / len(blocks))

    def rows_per_epoch(self) -> float:
        """Exact for loaded records that are not packed, and otherwise from a sample."""
        if self._is_shuffled and not self._pack:
            documents, converted, _ = self.sample()
            records = len(next(iter(documents.fields.values())))
            # An objective may leave records out, or make several examples of one.
            return self.blocks.count * len(converted.examples) / records
        count = min(
            1024, math.ceil(8 * _SAMPLE_TOKENS / self.blocks.tokens_each / self.window_blocks)
        )
        count = min(count, math.ceil(self.blocks.count / self.window_blocks))
        rows = sum(len(self.window(0, n, self.blocks_of(0, 1, n)).rows) for n in range(count))
        return rows * self.blocks.count / (count * self.window_blocks)


def open_streams(config: DataConfig, tokenizer: Tokenizer, seed: int) -> list[Stream]:
    if config.train is None:
        raise ConfigError("data.train: is not set. Give a file, a folder, a glob or builtin:NAME")
    streams: list[Stream] = []
    for source in find_sources(config.train, config):
        makers, encoder = source_tools(source, config, tokenizer, "train")
        corpus = open_corpus(source, encoder, config)
        for maker in makers:
            own_seed = np.random.SeedSequence([seed, len(streams)]).generate_state(1).item()
            streams.append(Stream(source, corpus, maker, pack=config.pack, seed=own_seed))
    return streams


def source_tools(
    source: Source, config: DataConfig, tokenizer: Tokenizer, side: Literal["train", "eval"] | None
) -> tuple[list[ExampleMaker], RecordEncoder]:
    """What turns a source's records into tokens, and its tokens into examples.

    `side` is the part of `data.holdout` that is wanted, if it applies to the source.
    """
    parts, lengths = source.converter.mixture(), config.lengths()
    makers = [ExampleMaker(part, source.prefix, tokenizer, lengths) for part in parts]
    limits = makers[0].framing.limits if config.overlong == "error" else None
    skipped_lists = side is not None and config.reader_version == 1 and config.skip_bad_records
    encoder = RecordEncoder(
        tokenizer, source.converter.fields, source.templates, limits, takes_lists=not skipped_lists
    )
    holdout = find_holdout(source, encoder, config, is_eval=side == "eval") if side else None
    return makers, replace(encoder, holdout=holdout)
