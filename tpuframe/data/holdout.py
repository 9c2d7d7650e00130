"""Splits records into training and held-out ones by their text, so that every host agrees."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from tpuframe.errors import DataError


@dataclass(frozen=True)
class Holdout:
    """One side of the split. All sources of a mixture share it, so equal texts stay together."""

    is_eval: bool
    #: A text is held out if its hash is under `cutoff`, or is one of `hashes`.
    cutoff: int = 0
    hashes: frozenset[int] = frozenset()

    def with_probability(self, fraction: float) -> Self:
        """Also holds out about this share of any texts, without seeing them first."""
        return replace(self, cutoff=int(fraction * 2**64))

    def with_exactly(self, fraction: float, texts: Mapping[str, Iterable[str]]) -> Self:
        """Also holds out this share of each source's texts. `texts` has them by source name."""
        each = {name: sorted(map(_hash, own)) for name, own in texts.items()}
        lowest = (own[: max(1, round(fraction * len(own)))] for own in each.values())
        holdout = replace(self, hashes=self.hashes.union(*lowest))
        for name, own in each.items():
            if all(map(holdout._holds_out, own)):
                raise DataError(
                    f"data.holdout: {fraction} of {len(own):,} records leaves none to train on in "
                    f"{name}, as records with equal inputs stay together. Lower it, or set "
                    "data.eval instead"
                )
        return holdout

    def keeps(self, text: str) -> bool:
        return self._holds_out(_hash(text)) == self.is_eval

    def _holds_out(self, value: int) -> bool:
        return value < self.cutoff or value in self.hashes


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
