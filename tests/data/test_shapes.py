"""A run gets the shape buckets whose compiles it will repay."""

import numpy as np
import pytest

from tpuframe.data.packing import Tiling
from tpuframe.data.shapes import CompileCost, Shape, assign_rows, choose_buckets
from tpuframe.parallel.chips import CHIPS
from tpuframe.plan.absent import slice_mesh
from tpuframe.tasks.text.batches import compile_cost

PADDED = Shape(16, (128, 128))
_RNG = np.random.default_rng(0)
LENGTHS = np.clip(_RNG.lognormal(2.5, 0.6, (600, 1)) * _RNG.uniform(0.7, 1.3, (600, 2)), 1, 128)
LENGTHS = LENGTHS.astype(int)
# About five padded steps.
COMPILE = 20_000


def positions(lengths):
    inputs, targets = lengths
    return inputs + targets + (inputs**2 + targets**2) / 4000


def shapes_for(compiles, sample=LENGTHS):
    return choose_buckets(sample, PADDED, 1, Tiling(), positions, compiles).shapes


def cost_of_runs(shapes, steps, runs):
    """Plays runs out on fresh draws, paying for each shape that a run meets."""
    drawn = LENGTHS[np.random.default_rng(1).integers(len(LENGTHS), size=(runs * steps, 16))]
    fits = [(assign_rows(drawn, shape.rows)[1] <= shape.lengths).all(1) for shape in shapes]
    taken = np.argmax(fits, axis=0).reshape(runs, steps)
    costs = np.array([rows * positions(lengths) for rows, lengths in shapes])
    return costs[taken].sum() + COMPILE * sum(len(set(run)) for run in taken)


def test_a_short_run_compiles_fewer_shapes_and_each_run_is_cheapest_with_its_own():
    short, long = (shapes_for(CompileCost(COMPILE, steps)) for steps in (100, 5000))
    assert len(short) == 2 < len(long) and short[-1] == long[-1] == PADDED
    assert cost_of_runs(short, 100, 20) < min(cost_of_runs(x, 100, 20) for x in (long, [PADDED]))
    assert cost_of_runs(long, 5000, 1) < cost_of_runs(short, 5000, 1)


def test_one_bucket_that_holds_every_step_needs_no_extra_compile():
    bucket, _ = shapes_for(CompileCost(1e12, 100), sample=LENGTHS % 8 + 1)
    assert bucket.rows * positions(bucket.lengths) < PADDED.rows * positions(PADDED.lengths) / 10


def test_examples_that_fill_their_rows_keep_the_padded_shape():
    assert shapes_for(CompileCost(0, 10**6), sample=np.full((9, 2), 128)) == [PADDED]


def test_a_compile_costs_a_slice_more_than_a_cpu_and_a_pod_more_than_a_slice():
    meshes = [(None, 1), (None, 8), (CHIPS["v5e"], 8), (CHIPS["v5e"], 256)]
    cpu, simulated, small, pod = (
        compile_cost(slice_mesh(chip, data=n), 1000, None).work for chip, n in meshes
    )
    assert cpu == simulated < small == pytest.approx(pod / 32)


def test_the_first_part_of_a_run_prices_shapes_as_the_whole_run_does():
    mesh = slice_mesh(None)
    assert compile_cost(mesh, 500, 5000) == compile_cost(mesh, 5000, None)
    assert compile_cost(mesh, 3, None).steps == compile_cost(mesh, 6, None).steps


def test_a_run_starts_in_one_roomy_shape_and_takes_up_another_after_each_compile():
    buckets = choose_buckets(LENGTHS, PADDED, 1, Tiling(), positions, CompileCost(COMPILE, 5000))
    *tight, roomy, _ = buckets.shapes
    assert len(tight) == 2 and buckets.delays[2:] == [0, 0]
    a_compile = COMPILE / (roomy.rows * positions(roomy.lengths))
    commonest_first = np.argsort(buckets.shares[:2])[::-1]
    delays = np.array(buckets.delays)[commonest_first]
    assert delays == pytest.approx([a_compile, 2 * a_compile], abs=1)


def test_a_trial_has_a_longer_runs_shapes_but_uses_only_those_that_it_repays():
    whole, trial, nearly_whole = (
        choose_buckets(LENGTHS, PADDED, 1, Tiling(), positions, CompileCost(COMPILE, 5000, steps))
        for steps in (None, 100, 4999)
    )
    assert trial.shapes == whole.shapes and nearly_whole == whole
    assert 0 < max(whole.delays) < 100 and trial.delays == [5000, 5000, 0, 0]
    assert trial.shares == pytest.approx([0, 0, sum(whole.shares[:3]), whole.shares[3]])
