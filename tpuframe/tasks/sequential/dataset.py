"""What a run trains on: its log, joined to the earlier run's, and the vectors of its items."""

import contextlib
import dataclasses
from typing import Any

from etils import epath

from tpuframe.checkpoint.reader import Manifest
from tpuframe.checkpoint.run_directory import refuse_changes
from tpuframe.errors import DataError
from tpuframe.tasks.recsys.warm_start import EARLIER_STEPS, Origin, earlier_origin, find_origin
from tpuframe.tasks.sequential.catalogue import FOLDER, REWRITE, CatalogueError
from tpuframe.tasks.sequential.events import UNKNOWN, Events, read_events
from tpuframe.tasks.sequential.item_vectors import ItemVectors, VectorFile, read_vectors
from tpuframe.tasks.sequential.joining import after_training, joined

# Names in a checkpoint's identity, with what they were in runs from before they were recorded.
HELD_OUT, VECTOR_FILE, NEW_LOG = "data.held_out_events", "data.item_vectors", "data.train (new)"
_BEFORE_THEY_WERE_RECORDED: dict[str, Any] = {HELD_OUT: 2, VECTOR_FILE: None}


@dataclasses.dataclass(frozen=True)
class Catalogue:
    """All that a run keeps of its data."""

    events: Events
    vectors: ItemVectors | None

    def save(self, run_dir: epath.Path) -> None:
        self.events.save(run_dir)
        if self.vectors:
            self.vectors.save(run_dir)
        else:  # An attempt that saved no checkpoint may have had some.
            (run_dir / FOLDER / "vectors.parquet").unlink(missing_ok=True)

    @classmethod
    def load(cls, run_dir: epath.Path) -> "Catalogue":
        events = Events.load(run_dir)
        return cls(events, ItemVectors.load(run_dir, len(events.items)))

    @classmethod
    def of(cls, origin: Origin) -> "Catalogue":
        catalogue = cls.load(origin.run.path)
        catalogue.check_belongs_to(origin.manifest, origin.run.path)
        return catalogue

    def check_belongs_to(self, manifest: Manifest, run_dir: epath.Path) -> None:
        is_its_log = manifest["identity"]["data.train"] == self.events.fingerprint()
        if not is_its_log or has_vectors(manifest) != (self.vectors is not None):
            raise CatalogueError(f"{run_dir / FOLDER} is not this checkpoint's; {REWRITE}.")

    def with_vectors(self, file: VectorFile, most_components: int) -> "Catalogue":
        """With the file's vectors, and with the items that only the file has."""
        if self.vectors is None and (self.events.numbers_of(file.items) == UNKNOWN).all():
            raise DataError(
                f"no item of the log is in {file.name}: its ids look like {file.items[0]!r}, and "
                f"the log's like {self.events.items[0]!r}. Check data.item_field"
            )
        events = self.events.with_items(file.items)
        vectors = self.vectors or ItemVectors.fit(file, most_components)
        return Catalogue(
            events, vectors.updated(file, events.numbers_of(file.items), len(events.items))
        )


@dataclasses.dataclass(frozen=True)
class Dataset:
    catalogue: Catalogue
    identity: dict[str, Any]
    """What a resume must find unchanged."""
    num_duplicates: int
    origin: Origin | None
    """The checkpoint that the run goes on from."""
    earlier_items: int = 0
    """The items of the earlier run, if `origin` is that run's."""


def has_vectors(manifest: Manifest) -> bool:
    """Whether a checkpoint's model takes item vectors."""
    return "model.projection.kernel" in manifest["arrays"]


def open_dataset(config: Any) -> Dataset:
    """All hosts must call it."""
    data, origin = config.data, find_origin(config)
    log = read_events(data.train_paths, data)
    file = read_vectors(data.item_vectors, data) if data.item_vectors else None
    identity = {
        HELD_OUT: data.held_out_events,
        VECTOR_FILE: file and file.fingerprint(),
        EARLIER_STEPS: origin.earlier_steps if origin else 0,
    }
    if config.model.pretrained is not None:
        identity[NEW_LOG] = log.fingerprint()

    def dataset(catalogue: Catalogue, earlier_items: int = 0) -> Dataset:
        facts = identity | {"data.train": catalogue.events.fingerprint()}
        return Dataset(catalogue, facts, log.num_duplicates, origin, earlier_items)

    if origin and origin.is_own:
        refuse_changes(origin.run.path, _BEFORE_THEY_WERE_RECORDED | {**origin.identity}, identity)
    if config.model.pretrained is None:
        catalogue = Catalogue(log, None)
        if file:
            catalogue = catalogue.with_vectors(file, config.model.item_vector_dim)
            catalogue = _as_first_fitted(catalogue, origin)
        return dataset(catalogue)

    assert origin is not None
    if origin.is_own:
        with contextlib.suppress(CatalogueError):  # Then it is made again from the earlier run's.
            return dataset(Catalogue.of(origin))
        origin = earlier_origin(config)
    earlier = Catalogue.of(origin)
    held_out_events = (_BEFORE_THEY_WERE_RECORDED | {**origin.identity})[HELD_OUT]
    events = joined(after_training(earlier.events, held_out_events), log, data.time_field)
    vectors = earlier.vectors and earlier.vectors.with_room_for(len(events.items))
    catalogue = Catalogue(events, vectors)
    if file:
        catalogue = catalogue.with_vectors(file, config.model.item_vector_dim)
    return dataset(catalogue, len(earlier.events.items))


def _as_first_fitted(catalogue: Catalogue, origin: Origin | None) -> Catalogue:
    """A resume keeps the stored vectors, since another machine may find other components."""
    if origin:
        with contextlib.suppress(CatalogueError):
            if vectors := ItemVectors.load(origin.run.path, len(catalogue.events.items)):
                return Catalogue(catalogue.events, vectors)
    return catalogue
