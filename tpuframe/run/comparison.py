"""A text table of runs: the config keys in which they differ, and their latest metrics."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tpuframe.checkpoint.run_directory import CONFIG_FILE
from tpuframe.config.sources import flattened, read_values
from tpuframe.config.values import untyped
from tpuframe.run.report import Curves, read_curves
from tpuframe.storage import to_path

_ABSENT = "-"
# A table with more columns than this, and fewer rows, is turned so that each run is a column.
_MOST_COLUMNS = 10


def comparison(run_dirs: Sequence[str]) -> str:
    results = [_results(read_curves(run_dir)) for run_dir in run_dirs]
    configs = [_settings(run_dir) for run_dir in run_dirs]
    differing = [key for key in _keys(configs) if len({x.get(key, "null") for x in configs}) > 1]
    table = [["run", *differing, *_keys(results)]]
    for run_dir, config, result in zip(run_dirs, configs, results, strict=True):
        table.append([run_dir, *((config | result).get(key, _ABSENT) for key in table[0][1:])])
    if len(table[0]) > max(_MOST_COLUMNS, len(table)):
        table = [list(column) for column in zip(*table, strict=True)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _settings(run_dir: str) -> dict[str, str]:
    """Empty for a run that a `Trainer` made from Python, which has no config."""
    file = to_path(run_dir) / CONFIG_FILE
    values = untyped(read_values(file)) if file.exists() else {}
    return {key: _shown(value) for key, value in flattened(values) if key != "run_dir"}


def _results(curves: Curves) -> dict[str, str]:
    shown = [name for name in curves if name == "loss" or name.startswith(("eval_", "test_"))]
    last_step = max(points[-1][0] for points in curves.values())
    return {"step": str(last_step)} | {name: f"{curves[name][-1][1]:.5g}" for name in shown}


def _keys(mappings: Sequence[Mapping[str, str]]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _shown(value: Any) -> str:
    """Text is quoted where its spaces or control characters would otherwise be hidden."""
    is_plain = isinstance(value, str) and value.isprintable() and len(value.split(" ")) == 1
    return value if is_plain and value else json.dumps(value, ensure_ascii=False)
