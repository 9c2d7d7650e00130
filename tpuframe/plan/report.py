"""A plan as JSON and as text."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from tpuframe.parallel.chips import GIB, format_topology
from tpuframe.plan.cost import Estimate, KernelCost
from tpuframe.plan.planner import Plan
from tpuframe.plan.profile import parts_table, table
from tpuframe.plan.search import Candidates, overrides, setting_of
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
        "warnings": list(plan.estimate.warnings) if plan.estimate else [],
        "advice": [] if plan.fits else list(_advice(plan, config)),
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


def _advice(plan: Plan, config: RunConfig) -> Iterator[str]:
    candidates = Candidates(plan.step.config, plan.chip)
    candidates.learn(plan)
    if candidates.remaining:
        words = " ".join(overrides(config, candidates.remaining[0]))
        yield f"Try these, which keep the batch; --fit compiles such settings to be sure: {words}"
    memory = plan.memory
    if plan.step.attention not in (None, "flash") and plan.chip.name not in ("v2", "v3"):
        yield "Set model.spec=flash, whose memory grows only linearly with the length."
    if memory.weights + memory.optimizer < memory.activations:
        key = (
            "train.global_batch_size"
            if config.train.global_batch_size
            else "tpu.batch_size_per_core"
        )
        yield f"Lower {key}, or shorten the sequences."
    if config.optimizer.name == "adamw" and memory.optimizer > memory.shortfall / 2:
        yield f"Set optimizer.name=adafactor, which frees nearly {_gib(memory.optimizer)}."
    yield "Take a larger tpu.pod_topology at the same global batch, or a chip with more HBM."


def as_text(plan: Plan, report: dict[str, Any]) -> str:
    """`report` is the plan's `summary`, with whatever `--fit` and `--measure` have added."""
    sections = [_verdict(report), _setup(report)]
    if plan.estimate:
        sections += [_speed_table(report), parts_table(plan.estimate)]
    sections += [f"Warning: {warning}." for warning in report["warnings"]]
    if report["advice"]:
        sections.append("\n- ".join(["What to change:", *report["advice"]]))
    if measured := report.get("measured"):
        note = "" if "TPU" in measured["device_kind"] else " This says nothing about a TPU."
        sections.append(
            f"Measured on {measured['device_kind']}: {_duration(measured['step_seconds'])} a step, "
            f"over {measured['steps']} steps.{note}"
        )
    if "tried" in report:
        sections += _search_text(report)
    return "\n\n".join(sections)


def _verdict(report: dict[str, Any]) -> str:
    target = " ".join(filter(None, [report["chip"], report["topology"]]))
    at_least = "at least " * report["peak_is_lower_bound"]
    use = f"{at_least}{_gib(report['peak_hbm_bytes'])} of {_gib(report['hbm_capacity_bytes'])}"
    if report["fits"]:
        return f"Fits on {target}: {use} of HBM a device."
    shortfall = _gib(report["hbm_shortfall_bytes"])
    return (
        f"Does not fit on {target}: it needs {use} of HBM a device, {at_least}{shortfall} too much."
    )


def _setup(report: dict[str, Any]) -> str:
    def settings(values: dict[str, Any]) -> str:
        return " ".join(f"{key}={str(value).lower()}" for key, value in values.items())

    lines = {
        "HBM": ", ".join(f"{key} {_gib(size)}" for key, size in report["hbm_bytes"].items()),
        "Mesh": f"{settings(report['mesh'])} on {report['devices']} device(s)",
        "Batch": f"{report['global_batch_size']:,} rows in {report['microbatches']} microbatch(es)",
        "Memory": settings(report["memory"]),
        "Attention": report["attention"],
    }
    if report["fits"]:
        kinds = report["collective_bytes_by_kind"].items()
        lines["Collectives"] = "; ".join(
            [f"{_megabytes(report['collective_bytes'])} a step"]
            + [f"{kind} {_megabytes(size)}" for kind, size in kinds]
        )
        lines["Estimated"] = (
            f"compute {_duration(report['compute_seconds'])}, "
            f"collectives {_duration(report['collective_seconds'])}"
        )
    return "\n".join(f"{label:<12} {text}" for label, text in lines.items() if text)


def _speed_table(report: dict[str, Any]) -> str:
    rows = (
        ("Step time", "step_seconds", _duration),
        ("Tokens a second", "tokens_per_second", "{:,.0f}".format),
        ("MFU", "mfu", "{:.1%}".format),
        (f"Time for {report['steps']:,} steps", "seconds_to_finish", _duration),
    )
    hidden, exposed = report["collectives_hidden"], report["collectives_exposed"]
    return table(
        ["Estimates, not timings", "collectives hidden", "collectives exposed"],
        [
            (label, show(hidden[key]), show(exposed[key]))
            for label, key, show in rows
            if hidden[key]
        ],
    )


def _search_text(report: dict[str, Any]) -> list[str]:
    rows = [
        (
            " ".join(tried["overrides"]),
            _gib(tried["peak_hbm_bytes"]),
            _duration(tried["step_seconds"]) if tried["fits"] else "does not fit",
        )
        for tried in report["tried"]
    ]
    outcome = "No setting that was tried fits."
    if report["overrides"]:
        outcome = "The fastest that fits; add these overrides:\n" + " ".join(report["overrides"])
    return [table(["Tried", "HBM", "Estimated step"], rows), outcome]


def _gib(size: int) -> str:
    return f"{size / GIB:,.2f} GiB" if size >= GIB / 10 else f"{size / 2**20:.1f} MiB"


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"
