"""A plan as the object that `--json` prints."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tpuframe.parallel.chips import format_topology
from tpuframe.plan.advice import advice
from tpuframe.plan.arithmetic import ROUGH_ERROR, setting_of
from tpuframe.plan.cost import Estimate, KernelCost
from tpuframe.plan.planner import Plan
from tpuframe.plan.search import overrides
from tpuframe.run import RunConfig

FORMAT_VERSION = 1
_COST_KEYS = (
    *("cycles", "cycles_by_part", "kernels", "collective_bytes", "collective_bytes_by_kind"),
    *("background_copy_bytes", "compute_seconds", "collective_seconds"),
    *("collectives_hidden", "collectives_exposed"),
)


def summary(plan: Plan, config: RunConfig) -> dict[str, Any]:
    """What `--json` prints. `config` is the user's own, to which advice applies."""
    step, memory = plan.step, plan.memory
    topology = step.config.tpu.topology
    return {
        "format_version": FORMAT_VERSION,
        "fits": plan.fits,
        "rough": plan.is_rough,
        "chip": plan.chip.name,
        "topology": topology and format_topology(topology),
        "devices": step.mesh.size,
        "mesh": dict(step.mesh.shape),
        "attention": step.attention,
        "global_batch_size": step.config.train.global_batch_size,
        "microbatches": step.config.train.microbatches,
        "memory": dataclasses.asdict(step.config.memory_settings),
        "steps": step.config.train.steps,
        "peak_hbm_bytes": memory.peak,
        "peak_is_lower_bound": memory.is_lower_bound,
        "hbm_capacity_bytes": memory.capacity,
        "hbm_shortfall_bytes": memory.shortfall,
        "hbm_bytes": {key: getattr(memory, key) for key in ("weights", "optimizer", "activations")},
        **(_costs(plan, plan.estimate) if plan.estimate else dict.fromkeys(_COST_KEYS)),
        "warnings": list(plan.estimate.warnings) if plan.estimate else _rough_warnings(plan),
        "advice": [] if plan.fits else list(advice(plan, config)),
    }


def search_summary(plans: Sequence[Plan], config: RunConfig) -> dict[str, Any]:
    """What `--fit` adds, for plans with the best first."""
    tried = [
        {
            "overrides": overrides(config, setting_of(plan.step.config)),
            "fits": plan.fits,
            "peak_hbm_bytes": plan.memory.peak,
            "step_seconds": plan.estimate and plan.estimate.seconds_exposed,
        }
        for plan in plans
    ]
    return {"overrides": tried[0]["overrides"] if plans[0].fits else None, "tried": tried}


def _rough_warnings(plan: Plan) -> list[str]:
    memory = plan.memory
    if plan.is_rough and memory.is_lower_bound:
        return [
            "only the weights, their gradients and the optimizer's state are counted; this task's "
            "activations, its batch and any temporary copies come on top"
        ]
    if plan.is_rough and abs(memory.peak - memory.capacity) < ROUGH_ERROR * memory.capacity:
        return [f"the peak is within {ROUGH_ERROR:.0%} of the HBM, so the verdict may be wrong"]
    return []


def _costs(plan: Plan, estimate: Estimate) -> dict[str, Any]:
    return {
        "cycles": estimate.cycles,
        "cycles_by_part": estimate.cycles_by(lambda operation: operation.part),
        "kernels": [kernel_summary(*pair) for pair in estimate.kernel_runs],
        "collective_bytes": estimate.collective_bytes,
        "collective_bytes_by_kind": estimate.collective_bytes_by_kind,
        "background_copy_bytes": estimate.background_bytes,
        "compute_seconds": estimate.compute_seconds,
        "collective_seconds": estimate.collective_seconds,
        "collectives_hidden": _speeds(plan, estimate.seconds_hidden),
        "collectives_exposed": _speeds(plan, estimate.seconds_exposed),
    }


def kernel_summary(kernel: KernelCost, runs: int) -> dict[str, Any]:
    return {
        "name": kernel.call.name,
        "source": kernel.source,
        "runs": runs,
        "grid": list(kernel.call.grid),
        "steps": kernel.steps,
        "bundles_per_step": kernel.schedule and kernel.schedule.bundles_per_step,
        "compute_cycles": kernel.compute_cycles,
        "hbm_bytes": kernel.call.hbm_bytes,
        "hbm_cycles": kernel.hbm_cycles,
        "cycles": runs * kernel.cycles,
    }


def _speeds(plan: Plan, seconds: float) -> dict[str, float | None]:
    step = plan.step
    peak_flops = step.mesh.size * plan.chip.flops_per_device
    return {
        "step_seconds": seconds,
        "tokens_per_second": step.tokens_per_step and step.tokens_per_step / seconds,
        "mfu": step.flops_per_step and step.flops_per_step / (peak_flops * seconds),
        "seconds_to_finish": (step.config.train.steps or 0) * seconds,
    }
