"""Searches mesh, remat and microbatches for the fastest step that fits."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterator
from typing import get_args

from tpuframe.errors import ConfigError
from tpuframe.parallel.chips import GIB, Chip
from tpuframe.parallel.memory import PRESETS, Remat
from tpuframe.parallel.mesh_config import (
    MeshConfig,
    divisors,
    even_meshes,
    shard_count,
    weight_shards,
)
from tpuframe.plan.planner import Plan
from tpuframe.run import RunConfig
from tpuframe.tasks.arithmetic import ROUGH_ERROR, Setting, guess, setting_of

logger = logging.getLogger(__name__)

# A compile takes minutes, so the search stops at either limit.
MAX_COMPILES = 8
MAX_FITTING = 3
# Arithmetic cannot tell apart settings whose times are within this factor.
_TOO_CLOSE_TO_CALL = 1.15
_REMATS: tuple[Remat, ...] = get_args(Remat)


class Candidates:
    """The settings of a placed config that may yet fit, the fastest by arithmetic first."""

    def __init__(self, config: RunConfig, chip: Chip) -> None:
        self.config, self.chip = config, chip
        self.guesses = {s: guess(config, s, chip) for s in _settings(config, chip)}
        self.remaining = sorted(self.guesses, key=lambda setting: self.guesses[setting].seconds)
        self.smallest = min(self.remaining, key=lambda setting: self.guesses[setting].peak_bytes)
        self._prune(1 - ROUGH_ERROR, chip.hbm_bytes_per_device)

    def learn(self, plan: Plan) -> None:
        """Drops what a plan shows to be too large, or needlessly frugal."""
        tried = setting_of(plan.step.config)
        if plan.step.has_tables:  # They are updated from whole batches.
            self.remaining = [s for s in self.remaining if s.microbatches == 1]
        if plan.fits:
            self.remaining = [s for s in self.remaining if not _is_as_frugal(s, tried)]
            return
        if not plan.memory.state_fits:
            can_help = plan.memory.evenly_split_state <= plan.memory.capacity
            self.remaining = [
                s for s in self.remaining if can_help and self._splits_further(s, tried)
            ]
            return
        self.remaining = [s for s in self.remaining if not _is_as_frugal(tried, s)]
        state, activations, _ = guess(self.config, tried, self.chip)
        scale = max(1 - ROUGH_ERROR, (plan.memory.peak - state) / activations)
        self._prune(scale, plan.memory.capacity)

    def _splits_further(self, setting: Setting, other: Setting) -> bool:
        """Whether `setting` may leave a device less of the weights and the optimizer state."""
        shards = [weight_shards(x.sizes, self.config.workload()) for x in (setting, other)]
        over_data = setting.memory.shard_optimizer_state > other.memory.shard_optimizer_state
        return shards[0] > shards[1] or over_data

    def _prune(self, activation_scale: float, capacity: int) -> None:
        def may_fit(setting: Setting) -> bool:
            state, activations, _ = self.guesses[setting]
            # A scale that was learnt from another setting must not rule out the last resort.
            scale = 1 - ROUGH_ERROR if setting == self.smallest else activation_scale
            return state + scale * activations <= capacity

        self.remaining = list(filter(may_fit, self.remaining))


def search(
    config: RunConfig,
    chip: Chip,
    plan_of: Callable[[RunConfig], Plan],
    with_time: Callable[[Plan], Plan] = lambda plan: plan,
) -> list[Plan]:
    """Every plan that was tried for a placed config, the best first.

    The config's own setting is among them unless arithmetic rules it out. The best is the fastest
    with collectives exposed or, if none fits, the one that comes nearest. `with_time` gives a plan
    that fits its estimate.
    """

    def timed_plan_of(setting: Setting) -> Plan:
        plan = plan_of(with_setting(config, setting))
        return with_time(plan) if plan.fits else plan

    candidates = Candidates(config, chip)
    plans: list[Plan] = []
    for setting in itertools.islice(_worth_compiling(candidates, plans), MAX_COMPILES):
        logger.info("trying %s", " ".join(overrides(config, setting)))
        try:
            plans.append(timed_plan_of(setting))
        except ConfigError as error:
            if setting == setting_of(config):
                raise
            logger.info("the task refuses it: %s", error)
            candidates.remaining.remove(setting)
        else:
            logger.info(_outcome(plans[-1]))
            candidates.learn(plans[-1])
    plans = plans or [timed_plan_of(candidates.smallest)]
    return sorted(plans, key=_rank)


def _outcome(plan: Plan) -> str:
    if not plan.fits:
        return f"it does not fit, by {plan.memory.shortfall / GIB:,.2f} GiB"
    fits = f"it fits in {'roughly ' if plan.is_rough else ''}{plan.memory.peak / GIB:.2f} GiB"
    if plan.estimate is None:
        return fits
    return f"{fits}; estimated step {plan.estimate.seconds_exposed * 1e3:,.2f} ms"


def _rank(plan: Plan) -> tuple[int, float]:
    if plan.estimate:
        return 0, plan.estimate.seconds_exposed
    config = plan.step.config
    return plan.memory.shortfall, guess(config, setting_of(config), plan.chip).seconds


def _worth_compiling(candidates: Candidates, plans: list[Plan]) -> Iterator[Setting]:
    """Looks again at `candidates` and `plans` for each setting, as the caller updates them."""
    if (own := setting_of(candidates.config)) in candidates.remaining:
        yield own
    while candidates.remaining:
        if any(p.is_rough and p.fits and p.memory.is_lower_bound for p in plans):
            return  # Arithmetic knows too little of this task to prefer another setting.
        fitting = [candidates.guesses[setting_of(p.step.config)] for p in plans if p.fits]
        setting = candidates.remaining[0]
        seconds = candidates.guesses[setting].seconds
        if len(fitting) == MAX_FITTING or any(
            seconds > _TOO_CLOSE_TO_CALL * g.seconds for g in fitting
        ):
            return
        yield setting


def with_setting(config: RunConfig, setting: Setting) -> RunConfig:
    return dataclasses.replace(
        config,
        tpu=dataclasses.replace(config.tpu, memory_optimization="custom"),
        memory=setting.memory,
        mesh=config.mesh.with_sizes(setting.sizes),
        train=dataclasses.replace(config.train, microbatches=setting.microbatches),
    )


def overrides(config: RunConfig, setting: Setting) -> list[str]:
    """The command-line words that give `config` this setting."""
    words = [f"mesh.{axis}={size}" for axis, size in setting.sizes.items()]
    if setting.length_shards == 1 and config.mesh.context not in ("auto", 1):
        words.append("mesh.context=1")
    words.append(f"train.microbatches={setting.microbatches}")
    preset = next((name for name, memory in PRESETS.items() if memory == setting.memory), None)
    if preset and config.memory is None:
        return [*words, f"tpu.memory_optimization={preset}"]
    values = dataclasses.asdict(setting.memory).items()
    custom = [f"memory.{key}={str(value).lower()}" for key, value in values]
    return [*words, "tpu.memory_optimization=custom", *custom]


def _settings(config: RunConfig, chip: Chip) -> Iterator[Setting]:
    own = setting_of(config)
    yield own
    memories = [dataclasses.replace(own.memory, shard_optimizer_state=True)]
    if config.row_work(own.memory, own.sizes["tensor"], chip):
        chunks = sorted({1, own.memory.loss_chunks, PRESETS["memory"].loss_chunks})
        memories = [
            dataclasses.replace(memories[0], remat=remat, loss_chunks=count)
            for remat, count in itertools.product(_REMATS, chunks)
        ]
    devices, batch = math.prod(own.sizes.values()), config.train.global_batch_size or 1
    for count in divisors(batch):
        workload = dataclasses.replace(config.workload(), microbatch_size=batch // count)
        for mesh in even_meshes(MeshConfig(), devices, config.tpu.num_slices, workload):
            if batch // count % shard_count(mesh.sizes(), "batch") == 0:
                yield from (Setting(mesh.sizes(), count, memory) for memory in memories)


def _is_as_frugal(setting: Setting, other: Setting) -> bool:
    """Whether, on the same mesh, `setting` does at least as much as `other` to save memory."""

    def savings(s: Setting) -> tuple[int, ...]:
        memory = s.memory
        remat = _REMATS.index(memory.remat)
        return s.microbatches, remat, memory.loss_chunks, memory.shard_optimizer_state

    same_mesh = setting.sizes == other.sizes
    return same_mesh and all(a >= b for a, b in zip(savings(setting), savings(other), strict=True))
