"""What the loader needs from a corpus."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from tpuframe.data.features import Sequences

#: Some blocks as storage gives them, such as raw lines. Only their own corpus looks inside.
Fetched = Any


@dataclass(frozen=True)
class Documents:
    """Tokenised records of any kind: pairs as well as running text."""

    #: For each field of the objective, one sequence of token ids for each record, without EOS.
    fields: Sequences
    #: Counts "records", "tokens", "unknown" tokens, and "empty" and "skipped" records.
    tally: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Blocks:
    """A corpus cut into numbered blocks, the unit of shuffling. It is pickled for workers."""

    count: int
    #: The mean, which may be an estimate.
    tokens_per_block: float
    #: Reads blocks by their numbers. It mostly waits for storage, so a thread can run it ahead.
    fetch: Callable[[Sequence[int]], Fetched]
    #: Parses and tokenises what was fetched. None if `fetch` already returns `Documents`.
    decode: Callable[[Fetched], Documents] | None = None

    def read(self, blocks: Sequence[int], fetched: Fetched = None) -> Documents:
        """Fetches and decodes some blocks, or only decodes them if they are `fetched` already."""
        fetched = self.fetch(blocks) if fetched is None else fetched
        return self.decode(fetched) if self.decode else fetched

    def sample(self, tokens: int) -> list[int]:
        """Evenly spaced blocks that hold about this many tokens, or all of them."""
        return evenly_spaced(self.count, int(tokens / self.tokens_per_block) + 1)


class Corpus(Protocol):
    """The data of one source. `opening.open_corpus` chooses the implementation."""

    @property
    def totals(self) -> Counter[str] | None:
        """The tally of the whole corpus, if it is known without reading everything."""

    @property
    def in_memory(self) -> bool:
        """Whether reading is free, so that a block can be a single example."""

    @property
    def is_remote(self) -> bool:
        """Whether reading waits on the network."""

    def fingerprint(self) -> str:
        """Identifies the content but not its location, so that a run resumes on moved data."""

    def blocks(self, text_length: int) -> Blocks:
        """The blocks for an objective that takes `text_length` tokens of text at a time."""


def evenly_spaced(count: int, most: int) -> list[int]:
    """At most `most` evenly spaced numbers below `count`."""
    return np.linspace(0, count, min(count, most), endpoint=False, dtype=np.int64).tolist()
