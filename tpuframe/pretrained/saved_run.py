"""The model in a run directory."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.checkpoint import reader
from tpuframe.checkpoint.reader import Arrays, Manifest, Targets
from tpuframe.checkpoint.run_directory import CONFIG_FILE, is_run_directory
from tpuframe.config.sources import read_values
from tpuframe.data.tokenizers import load_tokenizer
from tpuframe.data.tokenizers.added import ids_of
from tpuframe.errors import UserError
from tpuframe.storage import to_path

logger = logging.getLogger(__name__)

Checkpoint = int | Literal["latest", "best"]
ROWS_SUFFIX = "_rows"
"""Beside a table, the module with this ending holds what LoRA adds to the rows of added tokens."""


class Adapted(NamedTuple):
    weights: Arrays
    """With the adapters merged."""
    factors: dict[str, tuple[jax.Array, jax.Array]]
    """The two of each matrix that has an adapter."""
    tables: list[str]
    """The weights whose added rows were trained."""


def find_run(name: str) -> tuple[epath.Path, int | None] | None:
    """The run directory that a name stands for, and the step if it is RUN_DIR/checkpoints/STEP."""
    path = to_path(name)
    if is_run_directory(path):
        return path, None
    names_step = path.name.isdecimal() and path.parent.name == "checkpoints"
    if names_step and is_run_directory(path.parent.parent):
        return path.parent.parent, int(path.name)
    return None


class SavedRun:
    """One checkpoint of a run, with any adapters merged into their matrices."""

    def __init__(self, path: epath.Path, which: Checkpoint = "latest") -> None:
        self.name, self._path, self._which = str(path), path, which
        file = path / CONFIG_FILE
        if not file.exists():
            raise UserError(f"{path} has no config.yaml, so `tpuframe train` did not make it.")
        self.values = read_values(file)
        """The run's config."""

    def read(self, targets: Targets) -> Arrays:
        """Every weight, placed as its target is."""
        return self.read_adapted(targets).weights

    def read_adapted(self, targets: Targets) -> Adapted:
        """Every weight, and what LoRA has added to it."""
        restored = self.restore(lambda manifest: self._stored_targets(manifest, targets))
        arrays, found = restored.arrays, Adapted({}, {}, [])
        for name in targets:
            weight = arrays.pop(f"model.{name}")
            if factors := [arrays.pop(key) for key in _factor_names(name) if key in arrays]:
                alpha = restored.manifest["identity"]["lora.alpha"]
                weight = _merged(weight, factors[0], factors[1], alpha)
                found.factors[name] = factors[0], factors[1]
            if (rows := arrays.pop(_rows_name(name), None)) is not None:
                weight = jax.device_put(add_rows(weight, self._added_ids, rows), weight.sharding)
                found.tables.append(name)
            found.weights[name] = weight
        return found

    def restore(self, choose_targets: Callable[[Manifest], Targets]) -> reader.Restored:
        """The arrays of the chosen checkpoint that `choose_targets` names."""
        steps = reader.steps_to_try(self._path, self._which)
        restored = reader.restore(self._path, choose_targets, steps)
        if restored is None:
            raise UserError(f"{self._path} has no checkpoint yet; train until it saves one.")
        best = (restored.manifest.get("best") or {}).get("step", restored.step)
        hint = f"; its best checkpoint is step {best}" if best != restored.step else ""
        logger.info("model: step %d of %s%s", restored.step, self._path, hint)
        return restored

    @functools.cached_property
    def _added_ids(self) -> tuple[int, ...]:
        return ids_of(load_tokenizer(self.name), self.values["data"]["added_tokens"])

    def _stored_targets(self, manifest: Manifest, targets: Targets) -> Targets:
        shapes = {name: tuple(facts["shape"]) for name, facts in manifest["arrays"].items()}
        stored = {}
        for name, target in targets.items():
            stored[f"model.{name}"] = target
            for factor in filter(shapes.__contains__, [*_factor_names(name), _rows_name(name)]):
                stored[factor] = _replicated(shapes[factor], target.dtype, target.sharding.mesh)
        for name in stored.keys() | {name for name in shapes if name.startswith("model.")}:
            if name not in stored or reader.stored_shape(stored[name]) != shapes.get(name):
                raise UserError(
                    f"{name} of checkpoint {manifest['step']} does not fit the model in "
                    f"{self._path / CONFIG_FILE}; undo any edit to that file."
                )
        return stored


def _merged(kernel: jax.Array, lora_a: jax.Array, lora_b: jax.Array, alpha: float) -> jax.Array:
    """The plain matrix that does what a matrix and its adapter do."""
    update = jnp.matmul(lora_a, lora_b, precision="highest") * (alpha / lora_b.shape[0])
    return jax.device_put(kernel + update, kernel.sharding)


def add_rows(table: jax.Array, ids: Sequence[int], rows: jax.Array) -> jax.Array:
    """`rows` has the table's shape, but for one entry an id along the vocabulary's axis."""
    index = (slice(None),) * (rows.shape[0] == table.shape[0]) + (np.array(ids),)
    return table.at[index].add(rows.astype(table.dtype))


def _rows_name(weight: str) -> str:
    return f"model.{weight}{ROWS_SUFFIX}.lora_b"


def _factor_names(weight: str) -> list[str]:
    module, _, leaf = weight.rpartition(".")
    return (
        [f"model.{module}.{factor}" for factor in ("lora_a", "lora_b")] if leaf == "kernel" else []
    )


def _replicated(shape: tuple[int, ...], dtype: object, mesh: Mesh) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec()))
