"""The `data` section of a recommender's config. docs/recommender.md has every key."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tpuframe.config import Fraction, PositiveInt, Problem, Section
from tpuframe.data.config import DataConfig
from tpuframe.tasks.recsys.files import DataFiles, Names, as_tuple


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
class RecommenderDataConfig(DataFiles):
    eval: Names | None = None
    holdout: Fraction = 0.0
    """The share of `train`, from its end, that is the eval data."""
    label_field: str = "label"
    sparse_fields: tuple[str | SparseFeatures, ...] = ()
    dense_fields: tuple[str, ...] = ()
    dense_transform: Literal["none", "log"] = "none"
    allow_missing: bool = False
    reader_version: Literal[1, 2] = 2
    """Version 1 hashes a CSV cell such as 12e345 as the number that it also spells."""

    @property
    def tables(self) -> list[SparseFeatures]:
        return [SparseFeatures(e) if isinstance(e, str) else e for e in self.sparse_fields]

    @property
    def num_features(self) -> list[int]:
        return [len(as_tuple(table.fields)) for table in self.tables]

    @property
    def feature_fields(self) -> list[str]:
        sparse = (as_tuple(names) for t in self.tables for names in (t.fields, t.weight_fields))
        return [*(name for names in sparse for name in names), *self.dense_fields]

    @property
    def has_eval(self) -> bool:
        return self.eval is not None or self.holdout > 0

    def file_options(self) -> DataConfig:
        return replace(super().file_options(), reader_version=self.reader_version)

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        if self.holdout and self.eval is not None:
            yield "holdout", "takes the place of data.eval; set that to null, or remove this."
        if self.dense_transform != "none" and not self.dense_fields:
            yield "dense_transform", "has no input; remove it, or set data.dense_fields."
        if self.allow_missing and self.reader_version == 1:
            yield "allow_missing", "needs data.reader_version=2, and so a new run."
        if not self.sparse_fields:
            yield "sparse_fields", "is empty; name the fields that hold ids, as in [user, item]."
        ids = [name for table in self.tables for name in as_tuple(table.fields)]
        for name in sorted({name for name in ids if ids.count(name) > 1}):
            yield "sparse_fields", f"names {name!r} twice; keep one."
        if self.label_field in self.feature_fields:
            yield "label_field", f"{self.label_field!r} is also a feature, which gives it away."
