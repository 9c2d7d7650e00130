"""A plan's report as text."""

import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tpuframe.parallel.chips import GIB
from tpuframe.parallel.mesh_config import present_axes
from tpuframe.plan.planner import Plan
from tpuframe.plan.profile import parts_table, table
from tpuframe.tasks.arithmetic import ROUGH_ERROR

_OVERRIDES_WIDTH = 72
_NOTE_WIDTH = 100


def as_text(plan: Plan, report: dict[str, Any]) -> str:
    """`report` is the plan's `summary`, with whatever `--fit` and `--measure` have added."""
    sections = [verdict(report), _setup(plan, report)]
    if "tried" in report and not report["fits"]:
        sections.insert(0, "No setting that was tried fits. This is the one that comes nearest.")
    if plan.estimate:
        parts = _seconds_by_part(report) if plan.is_rough else parts_table(plan.estimate)
        sections += [_speed_table(report), parts]
    if plan.is_rough:
        sections.append(_rough_note(report))
    sections += [wrapped(f"Warning: {warning}.") for warning in report["warnings"]]
    if report["advice"]:
        sections.append("\n- ".join(["What to change:", *report["advice"]]))
    if measured := report.get("measured"):
        note = "" if "TPU" in measured["device_kind"] else " This says nothing about a TPU."
        sections.append(
            f"Measured on {measured['device_kind']}: {duration(measured['step_seconds'])} a step, "
            f"over {measured['steps']} steps.{note}"
        )
    if "tried" in report:
        sections += _search_text(report)
    return "\n\n".join(sections)


def _rough_note(report: dict[str, Any]) -> str:
    sentences = ["The TPU compiler is not installed, so the HBM comes from arithmetic."]
    if not report["peak_is_lower_bound"]:
        sentences.append(
            f"For T5 1.1, the only family checked, it is within {ROUGH_ERROR:.0%} of the "
            "compiler's."
        )
    if error := report["compute_seconds_error"]:
        sentences.append(
            "The times come from counting the step's operations. For T5 1.1 the compute time is "
            f"within {error:.0%} of the compiler's estimate; other models may be further off."
        )
    remedy = "For the compiler's own figures, on Linux x86-64: pip install 'jax[tpu]'"
    return f"{wrapped(' '.join(sentences))}\n{remedy}"


def _seconds_by_part(report: dict[str, Any]) -> str:
    parts, total = report["compute_seconds_by_part"].items(), report["compute_seconds"]
    rows = [(part, duration(seconds), f"{seconds / total:.0%}") for part, seconds in parts]
    return table(["Compute", "a step", "share"], rows)


def verdict(report: dict[str, Any]) -> str:
    target = " ".join(filter(None, [report["chip"], report["topology"]]))
    about = "at least " if report["peak_is_lower_bound"] else "about " * report["rough"]
    peak, capacity = hbm_size(report["peak_hbm_bytes"]), hbm_size(report["hbm_capacity_bytes"])
    rough = "Rough estimate. " * report["rough"]
    if report["fits"]:
        fits = "May fit" if report["peak_is_lower_bound"] else "Fits"
        return f"{rough}{fits} on {target}: a device needs {about}{peak} of its {capacity} of HBM."
    shortfall = hbm_size(report["hbm_shortfall_bytes"])
    return (
        f"{rough}Does not fit on {target}: it needs {about}{peak} of HBM a device and has "
        f"{capacity}, so it is {about}{shortfall} short."
    )


def settings(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in values.items())


def _setup(plan: Plan, report: dict[str, Any]) -> str:
    sizes = {key: hbm_size(size) for key, size in report["hbm_bytes"].items()}
    if plan.memory.is_lower_bound and plan.is_rough:
        sizes["gradients"] = sizes.pop("activations")
    if plan.memory.is_lower_bound and (plan.is_rough or not plan.memory.activations):
        sizes["activations"] = "not counted"
    pieces = f" in {report['microbatches']} microbatches" * (report["microbatches"] > 1)
    lines = {
        "HBM": ", ".join(f"{key} {size}" for key, size in sizes.items()),
        "Mesh": settings(present_axes(report["mesh"])),
        "Batch": row_count(report["global_batch_size"]) + pieces,
        "Repacked": ", ".join(
            f"{each['shape']} in {each['share']:.0%} of steps" for each in report["step_shapes"]
        ),
        "Memory": settings(report["memory"]),
        "Attention": report["attention"],
    }
    return labelled(lines | (cost_lines(report, "step") if plan.estimate else {}))


def cost_lines(report: dict[str, Any], unit: str) -> dict[str, str]:
    """What one `unit`, a step or a token, exchanges and takes."""
    kinds = report["collective_bytes_by_kind"].items()
    lines = {
        "Collectives": "; ".join(
            [f"{_traffic_size(report['collective_bytes'])} a {unit}"]
            + [f"{kind} {_traffic_size(size)}" for kind, size in kinds]
        ),
        "Estimated": (
            f"compute {duration(report['compute_seconds'])}, "
            f"collectives {duration(report['collective_seconds'])}"
        ),
    }
    if ring := report.get("ring_seconds"):
        attention = report["compute_seconds_by_part"]["attention_core"]
        lines["Ring"] = f"transfers {duration(ring)}, beside {duration(attention)} of attention"
    if counts := report["counts"]:
        kinds = ("gathers", "scatters", "sorts", "cumulative_scans")
        lines["Counted"] = ", ".join(f"{key.replace('_', ' ')} {counts[key]:,}" for key in kinds)
    return lines


def labelled(lines: dict[str, str]) -> str:
    return "\n".join(f"{label:<12} {text}" for label, text in lines.items() if text)


def _speed_table(report: dict[str, Any]) -> str:
    rows = (
        ("Step time", "step_seconds", duration),
        ("Tokens a second", "tokens_per_second", "{:,.0f}".format),
        ("MFU", "mfu", "{:.1%}".format),
        (f"Time for {report['steps'] or 0:,} steps", "seconds_to_finish", duration),
        ("Chip-hours", "chip_hours", amount),
        (f"Cost at {money(report['price'] or 0)} a chip-hour", "cost", money),
    )
    return speed_table(report, rows)


def speed_table(report: dict[str, Any], rows: Iterable[tuple[str, str, Callable[..., str]]]) -> str:
    """Each row has a label, a key of the report's speeds, and the way to show its value."""
    hidden, exposed = report["collectives_hidden"], report["collectives_exposed"]
    return table(
        ["Estimates, not timings", "collectives hidden", "collectives exposed"],
        [
            (label, show(hidden[key]), show(exposed[key]))
            for label, key, show in rows
            if hidden[key] is not None
        ],
    )


def _search_text(report: dict[str, Any]) -> list[str]:
    """The table leaves out the overrides that all of its rows share."""
    shared = set.intersection(*(set(tried["overrides"]) for tried in report["tried"]))
    rows = []
    for tried in report["tried"]:
        own = " ".join(word for word in tried["overrides"] if word not in shared)
        first, *rest = textwrap.wrap(own, _OVERRIDES_WIDTH, subsequent_indent="  ") or [""]
        fits = "fits" if tried["fits"] else "does not fit"
        step = duration(tried["step_seconds"]) if tried["step_seconds"] else fits
        rows += [(first, hbm_size(tried["peak_hbm_bytes"]), step), *((x, "", "") for x in rest)]
    sections = [table(["Tried", "HBM", "Estimated step"], rows)] if len(rows) > 1 else []
    if words := report["overrides"]:
        best = "The fastest that fits" + " by arithmetic" * report["rough"]
        sections.append(f"{best}; add these overrides:\n" + " ".join(words))
    return sections


def wrapped(note: str) -> str:
    return textwrap.fill(note, _NOTE_WIDTH, break_long_words=False, break_on_hyphens=False)


def money(dollars: float) -> str:
    """In dollars and cents, with more digits where those would hide a small amount."""
    whole, _, decimals = amount(dollars).partition(".")
    return f"${whole}.{decimals:0<2}"


def amount(value: float) -> str:
    """Two decimals, or two significant digits of a smaller value."""
    if value >= 0.1:
        return f"{value:,.2f}"
    return np.format_float_positional(value, 2, fractional=False, trim="-")


def row_count(rows: int) -> str:
    return "1 row" if rows == 1 else f"{rows:,} rows"


def hbm_size(size: int) -> str:
    return f"{size / GIB:,.2f} GiB" if size >= GIB / 10 else f"{size / 2**20:.1f} MiB"


def _traffic_size(size: int) -> str:
    for unit, length, least in (("GB", 1e9, 1e10), ("MB", 1e6, 1e5), ("kB", 1e3, 100)):
        if size >= least:
            return f"{size / length:,.1f} {unit}"
    return f"{size} bytes"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.{2 if seconds >= 1e-4 else 4}f} ms"
