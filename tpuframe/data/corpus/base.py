"""What the loader needs from a corpus."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from tpuframe.data.features import Sequences


@dataclass(frozen=True)
class Documents:
    """Tokenised records: for each field of the objective, their ids without EOS.

    `tally` counts what was met in tokenising them: records, tokens, unknown, empty and skipped.
    """

    fields: Sequences
    tally: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Blocks:
    """A corpus cut into the numbered parts that are shuffled. It can be pickled."""

    count: int
    tokens_each: float
    #: Waits for storage, and computes little.
    fetch: Callable[[Sequence[int]], Any]
    #: Turns what was fetched into documents, unless it is that already.
    decode: Callable[[Any], Documents] | None = None

    def read(self, blocks: Sequence[int], fetched: Any = None) -> Documents:
        fetched = self.fetch(blocks) if fetched is None else fetched
        return self.decode(fetched) if self.decode else fetched

    def sample(self, tokens: int) -> list[int]:
        """Evenly spaced blocks that hold about this many tokens, or all of them."""
        return spread(self.count, int(tokens / self.tokens_each) + 1)


class Corpus(Protocol):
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
        """Describes the content, and nothing about where it is kept."""

    def blocks(self, text_length: int) -> Blocks:
        """The blocks for an objective that takes `text_length` tokens of text at a time."""


def spread(count: int, most: int) -> list[int]:
    """At most `most` evenly spaced numbers below `count`."""
    return np.linspace(0, count, min(count, most), endpoint=False, dtype=np.int64).tolist()
