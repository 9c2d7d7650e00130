"""Reads a run's config as the kind of task that it names."""

import os
import pathlib
import pkgutil
from collections.abc import Sequence

from tpuframe.config.sources import read_values
from tpuframe.errors import ConfigError, suggestion
from tpuframe.run.config import RunConfig

_CONFIG_CLASSES = {
    "t5": "tpuframe.run.t5:T5RunConfig",
    "recommender": "tpuframe.run.recommender:RecommenderRunConfig",
}
_CUSTOM_CLASS = "tpuframe.run.custom:CustomRunConfig"


def load_config(config: str | os.PathLike[str], overrides: Sequence[str] = ()) -> RunConfig:
    """The checked config of a file or a bundled name. `run_dir` defaults to runs/ and that name."""
    values = read_values(config, overrides)
    values.setdefault("run_dir", f"runs/{pathlib.PurePath(config).stem}")
    task = str(values.get("task", "t5"))
    if ":" not in task and task not in _CONFIG_CLASSES:
        message = f"expected {', '.join(_CONFIG_CLASSES)} or package.module:factory, got {task!r}."
        raise ConfigError([("task", message + suggestion(task.lower(), _CONFIG_CLASSES))])
    return pkgutil.resolve_name(_CONFIG_CLASSES.get(task, _CUSTOM_CLASS)).from_mapping(values)
