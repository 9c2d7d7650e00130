"""The tasks, by the word that a config's `task` gives. Only the one in use is imported."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tpuframe.errors import ConfigError, UserError, suggestion
from tpuframe.pretrained.saved_run import BY_HAND
from tpuframe.tasks.config import RunConfig, TrainedModel


class _Entry(NamedTuple):
    config: str
    trained_model: str | None = None


_TASKS = {
    "t5": _Entry("text.config:TextRunConfig", "text.trained:TrainedTextModel"),
    "recommender": _Entry(
        "recommender.config:RecommenderRunConfig", "recommender.trained:TrainedRecommender"
    ),
    "sequential": _Entry(
        "sequential.config:SequentialRunConfig", "sequential.trained:TrainedSequential"
    ),
}
_CUSTOM = _Entry("custom:CustomRunConfig")


def config_class(values: Mapping[str, Any]) -> type[RunConfig]:
    """The class that reads a config with these values."""
    return pkgutil.resolve_name(f"{__package__}.{_entry(values).config}")


def model_class(values: Mapping[str, Any]) -> Callable[[str, Sequence[str]], TrainedModel]:
    """The class that opens what such a config has trained, given its name and overrides."""
    if (name := _entry(values).trained_model) is None:
        raise UserError(
            f"a run of task {values['task']} cannot evaluate, generate or export, since it names "
            f"no single model of a known family. {BY_HAND}"
        )
    return pkgutil.resolve_name(f"{__package__}.{name}")


def _entry(values: Mapping[str, Any]) -> _Entry:
    task = str(values.get("task", RunConfig.task))
    if ":" not in task and task not in _TASKS:
        message = f"expected {', '.join(_TASKS)} or package.module:factory, got {task!r}."
        raise ConfigError([("task", message + suggestion(task.lower(), _TASKS))])
    return _TASKS.get(task, _CUSTOM)
