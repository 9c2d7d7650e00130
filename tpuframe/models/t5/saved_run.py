"""The model in a run directory."""

import dataclasses
import logging
from typing import Literal

import jax
import jax.numpy as jnp
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.config.sources import read_values
from tpuframe.errors import ConfigError, UserError
from tpuframe.models.t5 import lora
from tpuframe.models.t5.config import T5Config
from tpuframe.training import checkpoint
from tpuframe.training.checkpoint import Record, Targets
from tpuframe.training.weights import Arrays

logger = logging.getLogger(__name__)

Checkpoint = int | Literal["latest", "best"]


class SavedRun:
    """One checkpoint of a T5 run, with any adapters merged into their matrices."""

    def __init__(self, path: epath.Path, which: Checkpoint = "latest") -> None:
        self.name, self._path, self._which = str(path), path, which
        file = path / "config.yaml"
        if not file.exists():
            raise UserError(f"{path} has no config.yaml, so `tpuframe train` did not make it.")
        self.values = read_values(file)
        """The run's config."""
        if self.values.get("task", "t5") != "t5":
            raise UserError(f"{path} is a run of task {self.values['task']}, not of a T5.")
        model = self.values.get("model") or {}
        fields = [field.name for field in dataclasses.fields(T5Config)]
        try:
            self.config = T5Config.from_mapping({key: model[key] for key in fields if key in model})
        except ConfigError as error:
            raise UserError(f"{file}: model: {error}") from None

    def read(self, targets: Targets) -> Arrays:
        """Every weight, placed as its target is."""
        mesh = next(iter(targets.values())).sharding.mesh
        restored = checkpoint.restore(
            self._path, lambda record: self._stored_targets(record, targets), self._steps(mesh)
        )
        if restored is None:
            raise UserError(f"{self._path} has no checkpoint yet; train until it saves one.")
        logger.info("model: step %d of %s", restored.step, self._path)
        arrays, weights = restored.arrays, {}
        for name in targets:
            weights[name] = arrays.pop(f"model.{name}")
            if factors := [arrays.pop(key) for key in _factor_names(name) if key in arrays]:
                alpha = restored.record["identity"]["lora.alpha"]
                weights[name] = lora.merged(weights[name], factors[0], factors[1], alpha)
        return weights

    def _steps(self, mesh: Mesh) -> list[int] | None:
        """The steps to try. Only `latest` may fall back to an older one."""
        if self._which == "latest":
            return None
        step = self._best_step(mesh) if self._which == "best" else self._which
        if step not in (saved := checkpoint.saved_steps(self._path)):
            kept = ", ".join(map(str, saved)) or "none"
            raise UserError(f"{self._path} has no checkpoint of step {step}; it has {kept}.")
        return [step]

    def _best_step(self, mesh: Mesh) -> int:
        counter = {"counters.step": _replicated((), jnp.int32, mesh)}
        newest = checkpoint.restore(self._path, lambda record: counter)
        if newest is None or not newest.record["best"]:
            raise UserError(f"{self._path} kept no best checkpoint; train with train.keep_best.")
        return newest.record["best"]["step"]

    def _stored_targets(self, record: Record, targets: Targets) -> Targets:
        shapes = {name: tuple(facts["shape"]) for name, facts in record["arrays"].items()}
        stored = {}
        for name, target in targets.items():
            stored[f"model.{name}"] = target
            for factor in filter(shapes.__contains__, _factor_names(name)):
                stored[factor] = _replicated(shapes[factor], target.dtype, target.sharding.mesh)
        for name in stored.keys() | {name for name in shapes if name.startswith("model.")}:
            if name not in stored or stored[name].shape != shapes.get(name):
                raise UserError(
                    f"{name} of checkpoint {record['step']} does not fit the model in "
                    f"{self._path / 'config.yaml'}; undo any edit to that file."
                )
        return stored


def _factor_names(weight: str) -> list[str]:
    module, _, leaf = weight.rpartition(".")
    return [f"model.{module}.{factor}" for factor in lora.FACTORS] if leaf == "kernel" else []


def _replicated(shape: tuple[int, ...], dtype: object, mesh: Mesh) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec()))
