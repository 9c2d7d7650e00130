"""The search, against a stand-in for the compiler."""

import dataclasses
import types

import pytest

from tpuframe.parallel.chips import CHIPS, GIB
from tpuframe.plan import search
from tpuframe.plan.planner import Memory, Plan
from tpuframe.run import load_config
from tpuframe.tasks.arithmetic import ROUGH_ERROR, guess

V5E = CHIPS["v5e"]
SLICE = ["tpu.tpu_version=v5e", "tpu.pod_topology=2x4"]


def placed(*overrides):
    config = load_config("t5_1_1_base", [*SLICE, *overrides]).resolved()
    return config.placed(8, V5E)


def searched(config, activation_scale=1 - ROUGH_ERROR, with_time=lambda plan: plan):
    """Searches a chip on which activations are this multiple of what arithmetic says."""

    def plan_of(config):
        state, activations, seconds = guess(config, search.setting_of(config), V5E)
        memory = Memory(int(state + activation_scale * activations), 16 * GIB, int(state), 0)
        step = types.SimpleNamespace(config=config, has_tables=False)
        if memory.shortfall:
            return Plan(step, V5E, memory)
        return Plan(step, V5E, memory, "program", types.SimpleNamespace(seconds_exposed=seconds))

    return search.search(config, V5E, plan_of, with_time)


def test_with_room_to_spare_nothing_is_recomputed_or_split():
    config = placed("tpu.memory_optimization=memory", "train.microbatches=2")
    best, *others = (search.setting_of(plan.step.config) for plan in searched(config))
    assert (best.sizes["data"], best.microbatches, best.memory.remat) == (8, 1, "none")
    assert search.setting_of(config) in others


def test_the_estimate_of_the_finalists_overrules_arithmetic():
    def backwards(plan):
        estimate = types.SimpleNamespace(seconds_exposed=1 / plan.estimate.seconds_exposed)
        return dataclasses.replace(plan, estimate=estimate)

    by_arithmetic, by_estimate = (
        [search.setting_of(plan.step.config) for plan in plans]
        for plans in (searched(placed()), searched(placed(), with_time=backwards))
    )
    assert len(by_arithmetic) > 1 and by_estimate[-1] == by_arithmetic[0]


def test_arithmetic_prunes_before_anything_is_compiled():
    plans = searched(placed("tpu.batch_size_per_core=512"))
    assert all(plan.fits for plan in plans)
    assert len(plans) <= search.MAX_FITTING


def test_a_failed_compile_corrects_the_arithmetic():
    plans = searched(placed("tpu.batch_size_per_core=512"), activation_scale=6)
    assert plans[0].fits
    assert 1 <= sum(not plan.fits for plan in plans) <= 2


def test_a_large_model_is_split():
    best = searched(placed("model.preset=t5-1.1-xxl", "mesh.data=8", "tpu.batch_size_per_core=1"))[
        0
    ]
    assert best.fits
    assert best.step.config.mesh.data == 1


def test_when_nothing_fits_the_nearest_setting_is_planned():
    (plan,) = searched(placed("model.preset=t5-1.1-xxl", "optimizer.name=adamw"))
    assert not plan.fits
    assert plan.step.config.memory.remat == "full"


@pytest.mark.parametrize(("evenly_split", "can_help"), [(4 * GIB, True), (17 * GIB, False)])
def test_only_splitting_it_further_helps_a_state_that_is_too_large(evenly_split, can_help):
    config = placed("mesh.data=8")
    step = types.SimpleNamespace(config=config, has_tables=False)
    candidates = search.Candidates(config, V5E)
    candidates.learn(Plan(step, V5E, Memory(32 * GIB, 16 * GIB, 32 * GIB, 0, True, evenly_split)))
    assert bool(candidates.remaining) == can_help
    assert all(setting.sizes["data"] < 8 for setting in candidates.remaining)


def test_each_result_is_logged_as_it_arrives(caplog):
    caplog.set_level("INFO", "tpuframe")
    plans = searched(placed("tpu.batch_size_per_core=512"), activation_scale=6)
    assert caplog.text.count("it fits in") == sum(plan.fits for plan in plans)
    assert caplog.text.count("it does not fit") == sum(not plan.fits for plan in plans)


@pytest.mark.parametrize("words", [[], ["tpu.memory_optimization=custom", "memory.loss_chunks=2"]])
def test_overrides_reproduce_each_setting(words):
    config = placed(*words)
    for setting in search.Candidates(config, V5E).remaining[:16]:
        assert search.setting_of(placed(*words, *search.overrides(config, setting))) == setting
