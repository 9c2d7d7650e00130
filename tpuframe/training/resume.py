"""How a run picks its state up from a checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from etils import epath
from flax import nnx

from tpuframe.checkpoint import reader
from tpuframe.checkpoint.run_directory import refuse_changes
from tpuframe.training.program import State, TrainProgram
from tpuframe.training.weights import named_leaves


def restore_state(
    program: TrainProgram,
    run_dir: epath.Path,
    identity: Mapping[str, Any],
    on_manifest: Callable[[reader.Manifest], None],
) -> tuple[State, reader.Restored] | None:
    """The newest sound state in `run_dir`, on the program's mesh.

    `on_manifest` is called before a checkpoint's arrays are read, and so again if it is corrupt.
    """
    targets = named_leaves(program.abstract_state)
    relayouts = {
        f"model.{name}": variable.relayout
        for name, variable in program.layout.variables.items()
        if hasattr(variable, "relayout")
    }

    def choose_targets(manifest: reader.Manifest) -> reader.Targets:
        refuse_changes(run_dir, manifest["identity"], identity)
        saved = {name: tuple(facts["shape"]) for name, facts in manifest["arrays"].items()}
        now = {name: reader.stored_shape(target) for name, target in targets.items()}
        differing = [
            name
            for name in saved | now
            if saved.get(name) != now.get(name) and not (name in relayouts and name in saved)
        ][:5]
        refuse_changes(
            run_dir, *({n: str(side.get(n, "absent")) for n in differing} for side in (saved, now))
        )
        on_manifest(manifest)
        return targets

    def create() -> reader.Arrays:
        return named_leaves(program.per_layer(program.initial_state()))

    restored = reader.restore(run_dir, choose_targets, create_frozen=create)
    if restored is None:
        return None
    arrays = restored.arrays
    for name, target in targets.items():
        if arrays[name].shape != target.shape:
            arrays[name] = jax.device_put(relayouts[name](arrays[name], target), target.sharding)
    structure = jax.tree.structure(program.abstract_state)
    state = jax.tree.unflatten(structure, [arrays[name] for name in targets])
    return state, restored._replace(arrays={})


def frozen_names(program: TrainProgram) -> list[str]:
    """The weights that no optimizer updates, by their names in a checkpoint."""
    trainable = set(program.trainable)
    return [
        f"model.{name}"
        for name, variable in program.layout.variables.items()
        if name not in trainable
        and not getattr(variable, "sparse", False)
        and (shape := program.layout.shapes[name]).size
        and (isinstance(variable, nnx.Param) or shape.ndim > 1)
        and not isinstance(variable, nnx.RngState)
    ]
