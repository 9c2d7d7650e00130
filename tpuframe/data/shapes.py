"""Chooses the shape buckets: the few shapes, each compiled once, that steps are packed into.

A step's examples are divided into pools. The examples of a pool may share rows with each other,
because they belong to the same host and microbatch.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpuframe.data.packing import Tiling, round_up

#: The work of a row whose feature groups have these lengths.
RowCost = Callable[[tuple[int, ...]], float]

# The padded shape, which holds any step, comes on top of these.
_MOST_BUCKETS = 3
# However long the run, a bucket must save this share of the work: each program also takes memory.
_LEAST_GAIN = 0.04
_SIMULATED_POOLS = 512
# For each number of rows, about this many combinations of lengths are tried.
_COMBINATIONS_TRIED = 144
# A run will meet steps larger than any that were simulated. These say how many more tokens such
# an outlier has, how much longer its longest example is, and what share of steps to allow for.
_OUTLIER_TOKENS, _OUTLIER_LENGTH, _OUTLIER_SHARE = 1.25, 1.5, 0.005
# A run starts in the cheapest shape that holds this share of its steps.
_HELD_BY_FIRST_SHAPE = 0.98


class Shape(NamedTuple):
    """The rows that hold one pool of examples."""

    rows: int
    #: One for each feature group.
    lengths: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.rows} x {'/'.join(map(str, self.lengths))}"


class CompileCost(NamedTuple):
    """What compiling one more shape costs a run, and how long the run has to repay it."""

    work: float = 0.0
    """The work, in the units of a `RowCost`, that all devices could do during one compile."""
    steps: int = 1
    trial_steps: int | None = None
    """For a run that stops short of `steps`: how many it takes."""


FREE_COMPILES = CompileCost()


@dataclass(frozen=True)
class ShapeBuckets:
    """Shapes from the cheapest up. The last gives each example a row of the configured lengths."""

    shapes: list[Shape]
    #: The share of steps that each is expected to take.
    shares: list[float]
    #: How many steps pass before each may be used. It is compiled meanwhile.
    delays: list[int]

    def mean(self, cost: RowCost) -> float:
        """The expected cost of one pool of examples."""
        each = (rows * cost(lengths) for rows, lengths in self.shapes)
        return sum(x * share for x, share in zip(each, self.shares, strict=True))


def slots(examples: int, rows: int) -> int:
    """The most examples that a row may hold."""
    return 1 if rows == examples else min(examples, 4 * math.ceil(examples / rows))


def assign_rows(lengths: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Packs each pool's examples greedily: the longest goes first, into the emptiest row.

    `lengths` is [pools, examples, feature groups]. Returns each example's row, [pools, examples],
    and the lengths that each pool's rows then need, [pools, feature groups].
    """
    pools, count, groups = lengths.shape
    if rows == count:
        return np.tile(np.arange(count), (pools, 1)), lengths.max(1)
    # Each length as a share of its group's total, in integers so that every machine packs alike.
    shares = (lengths.astype(np.int64) << 32) // np.maximum(lengths.sum(1, keepdims=True), 1)
    longest_first = np.argsort(-shares.max(2), axis=1, kind="stable")
    used, used_shares = np.zeros((2, groups, pools, rows), np.int64)
    members = np.zeros((pools, rows), np.int64)
    row_of, each_pool = np.empty((pools, count), np.int64), np.arange(pools)
    for example in longest_first.T:
        share = shares[each_pool, example].T  # [feature groups, pools]
        fullness = (used_shares + share[..., None]).max(0)
        fullness[members == slots(count, rows)] = np.iinfo(np.int64).max
        row_of[each_pool, example] = row = fullness.argmin(1)
        used[:, each_pool, row] += lengths[each_pool, example].T
        used_shares[:, each_pool, row] += share
        members[each_pool, row] += 1
    return row_of, used.max(2).T


def choose_buckets(
    sample: np.ndarray,
    padded: Shape,
    pools: int,
    tiling: Tiling,
    cost: RowCost,
    compiles: CompileCost = FREE_COMPILES,
    together: int = 1,
) -> ShapeBuckets:
    """The shapes that make the run cheapest, counting both its steps and its compiles.

    It simulates steps of `pools` pools of `padded.rows` examples, whose lengths it draws from
    `sample`, [examples, feature groups]. A step's pools share a shape, no larger than `padded`.
    Runs of `together` entries of the sample are drawn as one, as a query comes with its documents.
    """
    rng, cost = np.random.default_rng(0), functools.cache(cost)
    runs = sample.reshape(-1, together, sample.shape[1])
    drawn = runs[rng.integers(len(runs), size=(_SIMULATED_POOLS, padded.rows // together))]
    drawn = drawn.reshape(_SIMULATED_POOLS, padded.rows, -1)
    steps = rng.integers(_SIMULATED_POOLS, size=(_SIMULATED_POOLS, pools))
    limits = np.array(padded.lengths)
    longest = np.minimum(limits, sample.max(0) * _OUTLIER_LENGTH)
    shapes, fits = [padded], [np.ones(2 * len(steps), bool)]
    for rows in _row_counts(drawn.sum(1).mean(0) / limits, padded.rows, tiling.rows):
        needs = assign_rows(drawn, rows)[1][steps].max(1)
        loads = drawn.sum(1)[steps].max(1) / rows
        outliers = np.maximum(needs, longest)
        if rows < padded.rows:
            outliers = np.maximum(outliers, loads * _OUTLIER_TOKENS)
        needs = np.concatenate([needs, outliers])
        for lengths in itertools.product(*_lengths_to_try(needs, padded.lengths, tiling.length)):
            shapes.append(Shape(rows, lengths))
            fits.append((needs <= lengths).all(1))
    weights = np.repeat([1 - _OUTLIER_SHARE, _OUTLIER_SHARE], len(steps)) / len(steps)
    costs = np.array([rows * cost(lengths) for rows, lengths in shapes])
    table = np.where(fits, costs[:, None], costs[0]) / costs[0]
    compile_in_steps = compiles.work / (pools * costs[0])
    cheapest = _cheapest_shapes(table, weights, compile_in_steps, compiles.steps)
    chosen = [*sorted(cheapest, key=costs.__getitem__), 0]
    holds = np.array([fits[index][: len(steps)] for index in chosen])
    shares = np.bincount(holds.argmax(0), minlength=len(chosen)) / len(steps)
    delays = _delays(holds.mean(1), shares, compiles.work / (pools * costs[chosen]))
    if compiles.trial_steps:  # A trial leaves out a tight shape that only a longer run would repay.
        gains = pools * shares * (costs[chosen[delays.index(0)]] - costs[chosen])
        for index, delay in enumerate(delays):
            if delay and gains[index] * (compiles.trial_steps - delay) < compiles.work:
                delays[index], holds[index] = max(delay, compiles.steps), False
        shares = np.bincount(holds.argmax(0), minlength=len(chosen)) / len(steps)
    return ShapeBuckets([shapes[index] for index in chosen], shares.tolist(), delays)


def _delays(held: np.ndarray, shares: np.ndarray, steps_per_compile: np.ndarray) -> list[int]:
    """A run starts in a roomy shape, and trains in it while the tighter ones compile in turn.

    Each argument has an entry for each shape: the share of steps that it could hold, the share that
    it will take in the end, and how many of its steps last as long as a compile.
    """
    first, delays = int(np.argmax(held >= _HELD_BY_FIRST_SHAPE)), [0] * len(held)
    for turn, index in enumerate(np.argsort(-shares[:first], kind="stable"), 1):
        delays[index] = math.ceil(turn * steps_per_compile[first])
    return delays


def _row_counts(mean_rows: np.ndarray, most: int, multiple: int) -> list[int]:
    least = max(1.0, float(mean_rows.max()))
    counts = {round_up(math.ceil(least * 1.15**power), multiple) for power in range(-1, 13)}
    return sorted({min(count, most) for count in counts} | {most})


def _lengths_to_try(needs: np.ndarray, limits: Sequence[int], multiple: int) -> list[list[int]]:
    """For each feature group, lengths that span what the [steps, feature groups] `needs` ask."""
    count = max(2, round(_COMBINATIONS_TRIED ** (1 / max(2, len(limits)))))
    tried = np.linspace(needs.min(0), np.minimum(needs.max(0), limits), count, axis=1)
    return [
        sorted({min(limit, round_up(max(1, math.ceil(x)), multiple)) for x in lengths})
        for lengths, limit in zip(tried, limits, strict=True)
    ]


def _cheapest_shapes(
    table: np.ndarray, weights: np.ndarray, compile_cost: float, run_steps: int
) -> list[int]:
    """The few shapes to add to shape 0, the padded one, given that each step takes its cheapest.

    `table` is [shapes, simulated steps], and `weights` says how likely each of those steps is.
    Its costs and `compile_cost` are in units of a padded step.
    """

    def best_addition(others: Sequence[int]) -> tuple[float, int]:
        """The least cost a step, compiles included, with one shape more; and that shape."""
        present = table[[0, *others]]
        is_taken = table < present.min(0)
        # [simulated steps, present shapes]: each step's weight, under the shape that it has now.
        weight_by_shape = np.eye(len(present))[present.argmin(0)] * weights[:, None]
        shares = np.column_stack([~is_taken @ weight_by_shape, is_taken @ weights])
        # A shape is compiled only once a step needs it, which a short run's steps may never do.
        compiles = np.minimum(1, shares * run_steps).sum(1)
        work = (np.minimum(table, present.min(0)) * weights).sum(1)
        # Rounded, so that machines that sum in another order still choose alike.
        costs = (work + (compiles - 1) * compile_cost / run_steps).round(9)
        return float(costs.min()), int(costs.argmin())

    chosen: list[int] = []
    least_cost = least_work = 1.0
    while len(chosen) < _MOST_BUCKETS:
        cost, added = best_addition(chosen)
        trial = [*chosen, added]
        # Local search: choose each bucket again with the others fixed.
        for _ in range(3 * len(chosen)):
            cost, added = best_addition(trial[1:])
            trial = [*trial[1:], added]
        work = (table[trial].min(0) * weights).sum().round(9)
        if cost >= least_cost or work > least_work * (1 - _LEAST_GAIN):
            break
        chosen, least_cost, least_work = trial, cost, work
    return chosen
