"""A plan as the object that `--json` prints."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from tpuframe.parallel.chips import format_topology
from tpuframe.parallel.mesh_config import ALL_AXES
from tpuframe.plan.advice import advice
from tpuframe.plan.cost import Estimate, KernelCost
from tpuframe.plan.counts import Counts
from tpuframe.plan.planner import Plan
from tpuframe.plan.roofline import TIME_ERROR
from tpuframe.plan.search import overrides
from tpuframe.run import RunConfig
from tpuframe.tasks.arithmetic import ROUGH_ERROR, setting_of

FORMAT_VERSION = 1
_COST_KEYS = (
    *("cycles", "cycles_by_part", "kernels", "collective_bytes", "collective_bytes_by_kind"),
    *("background_copy_bytes", "compute_seconds", "collective_seconds"),
    *("compute_seconds_by_part", "counts", "compute_seconds_error", "ring_seconds"),
    *("collectives_hidden", "collectives_exposed"),
)


def summary(plan: Plan, config: RunConfig, price: float | None = None) -> dict[str, Any]:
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
        "mesh": mesh_sizes(step.mesh),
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
        "step_shapes": [{"shape": s.description, "share": s.share} for s in plan.shapes],
        "price": price,
        **dict.fromkeys(_COST_KEYS),
        **(_costs(plan, plan.estimate, price) if plan.estimate else {}),
        "warnings": [
            *_rough_warnings(plan),
            *plan.warnings,
            *(plan.estimate.warnings if plan.estimate else ()),
        ],
        "advice": [] if plan.fits else list(advice(plan, config)),
    }


def mesh_sizes(mesh: Mesh) -> dict[str, int]:
    return {axis: mesh.shape.get(axis, 1) for axis in ALL_AXES}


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


def _costs(plan: Plan, estimate: Estimate, price: float | None) -> dict[str, Any]:
    by_part = estimate.cycles_by(lambda operation: operation.part)
    clock = estimate.rates.cycles_per_second
    costs = {
        "collective_bytes": estimate.collective_bytes,
        "collective_bytes_by_kind": estimate.collective_bytes_by_kind,
        "compute_seconds": estimate.compute_seconds,
        "compute_seconds_by_part": {part: cycles / clock for part, cycles in by_part.items()},
        "collective_seconds": estimate.collective_seconds,
        "ring_seconds": estimate.ring_seconds,
        "collectives_hidden": _speeds(plan, estimate.seconds_hidden, price),
        "collectives_exposed": _speeds(plan, estimate.seconds_exposed, price),
    }
    if plan.counts:
        return costs | {"counts": counts_summary(plan.counts), "compute_seconds_error": TIME_ERROR}
    return costs | {
        "cycles": estimate.cycles,
        "cycles_by_part": by_part,
        "kernels": [kernel_summary(*pair) for pair in estimate.kernel_runs],
        "background_copy_bytes": estimate.background_bytes,
    }


def counts_summary(counts: Counts) -> dict[str, Any]:
    return {
        "flops": counts.flops,
        "collectives": counts.collectives_by_kind,
        "gathers": counts.gathers,
        "scatters": counts.scatters,
        "sorts": counts.sorts,
        "cumulative_scans": counts.cumulative_scans,
        "largest_arrays": {str(array): array.bytes for array in counts.largest_arrays()},
    }


def cost(seconds: float | None, chips: float, price: float | None) -> dict[str, float | None]:
    """What it takes to hold `chips` for so long, at `price` for a chip-hour."""
    if seconds is None:
        return {"chip_hours": None, "cost": None}
    hours = chips * seconds / 3600
    return {"chip_hours": hours, "cost": None if price is None else hours * price}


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


def _speeds(plan: Plan, seconds: float, price: float | None) -> dict[str, float | None]:
    step = plan.step
    to_finish = step.config.train.steps and step.config.train.steps * seconds
    peak_flops = step.mesh.size * plan.chip.flops_per_device
    return {
        "step_seconds": seconds,
        "tokens_per_second": step.tokens_per_step and step.tokens_per_step / seconds,
        "mfu": step.flops_per_step and step.flops_per_step / (peak_flops * seconds),
        "seconds_to_finish": to_finish,
        **cost(to_finish, step.mesh.size / plan.chip.devices, price),
    }
