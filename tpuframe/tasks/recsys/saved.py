"""A run with embedding tables, opened from its directory alone."""

import contextlib
import dataclasses
import functools
import logging
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, ClassVar

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh

from tpuframe.checkpoint.fitting import MODEL_PREFIX, Wanted
from tpuframe.checkpoint.reader import Arrays, Manifest, Restored
from tpuframe.checkpoint.run_directory import CONFIG_FILE
from tpuframe.config import Section, yaml_text
from tpuframe.config.sources import merge, parse_overrides
from tpuframe.embedding import EmbeddingTable
from tpuframe.errors import UserError
from tpuframe.parallel import pod
from tpuframe.parallel.devices import find_devices
from tpuframe.parallel.mesh import one_device_mesh
from tpuframe.parallel.mesh_config import AXES
from tpuframe.pretrained.saved_run import Checkpoint, open_run
from tpuframe.storage import names_in, to_path, write_atomically
from tpuframe.tasks.config import RunConfig, TrainedModel
from tpuframe.tasks.recsys.table_export import row_blocks, write_blocks
from tpuframe.training.config import TrainConfig
from tpuframe.training.task import Task
from tpuframe.training.weights import ModelLayout

DEFAULT_TOP = 10
_FORGOTTEN = {"train": None, "eval": None, "holdout": 0.0, "item_vectors": None}
# These change no prediction by themselves. Setting the first is how a job gets past a bad record.
_NOT_JOB_SETTINGS = ("skip_bad_records", "held_out_events", "keep_duplicates", "item_vectors")


@dataclasses.dataclass(frozen=True)
class _ModelChoice(Section):
    checkpoint: Checkpoint = "latest"


@dataclasses.dataclass(frozen=True)
class _Choices(Section):
    model: _ModelChoice = dataclasses.field(default_factory=_ModelChoice)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)


@dataclasses.dataclass(frozen=True)
class Loaded:
    task: Any
    model: Any
    mesh: Mesh
    batch_size: int
    manifest: Manifest


class SavedRecommender(TrainedModel):
    """Starts no device and reads no weight until a method needs them."""

    config_class: ClassVar[type[RunConfig]]
    config: Any

    def __init__(self, name: str, overrides: Sequence[str] = ()) -> None:
        given = parse_overrides(overrides)
        model = given.get("model")
        which = model.pop("checkpoint", "latest") if isinstance(model, dict) else "latest"
        # Checked apart from the mesh, since any batch size will do where rows can be padded.
        choices = _Choices.from_mapping(
            {"model": {"checkpoint": which}, "train": given.pop("train", None)}
        )
        run = open_run(name, choices.model.checkpoint)
        assert run is not None
        self._run, self.path = run, run.path
        self._batch_size = choices.train.global_batch_size
        self.config = self.config_class.from_mapping(merge(self.inherited(self._run.values), given))

    def inherited(self, stored: dict[str, Any]) -> dict[str, Any]:
        """The run's model and its way of reading data, but not where it ran."""
        devices = math.prod(int(stored["mesh"].get(axis, 1)) for axis in AXES)
        tpu = {
            "mixed_precision": stored["tpu"]["mixed_precision"],
            "batch_size_per_core": max(32, int(stored["train"]["global_batch_size"]) // devices),
        }
        data = {key: _FORGOTTEN.get(key, value) for key, value in stored["data"].items()}
        model = stored["model"] | {"pretrained": None, "checkpoint": "latest"}
        return {"model": model, "data": data, "tpu": tpu}

    def make_task(self, manifest: Manifest, mesh: Mesh, batch_size: int) -> Task:
        """The task that builds a checkpoint's model, with no optimizer state."""
        raise NotImplementedError

    def exported_rows(self, blocks: Iterator[np.ndarray], dense: Arrays) -> Iterator[np.ndarray]:
        """A table's blocks of rows, as an export holds them."""
        return blocks

    def exported_dense(self, dense: Arrays) -> Arrays:
        """The weights outside the tables, as an export holds them."""
        return dense

    def export_extras(self, folder: epath.Path) -> None:
        """Writes what else an export holds."""

    def export(self, out_dir: str, *, dtype: str = "float32", adapter: bool = False) -> None:
        """Writes the tables and the other weights for NumPy. It runs on the CPU."""
        if adapter or dtype != "float32":
            flag = "--adapter" if adapter else f"--dtype {dtype}"
            raise UserError(f"a recommender exports all its weights in float32; leave out {flag}.")
        folder = to_path(out_dir)
        if names_in(folder) or folder.is_file():
            raise UserError(f"{out_dir} is in use; give a new or an empty folder, or remove it.")
        jax.config.update("jax_platforms", "cpu")
        mesh = one_device_mesh(jax.devices("cpu")[0])
        _, layout, restored = self._restore(mesh, batch_size=1, unread="embedding.")
        dense = {
            name.removeprefix(MODEL_PREFIX): np.asarray(x) for name, x in restored.arrays.items()
        }
        checkpoint = self.path / "checkpoints" / str(restored.step)
        folder.mkdir(parents=True, exist_ok=True)
        with _npz(folder / "tables.npz") as add:
            for name, table in layout.variables.items():
                if isinstance(table, EmbeddingTable):
                    shape = table.vocabulary_size, table.width
                    blocks = row_blocks(checkpoint, MODEL_PREFIX + name, *shape)
                    with add(table.table_name) as entry:
                        write_blocks(entry, shape, self.exported_rows(blocks, dense))
        with _npz(folder / "dense.npz") as add:
            for name, values in self.exported_dense(dense).items():
                with add(name) as entry:
                    np.lib.format.write_array(entry, values)
        self.export_extras(folder)
        config = self.config.to_mapping()
        described = {key: config[key] for key in ("task", "model", "data")}
        write_atomically(folder / CONFIG_FILE, yaml_text.dump(described))  # Last: it is complete.

    def job_settings(self, **others: Any) -> dict[str, Any]:
        """What a resumed `predict` must find unchanged."""
        sums = sorted(facts["checksum"] for facts in self.loaded.manifest["arrays"].values())
        data = {
            k: v for k, v in self.config.data.to_mapping().items() if k not in _NOT_JOB_SETTINGS
        }
        facts = {"command": "predict", "weights": f"{zlib.crc32(repr(sums).encode()):08x}"}
        return facts | {f"data.{key}": value for key, value in data.items()} | others

    @functools.cached_property
    def loaded(self) -> Loaded:
        devices = find_devices(self.config.tpu)
        if not pod.is_leader():
            logging.getLogger("tpuframe").setLevel(logging.ERROR)
        _, mesh, default = self.config.placed_on(devices)
        batch_size = self._batch_size or default
        return self._load(mesh, batch_size + -batch_size % mesh.size)

    def _load(self, mesh: Mesh, batch_size: int) -> Loaded:
        # The tables' optimizer state is not needed to predict.
        task, layout, restored = self._restore(mesh, batch_size, unread="embedding.slots.")
        arrays = {name: restored.arrays[MODEL_PREFIX + name] for name in layout.shapes}
        return Loaded(task, layout.merge(arrays), mesh, batch_size, restored.manifest)

    def _restore(
        self, mesh: Mesh, batch_size: int, unread: str
    ) -> tuple[Task, ModelLayout, Restored]:
        """Checks the checkpoint's files, and reads the arrays whose names lack the prefix."""
        tried: list[tuple[Task, ModelLayout]] = []

        def choose(manifest: Manifest) -> Wanted:
            task = self.make_task(manifest, mesh, batch_size)
            tried.append((task, layout := ModelLayout(task.build, mesh)))
            shapes = {name: x for name, x in layout.shapes.items() if not name.startswith(unread)}
            return Wanted.of_model(shapes, layout.variables)

        restored = self._run.restore(choose, unread=(MODEL_PREFIX + unread,))
        return *tried[-1], restored


@contextlib.contextmanager
def _npz(path: epath.Path) -> Iterator[Callable[[str], IO[bytes]]]:
    """Gives a function that opens an array's entry. `np.savez` would need whole arrays."""
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        yield lambda name: archive.open(f"{name}.npy", "w", force_zip64=True)
