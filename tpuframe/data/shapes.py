"""Chooses the few shapes, each compiled once, into which the steps of a run are packed."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpuframe.data.packing import Tiling, round_up

#: The work of a row with this many input and target positions.
RowCost = Callable[[int, int], float]

# Beside the padded shape, which always fits.
_MOST_SHAPES = 3
# A shape must save this share of the work to be worth its compile.
_LEAST_GAIN = 0.04
_SIMULATED_GROUPS = 512
_LENGTHS_TRIED = 12
# Steps larger than any that were simulated: how much larger, and the share of them to allow for.
_SURGE, _SURGE_OF_LONGEST, _SURGE_SHARE = 1.25, 1.5, 0.005


class Shape(NamedTuple):
    """The rows that hold one group of examples."""

    rows: int
    input_length: int
    target_length: int


@dataclass(frozen=True)
class Ladder:
    """Shapes from the cheapest up. The last gives each example a row of the configured lengths."""

    shapes: list[Shape]
    #: The share of steps that each is expected to take.
    shares: list[float]

    def mean(self, cost: RowCost) -> float:
        each = (rows * cost(inputs, targets) for rows, inputs, targets in self.shapes)
        return sum(x * share for x, share in zip(each, self.shares, strict=True))


def slots(examples: int, rows: int) -> int:
    """The most examples in a row."""
    return 1 if rows == examples else min(examples, 4 * math.ceil(examples / rows))


def balance(lengths: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Deals out [groups, examples, 2] lengths: each group's longest first, to the emptiest row.

    Returns each example's row, and the input and target length that each group then needs.
    """
    groups, count, _ = lengths.shape
    if rows == count:
        return np.tile(np.arange(count), (groups, 1)), lengths.max(1)
    totals = np.maximum(lengths.sum(1), 1)
    order = np.argsort(-(lengths / totals[:, None]).max(2), axis=1, kind="stable")
    inputs, targets, members = np.zeros((3, groups, rows), np.int64)
    row_of, each = np.empty((groups, count), np.int64), np.arange(groups)
    for example in order.T:
        size = lengths[each, example]
        # Each side as a share of its total, in integers so that every machine deals alike.
        fullness = np.maximum(
            (inputs + size[:, :1]) * totals[:, 1:], (targets + size[:, 1:]) * totals[:, :1]
        )
        fullness[members == slots(count, rows)] = np.iinfo(np.int64).max
        row_of[each, example] = row = fullness.argmin(1)
        inputs[each, row] += size[:, 0]
        targets[each, row] += size[:, 1]
        members[each, row] += 1
    return row_of, np.stack([inputs.max(1), targets.max(1)], axis=1)


def choose_ladder(
    sample: np.ndarray, padded: Shape, groups: int, tiling: Tiling, cost: RowCost
) -> Ladder:
    """Simulates steps of `groups` groups, of `padded.rows` examples each, all in one shape.

    `sample` holds the [examples, 2] lengths to draw from. No shape exceeds `padded` in any way.
    """
    rng, cost = np.random.default_rng(0), functools.cache(cost)
    drawn = sample[rng.integers(len(sample), size=(_SIMULATED_GROUPS, padded.rows))]
    steps = rng.integers(_SIMULATED_GROUPS, size=(_SIMULATED_GROUPS, groups))
    limits = np.array(padded[1:])
    longest = np.minimum(limits, sample.max(0) * _SURGE_OF_LONGEST)
    shapes, fits = [padded], [np.ones(2 * len(steps), bool)]
    for rows in _row_counts(drawn.sum(1).mean(0) / limits, padded.rows, tiling.rows):
        needs = balance(drawn, rows)[1][steps].max(1)
        loads = drawn.sum(1)[steps].max(1) / rows
        surges = np.maximum(needs, longest)
        if rows < padded.rows:
            surges = np.maximum(surges, loads * _SURGE)
        needs = np.concatenate([needs, surges])
        sides = (_lengths(needs[:, side], padded[1 + side], tiling.length) for side in (0, 1))
        for lengths in itertools.product(*sides):
            shapes.append(Shape(rows, *lengths))
            fits.append((needs <= lengths).all(1))
    weights = np.repeat([1 - _SURGE_SHARE, _SURGE_SHARE], len(steps)) / len(steps)
    costs = np.array([rows * cost(inputs, targets) for rows, inputs, targets in shapes])
    table = np.where(fits, costs[:, None], costs[0]) / costs[0]
    chosen = [*sorted(_cheapest(table, weights), key=costs.__getitem__), 0]
    taken = np.array([fits[index][: len(steps)] for index in chosen]).argmax(0)
    shares = np.bincount(taken, minlength=len(chosen)) / len(steps)
    return Ladder([shapes[index] for index in chosen], shares.tolist())


def _row_counts(mean_rows: np.ndarray, most: int, multiple: int) -> list[int]:
    least = max(1.0, float(mean_rows.max()))
    counts = {round_up(math.ceil(least * 1.15**power), multiple) for power in range(-1, 13)}
    return sorted({min(count, most) for count in counts} | {most})


def _lengths(needs: np.ndarray, limit: int, multiple: int) -> list[int]:
    tried = np.linspace(needs.min(), min(needs.max(), limit), _LENGTHS_TRIED)
    return sorted({min(limit, round_up(max(1, math.ceil(x)), multiple)) for x in tried})


def _cheapest(table: np.ndarray, weights: np.ndarray) -> list[int]:
    """A few of [shapes, steps] costs, such that the cheapest of them at each step is cheap."""

    def best_beside(others: Sequence[int]) -> tuple[float, int]:
        means = (np.minimum(table, table[[0, *others]].min(0)) * weights).sum(1).round(9)
        return float(means.min()), int(means.argmin())

    chosen: list[int] = []
    least = 1.0
    while len(chosen) < _MOST_SHAPES:
        mean, added = best_beside(chosen)
        trial = [*chosen, added]
        for _ in range(3 * len(chosen)):  # Each in turn gives way to the best beside the rest.
            mean, added = best_beside(trial[1:])
            trial = [*trial[1:], added]
        if mean > least * (1 - _LEAST_GAIN):
            break
        chosen, least = trial, mean
    return chosen
