"""The weights of any run, without its optimizer, its data or its config."""

import logging
import os
from collections.abc import Mapping
from typing import Any, Literal

import jax
from etils import epath
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.checkpoint import reader
from tpuframe.checkpoint.run_directory import is_run_directory
from tpuframe.errors import UserError, suggestion
from tpuframe.parallel.mesh import one_device_mesh
from tpuframe.storage import to_path
from tpuframe.training.weights import named_leaves

logger = logging.getLogger(__name__)

_PREFIX = "model."


def load_weights(
    run_dir: str | os.PathLike[str],
    like: nnx.Module | Mapping[str, Any] | None = None,
    *,
    checkpoint: int | Literal["latest", "best"] = "latest",
) -> Any:
    """The model's arrays in a checkpoint, by name. On a pod, every host must call it.

    With a model as `like`, real or from `nnx.eval_shape`, it returns a copy that holds them. With
    named arrays or shapes, as `initial_weights` is given, it reads just those. Each array takes
    the type and the sharding of its like; with none, it is whole on one device.
    """
    path = to_path(run_dir)
    if not is_run_directory(path):
        raise UserError(f"{path} is no run directory; give the run_dir that was trained in.")
    if not isinstance(like, nnx.Module):
        return _read(path, checkpoint, like, {})
    graph, state = nnx.split(like)
    leaves = named_leaves(state)
    owners = [owner for _, owner in nnx.to_flat_state(state) for _ in jax.tree.leaves(owner)]
    arrays = _read(path, checkpoint, leaves, dict(zip(leaves, owners, strict=True)))
    return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), list(arrays.values())))


def _read(
    path: epath.Path,
    checkpoint: int | str,
    like: Mapping[str, Any] | None,
    variables: Mapping[str, Any],
) -> reader.Arrays:
    targets: dict[str, jax.ShapeDtypeStruct] = {}

    def choose_targets(manifest: reader.Manifest) -> reader.Targets:
        saved = {
            name.removeprefix(_PREFIX): jax.ShapeDtypeStruct(facts["shape"], facts["dtype"])
            for name, facts in manifest["arrays"].items()
            if name.startswith(_PREFIX)
        }
        targets.update({name: _target(x) for name, x in (saved if like is None else like).items()})
        for name, target in targets.items():
            if name not in saved:
                raise UserError(f"{path} has no weight named {name}.{suggestion(name, saved)}")
            shape = saved[name].shape
            if shape != reader.stored_shape(target) and not hasattr(
                variables.get(name), "relayout"
            ):
                raise UserError(f"{name} has shape {shape} in {path}, but {target.shape} here.")
        if variables and (unused := [name for name in saved if name not in targets]):
            message = "the model has no place for %d of the arrays in %s, such as %s"
            logger.warning(message, len(unused), path, unused[0])
        return {_PREFIX + name: target for name, target in targets.items()}

    restored = reader.restore(path, choose_targets, reader.steps_to_try(path, checkpoint))
    if restored is None:
        raise UserError(f"{path} has no checkpoint yet; train until it saves one.")
    weights = {}
    for name, target in targets.items():
        array = restored.arrays.pop(_PREFIX + name)
        if array.shape != target.shape:
            array = jax.device_put(variables[name].relayout(array, target), target.sharding)
        weights[name] = array if array.dtype == target.dtype else array.astype(target.dtype)
    return weights


def _target(like: Any) -> jax.ShapeDtypeStruct:
    sharding = getattr(like, "sharding", None)
    if not isinstance(getattr(sharding, "mesh", None), Mesh):
        sharding = NamedSharding(one_device_mesh(jax.local_devices()[0]), PartitionSpec())
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)
