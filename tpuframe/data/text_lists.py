"""A field that lists any number of texts for each record, and how a corpus stores it.

A corpus holds one token sequence for each field of a record. For a list, that sequence is the
number of texts, the length of each, and then their tokens end to end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tpuframe.data.number_fields import byte_shift
from tpuframe.data.ragged import Ragged, offsets_of, positions_in

# As in `number_fields`, each byte of a count takes one entry.
_COUNT_BYTES = 4


@dataclass(frozen=True)
class TextLists(Ragged):
    """Lists of tokenised texts. Seen as a `Ragged`, sequence i is all of list i, end to end."""

    #: The texts of all lists, in order.
    texts: Ragged
    #: [lists]: how many texts each has.
    counts: np.ndarray

    @classmethod
    def of(cls, texts: Ragged, counts: np.ndarray | None = None) -> Self:
        """Without `counts`, each text is a list of its own."""
        counts = np.ones(len(texts), np.int64) if counts is None else counts
        return cls(texts.values, texts.offsets[offsets_of(counts)], texts, counts)

    @classmethod
    def joined(cls, parts: Sequence["TextLists"]) -> Self:
        """List i holds the texts of the first part's list i, then the second's, and so on."""
        owners = np.concatenate([part.owners for part in parts])
        texts = Ragged.concatenate([part.texts for part in parts])
        counts = np.sum([part.counts for part in parts], axis=0)
        return cls.of(texts.take(np.argsort(owners, kind="stable")), counts)

    @property
    def owners(self) -> np.ndarray:
        """[texts]: the index of the list that each text is in."""
        return np.repeat(np.arange(len(self)), self.counts)

    def sample(self, lists: np.ndarray, most: int, rng: np.random.Generator) -> "TextLists":
        """The lists with these indices. Of a longer one, `most` texts are drawn."""
        counts = self.counts[lists]
        owners, places = np.repeat(np.arange(len(lists)), counts), positions_in(counts)
        shuffled = np.lexsort((rng.random(len(owners)), owners))
        kept = np.sort(shuffled[places < most])
        indices = offsets_of(self.counts)[lists][owners] + places
        return TextLists.of(self.texts.take(indices[kept]), np.minimum(counts, most))


def end_to_end(*parts: Ragged) -> Ragged:
    """Sequence i is the first part's sequence i, then the second's, and so on."""
    joined = TextLists.joined([TextLists.of(part) for part in parts])
    return Ragged(joined.values, joined.offsets)


def encode_lists(lists: TextLists, eos_id: int) -> Ragged:
    def entries(numbers: np.ndarray) -> np.ndarray:
        return numbers.astype("<u4").view(np.uint8).astype(np.int32) + byte_shift(eos_id)

    counts = Ragged.from_lengths(entries(lists.counts), np.full(len(lists), _COUNT_BYTES))
    lengths = Ragged.from_lengths(entries(lists.texts.lengths), lists.counts * _COUNT_BYTES)
    return end_to_end(counts, lengths, lists)


def decode_lists(stored: Ragged, eos_id: int) -> TextLists:
    def numbers(starts: np.ndarray, how_many: np.ndarray) -> np.ndarray:
        entries = Ragged.from_slices(stored.values, starts, how_many * _COUNT_BYTES).values
        return (entries - byte_shift(eos_id)).astype(np.uint8).view("<u4").astype(np.int64)

    counts = numbers(stored.starts, np.ones(len(stored), np.int64))
    lengths = numbers(stored.starts + _COUNT_BYTES, counts)
    header = (1 + counts) * _COUNT_BYTES
    tokens = Ragged.from_slices(stored.values, stored.starts + header, stored.lengths - header)
    return TextLists.of(Ragged.from_lengths(tokens.values, lengths), counts)
