"""The weights of any run, without its optimizer, its data or its config."""

import logging
import os
from collections.abc import Mapping
from typing import Any, Literal

import jax
from etils import epath
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.checkpoint.fitting import MODEL_PREFIX, Wanted, restore_trained
from tpuframe.checkpoint.reader import Arrays, Manifest
from tpuframe.checkpoint.run_directory import is_run_directory
from tpuframe.errors import UserError, suggestion
from tpuframe.parallel.mesh import one_device_mesh
from tpuframe.storage import to_path
from tpuframe.training.weights import named_leaves

logger = logging.getLogger(__name__)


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
) -> Arrays:
    targets: dict[str, jax.ShapeDtypeStruct] = {}

    def choose(manifest: Manifest) -> Wanted:
        saved = {
            name.removeprefix(MODEL_PREFIX): jax.ShapeDtypeStruct(facts["shape"], facts["dtype"])
            for name, facts in manifest["arrays"].items()
            if name.startswith(MODEL_PREFIX)
        }
        targets.update({name: _target(x) for name, x in (saved if like is None else like).items()})
        wanted = Wanted.of_model(targets, variables)
        for misfit in wanted.misfits(manifest):
            name = misfit.name.removeprefix(MODEL_PREFIX)
            if misfit.saved is None:
                raise UserError(f"{path} has no weight named {name}.{suggestion(name, saved)}")
            raise UserError(f"{name} has shape {misfit.saved} in {path}, but {misfit.wanted} here.")
        if variables and (unused := wanted.left_over(manifest, MODEL_PREFIX)):
            message = "the model has no place for %d of the arrays in %s, such as %s"
            logger.warning(message, len(unused), path, unused[0].name.removeprefix(MODEL_PREFIX))
        return wanted

    arrays, weights = restore_trained(path, choose, checkpoint).arrays, {}
    for name, target in targets.items():
        array = arrays.pop(MODEL_PREFIX + name)
        weights[name] = array if array.dtype == target.dtype else array.astype(target.dtype)
    return weights


def _target(like: Any) -> jax.ShapeDtypeStruct:
    sharding = getattr(like, "sharding", None)
    if not isinstance(getattr(sharding, "mesh", None), Mesh):
        sharding = NamedSharding(one_device_mesh(jax.local_devices()[0]), PartitionSpec())
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)
