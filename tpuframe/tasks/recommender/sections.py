"""The `data` section of a recommender's config. docs/recommender.md has every key."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tpuframe.config import PositiveInt, Problem, Section
from tpuframe.data.config import DataConfig, FileFormat
from tpuframe.errors import ConfigError

Names = str | tuple[str, ...]


def as_tuple(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


@dataclass(frozen=True)
class SparseFeatures(Section):
    """Fields of ids that share one table."""

    fields: Names
    vocabulary_size: PositiveInt | None = None
    hashed: bool = False
    combiner: Literal["sum", "mean", "sqrtn"] = "sum"
    weight_fields: Names = ()

    @property
    def table_name(self) -> str:
        return as_tuple(self.fields)[0]

    def problems(self) -> Iterator[Problem]:
        count = len(as_tuple(self.fields))
        if not count:
            yield "fields", "is empty; name at least one field."
        if len(as_tuple(self.weight_fields)) not in (0, count):
            yield "weight_fields", f"needs one name for each of the {count} fields."
        if self.hashed and self.vocabulary_size is None:
            yield "vocabulary_size", "is required with hashed: it is the number of buckets."


@dataclass(frozen=True)
class RecommenderDataConfig(Section):
    train: Names | None = None
    eval: Names | None = None
    label_field: str = "label"
    sparse_fields: tuple[str | SparseFeatures, ...] = ()
    dense_fields: tuple[str, ...] = ()
    skip_bad_records: bool = False
    format: FileFormat | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    columns: tuple[str, ...] | None = None

    @property
    def tables(self) -> list[SparseFeatures]:
        return [SparseFeatures(e) if isinstance(e, str) else e for e in self.sparse_fields]

    @property
    def all_fields(self) -> list[str]:
        sparse = (as_tuple(names) for t in self.tables for names in (t.fields, t.weight_fields))
        return [self.label_field, *(name for names in sparse for name in names), *self.dense_fields]

    def file_options(self) -> DataConfig:
        """The keys that say how to read a file, as the record reader takes them."""
        keys = ("skip_bad_records", "format", "encoding", "delimiter", "quoted", "columns")
        return DataConfig(**{key: getattr(self, key) for key in keys})

    def problems(self) -> Iterator[Problem]:
        for key in ("train", "eval"):
            paths = getattr(self, key)
            if paths is not None and not (paths and all(as_tuple(paths))):
                yield key, "is empty; give a file, a folder or a glob."
        if not self.sparse_fields:
            yield "sparse_fields", "is empty; name the fields that hold ids, as in [user, item]."
        ids = [name for table in self.tables for name in as_tuple(table.fields)]
        for name in sorted({name for name in ids if ids.count(name) > 1}):
            yield "sparse_fields", f"names {name!r} twice; keep one."
        if self.label_field in self.all_fields[1:]:
            yield "label_field", f"{self.label_field!r} is also a feature, which gives it away."
        try:
            self.file_options()
        except ConfigError as error:
            yield from error.problems
