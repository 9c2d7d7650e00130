"""Splits records into training and held-out ones by their text, so that every host agrees."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from tpuframe.errors import DataError


@dataclass(frozen=True)
class Holdout:
    """One side of the split. A text whose hash is under `cutoff` is held out."""

    cutoff: int
    is_eval: bool

    @classmethod
    def with_probability(cls, fraction: float, *, is_eval: bool) -> Self:
        """Holds out about this share of any texts, without seeing them first."""
        return cls(int(fraction * 2**64), is_eval)

    @classmethod
    def exactly(cls, fraction: float, texts: Iterable[str], *, is_eval: bool) -> Self:
        """Holds out this share of the given texts, except that equal ones stay together."""
        hashes = sorted(map(_hash, texts))
        last = hashes[max(1, round(fraction * len(hashes))) - 1]
        if last == hashes[-1]:
            raise DataError(
                f"data.holdout: {fraction} of {len(hashes):,} records leaves none to train on, as "
                "records with equal inputs stay together. Lower it, or set data.eval instead"
            )
        return cls(last + 1, is_eval)

    def keeps(self, text: str) -> bool:
        return (_hash(text) < self.cutoff) == self.is_eval


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
