"""Opens a config or a trained model as the task that it names."""

import os
import pathlib
from collections.abc import Sequence

from tpuframe.config.sources import read_values
from tpuframe.pretrained.saved_run import open_run
from tpuframe.tasks.config import RunConfig, TrainedModel
from tpuframe.tasks.registry import config_class, model_class


def load_config(config: str | os.PathLike[str], overrides: Sequence[str] = ()) -> RunConfig:
    """The checked config of a file or a bundled name. `run_dir` defaults to runs/ and that name."""
    values = read_values(config, overrides)
    if isinstance(train := values.get("train"), dict) and train.get("epochs") is not None:
        train.pop("steps", None)  # The run works them out, once it has opened the data.
    values.setdefault("run_dir", f"runs/{pathlib.PurePath(config).stem}")
    return config_class(values).from_mapping(values)


def open_model(name: str, overrides: Sequence[str] = ()) -> TrainedModel:
    """A run's model, as its own task opens it. Any other name goes to the default task."""
    run = open_run(name)
    return model_class(run.values if run else {})(name, overrides)
