"""Starts a recommender from an earlier run, which `model.pretrained` names."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from flax import nnx
from jax.sharding import Mesh

from tpuframe.checkpoint import reader
from tpuframe.checkpoint.fitting import MODEL_PREFIX, Wanted
from tpuframe.checkpoint.reader import Arrays, Manifest
from tpuframe.checkpoint.run_directory import CONFIG_FILE, is_run_directory
from tpuframe.config import Problem, Section
from tpuframe.errors import ConfigError, UserError
from tpuframe.parallel import pod
from tpuframe.pretrained.saved_run import SavedRun, find_run, open_run
from tpuframe.storage import to_path
from tpuframe.training.weights import Build, ModelLayout, named_leaves

# In a checkpoint's identity: the steps of the runs before this one. Older releases left it out.
EARLIER_STEPS = "steps before this run (model.pretrained)"
# A run chooses these for itself. It takes the other `model` and `data` keys from the earlier run.
_OWN_KEYS = {
    "model": ("pretrained", "checkpoint", "embedding_learning_rate", "spec", "backend"),
    "data": ("train", "eval", "holdout", "held_out_events", "item_vectors", "skip_bad_records"),
}

_Config = TypeVar("_Config")
_Section = TypeVar("_Section", bound=Section)


@dataclasses.dataclass(frozen=True)
class Origin:
    """The checkpoint that a run goes on from: its own newest, or else that of the earlier run.

    So once a run has saved, it resumes without the earlier one, which may be deleted.
    """

    run: SavedRun
    manifest: Manifest
    is_own: bool

    @property
    def identity(self) -> Mapping[str, Any]:
        return self.manifest["identity"]

    @property
    def earlier_steps(self) -> int:
        return self.identity.get(EARLIER_STEPS, 0) + (0 if self.is_own else self.manifest["step"])

    def refuse_differences(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        """Raises for each key of `now` that the earlier run's weights would not fit."""
        problems = [
            (key, f"is {now[key]}, but {self.run.name} has {saved.get(key)}; keep it the same.")
            for key in now
            if saved.get(key) != now[key]
        ]
        if problems:
            raise ConfigError(problems)

    def grown_weights(
        self, build: Build, mesh: Mesh, table_rows: Mapping[str, int], seed: int
    ) -> Arrays:
        """The arrays of the earlier model, which `build` describes, with its tables grown."""
        layout = ModelLayout(build, mesh)
        arrays = self.run.restore(lambda _: Wanted.of_model(layout.shapes, layout.variables)).arrays
        model = layout.merge({name: arrays.pop(MODEL_PREFIX + name) for name in layout.shapes})
        model.embedding.grow(table_rows, rngs=nnx.Rngs(seed))
        return named_leaves(nnx.state(model)) | {"embedding.step": np.int32(self.earlier_steps)}


def own_origin(run_dir: str) -> Origin | None:
    """The newest checkpoint in a run's own folder, if it has one."""
    path = to_path(run_dir)
    if not (is_run_directory(path) and (path / CONFIG_FILE).exists()):
        return None
    manifest = reader.newest_manifest(path)
    return Origin(SavedRun(path), manifest, is_own=True) if manifest else None


def earlier_origin(config: Any) -> Origin:
    """The checkpoint that `model.pretrained` and `model.checkpoint` name. All hosts must ask."""
    run = _earlier_run(config)
    _, named_step = find_run(config.model.pretrained) or (None, None)
    which = config.model.checkpoint if named_step is None else named_step
    steps = reader.steps_to_try(run.path, which) or reader.saved_steps(run.path)
    # The earlier run may still be training, so the hosts agree on one step and keep to it.
    if not (steps := pod.gather(steps[-1:])[0]):
        raise UserError(f"{run.name} has no checkpoint yet; train until it saves one.")
    if (manifest := reader.manifest_of(run.path, steps[0])) is None:
        raise UserError(
            f"step {steps[0]} of {run.name} is corrupt; choose another with model.checkpoint."
        )
    return Origin(SavedRun(run.path, steps[0]), manifest, is_own=False)


def find_origin(config: Any) -> Origin | None:
    """None for a new run that starts from random weights."""
    own, is_warm = own_origin(config.run_dir), config.model.pretrained is not None
    if own is None or own.identity.get("task") != config.task:
        return earlier_origin(config) if is_warm else None
    if is_warm != bool(own.earlier_steps):
        began = "an earlier run" if own.earlier_steps else "random weights"
        raise UserError(
            f"{config.run_dir} holds a run that started from {began}. To resume it, set "
            "model.pretrained as it was; for a new run, set run_dir to a new folder."
        )
    return own


def with_inherited_keys(
    config: _Config, before_keys_existed: Mapping[str, Any] | None = None
) -> _Config:
    """A warm start takes the `model` and `data` keys that it does not set from the earlier run.

    `before_keys_existed` has the values of `data` keys for a run that is older than they are.
    """
    given: Any = config
    if given.model.pretrained is None:
        return config
    own = own_origin(given.run_dir)
    found = find_run(given.model.pretrained)
    if found and found[0].resolve() == to_path(given.run_dir).resolve():
        message = "is the run that model.pretrained names; give this one a new folder."
        raise ConfigError([("run_dir", message)])
    is_resumed = own is not None and own.identity.get("task") == given.task
    values = (own.run if own and is_resumed else _earlier_run(given)).values
    values = values | {"data": {**(before_keys_existed or {}), **values["data"]}}
    sections = {
        name: _inherited(name, getattr(given, name), values[name], own_keys)
        for name, own_keys in _OWN_KEYS.items()
    }
    return dataclasses.replace(given, **sections)


def checkpoint_problems(model: Any) -> Iterator[Problem]:
    if model.checkpoint != "latest" and model.pretrained is None:
        yield "model.checkpoint", "chooses a step of model.pretrained; set that, or remove this."


def _inherited(
    name: str, section: _Section, saved: Mapping[str, Any], own_keys: Collection[str]
) -> _Section:
    kept = {*section.given_keys, *own_keys}
    inherited = {key: value for key, value in saved.items() if key not in kept}
    try:
        return section.from_mapping(section.to_mapping() | inherited)
    except ConfigError as error:
        note = "Keys that are not set come from model.pretrained."
        raise ConfigError([(f"{name}.{key}", f"{x} {note}") for key, x in error.problems]) from None


def _earlier_run(config: Any) -> SavedRun:
    name = config.model.pretrained
    if (run := open_run(name, config.model.checkpoint)) is None:
        message = f"{name} is no run directory; give the run_dir of an earlier run, not an export."
        raise ConfigError([("model.pretrained", message)])
    if (task := run.values.get("task")) != config.task:
        message = f"{name} is a run of task {task}, but this one's is {config.task}."
        raise ConfigError([("model.pretrained", message)])
    return run
