"""The model in a run directory."""

import functools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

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
from tpuframe.checkpoint.reader import Arrays, Manifest, Restored, Targets, steps_to_try
from tpuframe.checkpoint.run_directory import CONFIG_FILE, is_run_directory
from tpuframe.config.sources import merge, read_values
from tpuframe.data.tokenizers import load_tokenizer
from tpuframe.data.tokenizers.added import ids_of
from tpuframe.errors import ConfigError, UserError
from tpuframe.storage import to_path

logger = logging.getLogger(__name__)

Checkpoint = int | Literal["latest", "best"] | Sequence[int]
"""Several steps stand for the mean of their weights."""
TEXT_MODEL_FILE = "text_model.json"
"""In a custom task's run: which of its weights are a text model, and that model's config."""
TEXT_MODEL_VERSION = 1
BY_HAND = (
    "In Python, build its model and fill it with tpuframe.load_weights(RUN_DIR, model). If that is "
    "a T5 or the like, tpuframe.save_pretrained(model, tokenizer, OUT_DIR) then exports it."
)
FROZEN_MODEL = "frozen_model"
"""The attribute of a trained model under which its run holds a teacher or a reference."""
_FROZEN_PREFIX = f"{MODEL_PREFIX}{FROZEN_MODEL}."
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
            raise UserError(
                f"{path} has no config.yaml, so `tpuframe train` did not make it. {BY_HAND}"
            )
        self.values = read_values(file)
        """The run's config."""
        self._weight_prefix: str | None = None
        if ":" in str(self.values.get("task")) and (path / TEXT_MODEL_FILE).exists():
            self._weight_prefix, text_config = _read_text_model(path / TEXT_MODEL_FILE)
            self.values = merge(self.values, {**text_config, "task": "t5"})

    def read(self, targets: Targets) -> Arrays:
        """Every weight, placed as its target is."""
        if not isinstance(self._which, int | str):
            return self._mean_of(self._which, targets)
        if (prefix := self._weight_prefix) is None:
            return self.read_adapted(targets).weights
        # A custom task's run may hold more, such as a teacher.
        wanted = Wanted.of_model({prefix + name: x for name, x in targets.items()}, {})
        arrays = self.restore(lambda _: wanted, unread=(MODEL_PREFIX,)).arrays
        return {n: arrays[MODEL_PREFIX + prefix + n].astype(x.dtype) for n, x in targets.items()}

    def _mean_of(self, steps: Sequence[int], targets: Targets) -> Arrays:
        """Holds one checkpoint at a time beside the sum. Adapters are merged before they add up."""
        if not steps or len(set(steps)) < len(steps):
            raise UserError(f"the checkpoints to average are {list(steps)}; name each step once.")
        for step in steps:
            steps_to_try(self.path, step)  # Refuses a missing one before any is read.
        total = SavedRun(self.path, steps[0]).read(targets)
        averaged = [name for name, x in total.items() if jnp.issubdtype(x.dtype, jnp.floating)]
        for step in steps[1:]:
            weights = SavedRun(self.path, step).read(targets)
            for name in averaged:
                total[name] += weights.pop(name)
        for name in averaged:
            total[name] /= len(steps)
        if len(steps) > 1:
            logger.info("model: the mean of these %d checkpoints", len(steps))
        return total

    def read_adapted(self, targets: Targets) -> Adapted:
        """Every weight, and what LoRA has added to it."""
        restored = self.restore(lambda x: _with_adapters(x, targets), unread=(_FROZEN_PREFIX,))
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

    def read_frozen(self, targets: Targets) -> Arrays:
        """The run's teacher or reference. With LoRA, a reference is the model less its adapters."""

        def prefix(manifest: Manifest) -> str:
            is_stored = any(name.startswith(_FROZEN_PREFIX) for name in manifest["arrays"])
            return _FROZEN_PREFIX if is_stored else MODEL_PREFIX

        def choose(manifest: Manifest) -> Wanted:
            return Wanted({prefix(manifest) + name: x for name, x in targets.items()})

        # Checkpoints that are averaged all hold the same one.
        which = self._which if isinstance(self._which, int | str) else self._which[0]
        restored = restore_trained(self.path, choose, which)
        return {name: restored.arrays[prefix(restored.manifest) + name] for name in targets}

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

        if not isinstance(self._which, int | str):
            raise UserError("only a whole text model can be averaged; choose one checkpoint.")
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


def _read_text_model(file: epath.Path) -> tuple[str, Mapping[str, Any]]:
    try:
        content = json.loads(file.read_bytes())
        if content["format_version"] <= TEXT_MODEL_VERSION:
            return str(content["weight_prefix"]), dict(content["config"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{file} is corrupt; copy the run again, or remove this file.") from None
    raise UserError(f"a newer tpuframe wrote {file}; upgrade to read it.")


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
