"""The seeded order in which a corpus's blocks are visited, epoch after epoch."""

import functools
from typing import Any

import numpy as np

# Grain's shuffle needs no memory, but it searches 65,536 indices or more for each of ours: a
# look-up takes 8 microseconds among 100,000 blocks and 9 milliseconds among 3.
_MOST_BLOCKS_LISTED = 4096


def shuffled_blocks(count: int, seed: int, positions: range) -> list[int]:
    """The blocks at some positions of an endless sequence that has each once an epoch."""
    if count > _MOST_BLOCKS_LISTED:
        order = _grain_order(count, seed)
        return [order[position] for position in positions]
    return [_epoch(count, seed, position // count)[position % count] for position in positions]


@functools.lru_cache(maxsize=64)
def _grain_order(count: int, seed: int) -> Any:
    import grain

    return grain.MapDataset.range(count).shuffle(seed).repeat()


@functools.lru_cache(maxsize=256)
def _epoch(count: int, seed: int, epoch: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(count).tolist()
