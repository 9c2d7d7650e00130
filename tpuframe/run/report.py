"""Draws the curves in the metrics.jsonl of one run or several."""

import io
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tpuframe.checkpoint.metrics_log import METRICS_FILE, read_metrics
from tpuframe.errors import UserError
from tpuframe.storage import to_path, write_atomically

Curves = dict[str, list[tuple[int, float]]]
"""The (step, value) points of each figure."""

_FORMATS = ("png", "svg", "pdf")
_COLUMNS = 3
_SIGNATURE = b"Matplotlib"  # In the metadata of each format.


def read_curves(run_dir: str) -> Curves:
    if not to_path(run_dir).exists():
        raise UserError(f"{run_dir}: there is no such folder; give a run's run_dir.")
    curves: Curves = {}
    for line in read_metrics(to_path(run_dir)):
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float | None):
                point = line["step"], math.nan if value is None else value
                curves.setdefault(name, []).append(point)
    if not curves:
        raise UserError(f"{run_dir} has no lines in {METRICS_FILE}; give a run's run_dir.")
    return curves


def draw(runs: Mapping[str, Curves]) -> Any:
    """A matplotlib figure with a panel for each metric and a colour for each run."""
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError:
        raise UserError("drawing needs the plots extra; run: pip install matplotlib") from None

    names = list(dict.fromkeys(name for curves in runs.values() for name in curves))
    names.sort(key=lambda name: (name != "loss", not name.startswith("eval_")))
    rows = math.ceil(len(names) / _COLUMNS)
    figure = Figure(figsize=(4.2 * _COLUMNS, 3 * rows + 0.5), layout="constrained")
    handles = {}
    for index, name in enumerate(names, start=1):
        panel = figure.add_subplot(rows, _COLUMNS, index, title=name, xlabel="step")
        panel.grid(alpha=0.3)
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        for colour, (run, curves) in enumerate(runs.items()):
            if points := curves.get(name):
                style: dict[str, Any] = {
                    "color": f"C{colour}",
                    "marker": "o" if len(points) < 25 else "",
                }
                (handles[run],) = panel.plot(*zip(*points, strict=True), markersize=3, **style)
    labels = [run.replace("$", r"\$") for run in handles]
    figure.legend(handles.values(), labels, loc="outside upper center", ncols=min(len(runs), 3))
    return figure


def write_report(run_dirs: Sequence[str], out: str) -> None:
    kind = os.path.splitext(out)[1].lower().lstrip(".")
    if kind not in _FORMATS:
        raise UserError(f"--out {out}: the name must end in one of {', '.join(_FORMATS)}.")
    if (file := to_path(out)).exists() and _SIGNATURE not in file.read_bytes():
        raise UserError(f"{out} exists and is no earlier report; choose another --out.")
    picture = io.BytesIO()
    draw({run_dir: read_curves(run_dir) for run_dir in run_dirs}).savefig(picture, format=kind)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, picture.getvalue())
