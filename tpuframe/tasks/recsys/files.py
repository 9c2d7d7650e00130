"""The keys of a `data` section that say how to read its files."""

import dataclasses
from collections.abc import Iterator

from tpuframe.config import Problem, Section
from tpuframe.data.config import DataConfig, FileFormat
from tpuframe.data.corrections import corrections_to_files
from tpuframe.errors import ConfigError

Names = str | tuple[str, ...]


def as_tuple(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


@dataclasses.dataclass(frozen=True)
class DataFiles(Section):
    train: Names | None = None
    skip_bad_records: bool = False
    format: FileFormat | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    columns: tuple[str, ...] | None = None
    subset: str | None = dataclasses.field(default=None, kw_only=True)

    @property
    def train_paths(self) -> Names:
        if self.train is None:
            raise ConfigError([("data.train", "is not set; give a file, a folder or a glob.")])
        return self.train

    def file_options(self) -> DataConfig:
        """These keys as the record reader takes them."""
        keys = ("skip_bad_records", "format", "encoding", "delimiter", "quoted", "columns")
        return DataConfig(**{key: getattr(self, key) for key in (*keys, "subset")})

    def corrections(self, *, read_every_split: bool = False) -> Iterator[str]:
        """See `RunConfig.corrections`."""
        paths, options = as_tuple(self.train or ()), self.file_options()
        return corrections_to_files(paths, options, "train", read_every_split=read_every_split)

    def problems(self) -> Iterator[Problem]:
        for key in ("train", "eval"):
            paths = getattr(self, key, None)
            if paths is not None and not (paths and all(as_tuple(paths))):
                yield key, "is empty; give a file, a folder or a glob."
        try:
            self.file_options()
        except ConfigError as error:
            yield from error.problems
