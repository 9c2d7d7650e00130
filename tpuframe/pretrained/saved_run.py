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

from tpuframe.checkpoint.fitting import (
    MODEL_PREFIX,
    Wanted,
    restore_trained,
    saved_shapes,
    with_model_prefix,
)
from tpuframe.checkpoint.reader import Arrays, Manifest, Restored, Targets
from tpuframe.checkpoint.run_directory import CONFIG_FILE, is_run_directory
from tpuframe.config.sources import read_values
from tpuframe.data.tokenizers import load_tokenizer
from tpuframe.data.tokenizers.added import ids_of
from tpuframe.errors import ConfigError, UserError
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


def open_run(name: str, checkpoint: Checkpoint = "latest") -> "SavedRun | None":
    """The run that a model's name stands for, at the step that it names or else at `checkpoint`."""
    if (found := find_run(name)) is None:
        return None
    path, step = found
    if step is not None and checkpoint not in ("latest", step):
        raise ConfigError([("model.checkpoint", f"is {checkpoint}, but {name} is step {step}.")])
    return SavedRun(path, checkpoint if step is None else step)


class SavedRun:
    """One checkpoint of a run, with any adapters merged into their matrices."""

    def __init__(self, path: epath.Path, which: Checkpoint = "latest") -> None:
        self.name, self.path, self._which = str(path), path, which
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
        restored = self.restore(lambda manifest: _with_adapters(manifest, targets))
        arrays, found = restored.arrays, Adapted({}, {}, [])
        for name in targets:
            weight = arrays.pop(MODEL_PREFIX + name)
            if factors := [arrays.pop(key) for key in _factor_names(name) if key in arrays]:
                alpha = restored.manifest["identity"]["lora.alpha"]
                weight = _merged(weight, factors[0], factors[1], alpha)
                found.factors[name] = factors[0], factors[1]
            if (rows := arrays.pop(_rows_name(name), None)) is not None:
                weight = jax.device_put(add_rows(weight, self._added_ids, rows), weight.sharding)
                found.tables.append(name)
            found.weights[name] = weight
        return found

    def restore(
        self, choose: Callable[[Manifest], Wanted], unread: tuple[str, ...] = ()
    ) -> Restored:
        """The model's arrays in the chosen checkpoint, as `choose` describes them.

        It must ask for all of them, except those whose names start with one of `unread`.
        """

        def checked(manifest: Manifest) -> Wanted:
            wanted = choose(manifest)
            left_over = wanted.left_over(manifest, MODEL_PREFIX)
            unexpected = [misfit for misfit in left_over if not misfit.name.startswith(unread)]
            if misfits := wanted.misfits(manifest) + unexpected:
                raise self.misfit(misfits[0].name.removeprefix(MODEL_PREFIX))
            return wanted

        restored = restore_trained(self.path, checked, self._which)
        best = (restored.manifest.get("best") or {}).get("step", restored.step)
        hint = f"; its best checkpoint is step {best}" if best != restored.step else ""
        logger.info("model: step %d of %s%s", restored.step, self.path, hint)
        return restored

    def misfit(self, what: str) -> UserError:
        return UserError(
            f"{what} of the checkpoint does not fit this model; leave out overrides that change "
            f"its shape, and undo any edit to {self.path / CONFIG_FILE}."
        )

    @functools.cached_property
    def _added_ids(self) -> tuple[int, ...]:
        return ids_of(load_tokenizer(self.name), self.values["data"]["added_tokens"])


def _with_adapters(manifest: Manifest, targets: Targets) -> Wanted:
    """The weights of `targets`, and whatever adapters the checkpoint holds for them."""
    shapes, wanted = saved_shapes(manifest), with_model_prefix(targets)
    for name, target in targets.items():
        for factor in filter(shapes.__contains__, [*_factor_names(name), _rows_name(name)]):
            wanted[factor] = _replicated(shapes[factor], target.dtype, target.sharding.mesh)
    return Wanted(wanted)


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
