"""A stream is one source under one denoiser. It makes rows a window at a time.

A window is a pure function of its virtual shard and its number. So any process can make any
window, and a position in the data is just a window's number and a row within it.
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
from tpuframe.data.objectives import ExampleMaker, Examples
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
    stream: int
    shard: int
    number: int
    blocks: list[int]


@dataclass(frozen=True)
class Window:
    rows: Rows
    #: Counts the examples, those truncated and the records skipped.
    tally: Counter[str]


class Sample(NamedTuple):
    documents: Documents
    examples: Examples
    #: How many times larger the corpus is.
    scale: float


class Stream:
    def __init__(
        self, source: Source, corpus: Corpus, maker: ExampleMaker, *, pack: bool, seed: int
    ) -> None:
        self.source = source
        self.corpus = corpus
        self.maker = maker
        self.weight = source.weight * maker.denoiser.share
        self.blocks = corpus.blocks(maker.text_length)
        self._pack = pack
        self._seed = seed
        is_pairs = maker.denoiser.kind == "pairs"
        if not self.blocks.count or (
            corpus.totals and not is_pairs and not corpus.totals["tokens"]
        ):
            raise DataError(f"there is no text in {source.name}")
        # Blocks of one pair are shuffled already, and left in order they make exact epochs.
        self._is_shuffled = is_pairs and corpus.in_memory
        row_tokens = sum(maker.lengths) if is_pairs else maker.text_length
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
        examples = self.maker(documents.fields, rng)
        if not self._is_shuffled:
            examples = examples.take(rng.permutation(len(examples)))
        tally = Counter(
            examples=len(examples), truncated=examples.truncated, skipped=documents.tally["skipped"]
        )
        return Window(self._rows(examples), tally)

    def sample(self) -> Sample:
        """The same part of the corpus on every host and for every seed."""
        # Text is never truncated, so only pairs are worth a full pass.
        blocks = self.blocks.sample(
            _SAMPLE_TOKENS_IN_MEMORY if self._is_shuffled else _SAMPLE_TOKENS
        )
        documents = self.blocks.read(blocks)
        examples = self.maker(documents.fields, np.random.default_rng(0))
        return Sample(documents, examples, self.blocks.count / len(blocks))

    def rows_per_epoch(self) -> float:
        """Exact for loaded pairs that are not packed, and otherwise from a sample."""
        if self._is_shuffled and not self._pack:
            return self.blocks.count
        count = min(
            1024, math.ceil(8 * _SAMPLE_TOKENS / self.blocks.tokens_each / self.window_blocks)
        )
        count = min(count, math.ceil(self.blocks.count / self.window_blocks))
        rows = sum(len(self.window(0, n, self.blocks_of(0, 1, n)).rows) for n in range(count))
        return rows * self.blocks.count / (count * self.window_blocks)

    def _rows(self, examples: Examples) -> Rows:
        lengths, start_id = self.maker.lengths, self.maker.start_id
        return make_rows(examples, lengths, pack=self._pack, start_id=start_id)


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
    makers = [ExampleMaker(r, source.prefix, tokenizer, config.lengths()) for r in source.denoisers]
    limits = makers[0].limits if config.overlong == "error" else None
    skipped_lists = side is not None and config.reader_version == 1 and config.skip_bad_records
    encoder = RecordEncoder(tokenizer, source.templates, limits, takes_lists=not skipped_lists)
    holdout = find_holdout(source, encoder, config, is_eval=side == "eval") if side else None
    return makers, replace(encoder, holdout=holdout)
