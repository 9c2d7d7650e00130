"""Vectors that describe items, such as those of their titles, as the model takes them."""

import dataclasses
import json
import logging
import reprlib
import zlib
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow
from etils import epath

from tpuframe.data.config import DataConfig
from tpuframe.data.records.reader import read_fields
from tpuframe.data.records.record import BadRecord, BadRecords, Fields
from tpuframe.errors import DataError
from tpuframe.tasks.recsys import values
from tpuframe.tasks.recsys.files import Names, as_tuple
from tpuframe.tasks.sequential import catalogue
from tpuframe.tasks.sequential.event_files import EventDataConfig, read_id

logger = logging.getLogger(__name__)

VECTOR_FIELD = "embedding"
_BLOCK_ITEMS = 8192


class VectorFile(NamedTuple):
    """What `data.item_vectors` holds."""

    name: str
    items: list[str]
    vectors: np.ndarray
    """float32 [items, the embedding model's width]."""

    def fingerprint(self) -> str:
        checksum = zlib.crc32(self.vectors.data, zlib.crc32(json.dumps(self.items).encode()))
        return f"{len(self.items):,} vectors with checksum {checksum:08x}"


@dataclasses.dataclass(frozen=True, eq=False)
class ItemVectors:
    """Each item's vector, reduced to its leading principal components.

    A text model's vectors all point nearly the same way, and a few directions hold most of what is
    left. So they are centred, and the strong directions are scaled down to the level of the others.
    The first run fits this map, and the runs that start from it keep it.
    """

    mean: np.ndarray
    """[the embedding model's width]"""
    components: np.ndarray
    """[the embedding model's width, width]"""
    values: np.ndarray
    """[items, width]: `(vector - mean) @ components`, or zeros for an item with no vector."""

    @classmethod
    def fit(cls, file: VectorFile, most_components: int) -> Self:
        """The map for a file's vectors, with no item yet."""
        mean = file.vectors.mean(axis=0, dtype=np.float64)
        centred = (block - mean for block in _blocks(file.vectors))
        covariance: Any = sum(block.T @ block for block in centred) / len(file.items)
        variances, directions = (x[..., ::-1] for x in np.linalg.eigh(covariance))
        if variances[0] <= 1e-12 * (mean @ mean):
            raise DataError(f"all vectors of {file.name} are the same; embed texts that differ")
        width = min(most_components, int(np.sum(variances > 1e-6 * variances[0])))
        variances, directions = variances[:width], directions[:, :width]
        # A direction's sign is arbitrary, and every host must choose the same.
        directions = directions * np.sign(directions[np.abs(directions).argmax(0), range(width)])
        # Adding the mean variance keeps weak directions, which may be noise, from being blown up.
        gains = 1 / (variances + variances.mean())
        components = directions * np.sqrt(gains / (gains @ variances))  # Vectors of norm about 1.
        empty = np.zeros((0, width), np.float32)
        return cls(mean.astype(np.float32), components.astype(np.float32), empty)

    @property
    def width(self) -> int:
        return self.components.shape[1]

    def is_given(self) -> np.ndarray:
        """bool [items]: whether an item has a vector."""
        return np.asarray(self.values.any(axis=1))

    def of(self, items: np.ndarray) -> np.ndarray:
        """[..., width] for item numbers [...]. Padding, which is negative, gets zeros."""
        found = self.values[items]
        found[items < 0] = 0
        return found

    def with_room_for(self, num_items: int) -> Self:
        spare = ((0, num_items - len(self.values)), (0, 0))
        return dataclasses.replace(self, values=np.pad(self.values, spare))

    def updated(self, file: VectorFile, numbers: np.ndarray, num_items: int) -> Self:
        """With a file's vectors for the items that `numbers` gives, among `num_items` in all."""
        if file.vectors.shape[1] != len(self.mean):
            raise DataError(
                f"the vectors of {file.name} have {file.vectors.shape[1]} values, but the run's "
                f"had {len(self.mean)}; embed these items with the same model"
            )
        new = np.concatenate([(x - self.mean) @ self.components for x in _blocks(file.vectors)])
        result = self.with_room_for(num_items)
        old = result.values[numbers]
        is_changed = old.any(axis=1) & (np.linalg.norm(new - old, axis=1) > 0.1)
        if is_changed.any():
            logger.warning(
                f"{file.name} changes the vectors of {is_changed.sum():,} items; if their texts "
                "are the same, it comes from another model than the run's, and will rank badly"
            )
        result.values[numbers] = new
        return result

    def save(self, run_dir: epath.Path) -> None:
        folder = run_dir / catalogue.FOLDER
        catalogue.write(folder, "vectors", {"vector": _as_lists(self.values)})
        columns = {"mean": self.mean, "components": _as_lists(self.components)}
        catalogue.write(folder, "components", columns)

    @classmethod
    def load(cls, run_dir: epath.Path, num_items: int) -> Self | None:
        folder = run_dir / catalogue.FOLDER
        if not (folder / "vectors.parquet").exists():
            return None
        (vectors, _), (fitted, _) = (catalogue.read(folder, x) for x in ("vectors", "components"))
        if len(vectors) != num_items:
            message = f"{folder} has vectors for other items than its own; {catalogue.REWRITE}."
            raise catalogue.CatalogueError(message)
        mean = fitted["mean"].to_numpy()
        return cls(mean, _as_matrix(fitted["components"]), _as_matrix(vectors["vector"]))


def read_vectors(paths: Names, data: EventDataConfig) -> VectorFile:
    """`data.format` and the like describe the log, so they do not apply here."""
    keys = f"data.item_field; `tpuframe embed` adds {VECTOR_FIELD!r} to records that have it"
    fields = Fields((data.item_field, VECTOR_FIELD), as_text=False, raw=True, config_keys=keys)
    bad, progress = BadRecords(data.skip_bad_records), values.Progress("read")
    found: dict[str, np.ndarray] = {}
    for record in read_fields(paths, fields, DataConfig(), bad, None):
        progress.add(1)
        try:
            item = read_id(data.item_field, record[data.item_field])
            vector = _vector(record[VECTOR_FIELD])
            if len(vector) != (width := len(next(iter(found.values()), vector))):
                raise BadRecord(f"its vector has {len(vector)} values, but the first has {width}")
            if item in found and not np.allclose(found[item], vector, rtol=1e-2, atol=1e-3):
                raise BadRecord(f"item {item!r} has another vector earlier; keep one of them")
            found.setdefault(item, vector)
        except BadRecord as cause:
            bad.add(record.where, cause)
    name, items = ", ".join(as_tuple(paths)), sorted(found)
    if not items:
        raise DataError(f"there is no usable record in {name}")
    return VectorFile(name, items, np.stack([found[item] for item in items]))


def _vector(value: Any) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            vector = np.array(values.listed(value), np.float32)
    except (ValueError, TypeError, OverflowError):
        vector = np.zeros(0, np.float32)
    if vector.ndim > 1:
        raise BadRecord(f"{VECTOR_FIELD!r} holds several vectors; embed with --pool mean")
    if not (len(vector) and np.isfinite(vector).all()):
        raise BadRecord(f"{VECTOR_FIELD!r} holds {reprlib.repr(value)}, not a list of numbers")
    return vector


def _blocks(vectors: np.ndarray) -> list[np.ndarray]:
    return np.split(vectors, range(_BLOCK_ITEMS, len(vectors), _BLOCK_ITEMS))


def _as_lists(matrix: np.ndarray) -> pyarrow.Array:
    return pyarrow.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def _as_matrix(column: pyarrow.ChunkedArray) -> np.ndarray:
    return column.combine_chunks().flatten().to_numpy().reshape(len(column), -1)
