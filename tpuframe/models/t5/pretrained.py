"""Loads a trained T5 from a run directory, a Hugging Face folder or the hub."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh

from tpuframe.errors import UserError
from tpuframe.models.t5.huggingface.reader import HuggingFaceModel
from tpuframe.models.t5.model import T5
from tpuframe.models.t5.saved_run import Checkpoint, SavedRun
from tpuframe.models.t5.specs import SpecName
from tpuframe.models.t5.task import T5Task
from tpuframe.parallel.mesh import AXES, with_standard_axes
from tpuframe.storage import to_path
from tpuframe.training.run_directory import is_run_directory
from tpuframe.training.weights import ModelLayout

Source = HuggingFaceModel | SavedRun


def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    spec: SpecName = "auto",
    *,
    mesh: Mesh | None = None,
    checkpoint: Checkpoint = "latest",
) -> T5:
    """The model of a hub name, a Hugging Face folder or a run directory, in float32.

    With a `mesh`, each weight goes straight to its shards. `checkpoint` chooses among a run's.
    """
    source = open_source(os.fspath(name_or_folder), checkpoint)
    home = one_device_mesh(jax.local_devices()[0]) if mesh is None else with_standard_axes(mesh)
    layout = ModelLayout(T5Task(source.config, spec).build, home)
    with jax.set_mesh(home):
        weights = source.read(layout.shapes)
    if mesh is None:  # Tied to no device, so that the model works under any mesh.
        weights = {name: jnp.asarray(np.asarray(weights.pop(name))) for name in list(weights)}
    return layout.merge(weights)


def open_source(name: str, checkpoint: Checkpoint = "latest") -> Source:
    """Reads a model's architecture. Its weights wait for `read`."""
    if not name.strip():
        raise UserError("the model's name is empty; give a run directory, a folder or a hub name.")
    run_dir, step = find_run(name) or (None, None)
    if checkpoint != "latest" and (run_dir is None or step is not None):
        raise UserError(f"only a run directory has checkpoints to choose from, and {name} is none.")
    if run_dir is None:
        return HuggingFaceModel(name)
    return SavedRun(run_dir, checkpoint if step is None else step)


def find_run(name: str) -> tuple[epath.Path, int | None] | None:
    """The run directory that a name stands for, and the step if it is RUN_DIR/checkpoints/STEP."""
    path = to_path(name)
    if is_run_directory(path):
        return path, None
    names_step = path.name.isdecimal() and path.parent.name == "checkpoints"
    if names_step and is_run_directory(path.parent.parent):
        return path.parent.parent, int(path.name)
    return None


def one_device_mesh(device: jax.Device) -> Mesh:
    return with_standard_axes(Mesh(np.array([device]), AXES[:1]))
