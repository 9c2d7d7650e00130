"""Reads a checkpoint's arrays into the shapes and shardings that a model has now.

A resume, `load_weights` and the commands that open a run all read through `restore_fitted`. They
differ in which arrays they ask for, and in what they advise when the checkpoint does not fit.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
from etils import epath

from tpuframe.checkpoint import reader
from tpuframe.checkpoint.reader import Arrays, Manifest, Restored, Targets
from tpuframe.errors import UserError

MODEL_PREFIX = "model."
"""In a checkpoint, the names of the model's arrays start with this."""


class Misfit(NamedTuple):
    """An array on which a checkpoint and its reader differ. None is the shape of an absent one."""

    name: str
    saved: tuple[int, ...] | None
    wanted: tuple[int, ...] | None


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The arrays to read, by their names in the checkpoint."""

    targets: Targets
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The model's variables. One with a `relayout` method, such as an embedding table, is stored in
    a shape that depends on the mesh, and converts itself from any such shape."""

    @classmethod
    def of_model(cls, targets: Targets, variables: Mapping[str, Any]) -> Self:
        """From the names that the arrays have in the model."""
        return cls(with_model_prefix(targets), with_model_prefix(variables))

    def misfits(self, manifest: Manifest) -> list[Misfit]:
        """The wanted arrays that the checkpoint lacks, or holds in another shape."""
        saved, found = saved_shapes(manifest), []
        for name, target in self.targets.items():
            converts = name in saved and hasattr(self.variables.get(name), "relayout")
            if saved.get(name) != (shape := reader.stored_shape(target)) and not converts:
                found.append(Misfit(name, saved.get(name), shape))
        return found

    def left_over(self, manifest: Manifest, prefix: str = "") -> list[Misfit]:
        """The checkpoint's arrays under `prefix` that are not wanted."""
        return [
            Misfit(name, shape, None)
            for name, shape in saved_shapes(manifest).items()
            if name.startswith(prefix) and name not in self.targets
        ]


def restore_fitted(
    run_dir: epath.Path,
    choose: Callable[[Manifest], Wanted],
    which: int | str = "latest",
    *,
    create_frozen: Callable[[], Arrays] | None = None,
) -> Restored | None:
    """The wanted arrays, each in its target's shape; None if the run has no checkpoint.

    `choose` sees the manifest before any array is read, and must raise if there are `misfits`. It
    is called again with an older manifest if the checkpoint proves corrupt.
    """
    wanted = Wanted({})

    def choose_targets(manifest: Manifest) -> Targets:
        nonlocal wanted
        wanted = choose(manifest)
        return wanted.targets

    steps = reader.steps_to_try(run_dir, which)
    restored = reader.restore(run_dir, choose_targets, steps, create_frozen=create_frozen)
    if restored is None:
        return None
    arrays = restored.arrays
    for name, target in wanted.targets.items():
        if arrays[name].shape != target.shape:
            converted = wanted.variables[name].relayout(arrays[name], target)
            arrays[name] = jax.device_put(converted, target.sharding)
    return restored


def restore_trained(
    run_dir: epath.Path, choose: Callable[[Manifest], Wanted], which: int | str
) -> Restored:
    """`restore_fitted`, for a run that must have a checkpoint."""
    if restored := restore_fitted(run_dir, choose, which):
        return restored
    raise UserError(f"{run_dir} has no checkpoint yet; train until it saves one.")


def saved_shapes(manifest: Manifest) -> dict[str, tuple[int, ...]]:
    return {name: tuple(facts["shape"]) for name, facts in manifest["arrays"].items()}


def with_model_prefix(named: Mapping[str, Any]) -> dict[str, Any]:
    return {MODEL_PREFIX + name: value for name, value in named.items()}
