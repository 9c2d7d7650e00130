"""One interface over the trackers' clients, each imported only by the process that uses it."""

import dataclasses
import os
import pathlib
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

Line = Mapping[str, Any]
"""A line of metrics.jsonl: `step`, and a number or null for each metric."""

Outcome = Literal["finished", "failed", "killed"]
"""A run that was stopped before its end is `killed`, whether or not it could save first."""

_PROJECT = "tpuframe"
_WANDB_EXIT_CODES = {"finished": 0, "failed": 1, "killed": 255}  # Its client's for Ctrl-C is 255.


@dataclasses.dataclass(frozen=True)
class TrackedRun:
    id: str
    """The same on every resume."""
    name: str
    config: dict[str, Any]
    """By dotted key, with no secrets."""
    folder: str
    """Where a client may keep files."""


class Writer(Protocol):
    """Opens the tracked run, or goes on with it. Any call may raise or hang."""

    location: str

    def write(self, lines: Sequence[Line]) -> None: ...

    def close(self, outcome: Outcome) -> None: ...


class WandbWriter:
    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # What the client would gather by itself describes this process, not the training.
        settings = wandb.Settings(console="off", x_disable_meta=True, x_disable_stats=True)
        self._run = wandb.init(
            id=os.environ.get("WANDB_RUN_ID") or run.id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT") or _PROJECT,
            name=os.environ.get("WANDB_NAME") or run.name,
            dir=os.environ.get("WANDB_DIR") or run.folder,
            settings=settings,
        )
        self._run.config.update(run.config, allow_val_change=True)
        # Its own step may only rise, so it would drop the steps that a resume takes again.
        self._run.define_metric("*", step_metric="step")
        self.location = self._run.dir if self._run.offline else self._run.url or ""

    def write(self, lines: Sequence[Line]) -> None:
        for line in lines:
            self._run.log({"step": line["step"], **_numbers(line)})

    def close(self, outcome: Outcome) -> None:
        self._run.finish(exit_code=_WANDB_EXIT_CODES[outcome])


class MlflowWriter:
    _ID_TAG = "tpuframe.run"

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        uri = os.environ.get("MLFLOW_TRACKING_URI") or pathlib.Path(run.folder, "mlruns").as_uri()
        self._client = client = MlflowClient(uri)
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._experiment()
        # The server chooses a run's id, and its answer can be lost; a tag finds the run again.
        found = client.search_runs([experiment], f"tags.`{self._ID_TAG}` = '{run.id}'")
        tags = {self._ID_TAG: run.id}
        tracked = found[0] if found else client.create_run(experiment, tags=tags, run_name=run.name)
        self._id, known = tracked.info.run_id, tracked.data.params
        client.update_run(self._id, status="RUNNING")
        config = {_mlflow_name(key): str(value) for key, value in run.config.items()}
        # A parameter cannot change, so a setting that has changed since becomes a tag.
        changed = [RunTag(key, x) for key, x in config.items() if known.get(key, x) != x]
        new = [Param(key, x) for key, x in config.items() if key not in known]
        client.log_batch(self._id, params=new, tags=changed)
        self.location = f"{uri}, run {self._id}"

    def write(self, lines: Sequence[Line]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(_mlflow_name(name), value, now, line["step"])
            for line in lines
            for name, value in _numbers(line).items()
        ]
        self._client.log_batch(self._id, metrics)

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._id, outcome.upper())

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT
        known = self._client.get_experiment_by_name(name)
        return known.experiment_id if known else self._client.create_experiment(name)


WRITERS: dict[str, Callable[[TrackedRun], Writer]] = {"wandb": WandbWriter, "mlflow": MlflowWriter}
"""By the name of the client's module, which is also the extra that installs it."""


def _numbers(line: Line) -> dict[str, float]:
    values = {name: float("nan") if x is None else x for name, x in line.items() if name != "step"}
    return {name: x for name, x in values.items() if isinstance(x, int | float)}


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w\-. /]", "_", name)
