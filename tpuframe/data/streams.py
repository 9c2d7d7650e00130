"""A stream is one source under one denoiser. It makes rows a window at a time.

A window is a pure function of its virtual shard and its number. So any process can make any
window, and a position in the data is just a window's number and a row within it.
"""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from tpuframe.data.config import DataConfig, Source
from tpuframe.data.corpus.base import Corpus
from tpuframe.data.corpus.encoding import RecordEncoder
from tpuframe.data.corpus.opening import find_sources, open_corpus
from tpuframe.data.objectives import ExampleMaker
from tpuframe.data.order import shuffled_blocks
from tpuframe.data.packing import Rows, make_rows
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.errors import ConfigError, DataError

# Enough rows to pack well and to spread NumPy's cost a call; few enough to resume at once.
_WINDOW_ROWS = 32
_MOST_WINDOW_TOKENS = 1 << 17
_FEWEST_WINDOW_BLOCKS = 4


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

    def window(self, shard: int, number: int, blocks: list[int]) -> Window:
        rng = np.random.default_rng([self._seed, shard, number])
        documents = self.blocks.read(blocks)
        examples = self.maker(documents.fields, rng)
        if not self._is_shuffled:
            examples = examples.take(rng.permutation(len(examples)))
        tally = Counter(
            examples=len(examples), truncated=examples.truncated, skipped=documents.tally["skipped"]
        )
        return Window(make_rows(examples, self.maker.lengths, pack=self._pack), tally)


def open_streams(config: DataConfig, tokenizer: Tokenizer, seed: int) -> list[Stream]:
    if config.train is None:
        raise ConfigError("data.train: is not set. Give a file, a folder, a glob or builtin:NAME")
    streams: list[Stream] = []
    for source in find_sources(config.train, config):
        makers, encoder = source_tools(source, config, tokenizer)
        corpus = open_corpus(source, encoder, config)
        for maker in makers:
            own_seed = np.random.SeedSequence([seed, len(streams)]).generate_state(1).item()
            streams.append(Stream(source, corpus, maker, pack=config.pack, seed=own_seed))
    return streams


def source_tools(
    source: Source, config: DataConfig, tokenizer: Tokenizer
) -> tuple[list[ExampleMaker], RecordEncoder]:
    """What turns a source's records into tokens, and its tokens into examples."""
    makers = [ExampleMaker(r, source.prefix, tokenizer, config.lengths()) for r in source.denoisers]
    limits = makers[0].limits if config.overlong == "error" else None
    return makers, RecordEncoder(tokenizer, source.fields, limits)
