"""How a table's rows are dealt to the shards and stored there."""

from dataclasses import dataclass
from typing import Any, Self

# A shard's rows fill whole tiles of 8 on each of up to 4 SparseCores.
ROW_ALIGNMENT = 32
TPU_LANES = 128
WIDEST_UNPADDED_ROW = 56


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def tpu_width(width: int) -> int:
    """Pads wide rows to whole lanes; the TPU compiler would copy the table to do so every step."""
    return width if width <= WIDEST_UNPADDED_ROW else round_up(width, TPU_LANES)


@dataclass(frozen=True)
class RowLayout:
    """Rows are stored as [shards, rows, width] for "mod" and [shards, 1, rows, width] for "div".

    The unit axis lets a checkpoint's shapes say how to read it, whatever mesh wrote it.
    """

    vocabulary_size: int
    sharding: str
    num_shards: int

    @classmethod
    def of_stored(cls, vocabulary_size: int, shape: tuple[int, ...]) -> Self:
        return cls(vocabulary_size, "div" if len(shape) == 4 else "mod", shape[0])

    @property
    def rows_per_shard(self) -> int:
        return round_up(-(-self.vocabulary_size // self.num_shards), ROW_ALIGNMENT)

    def shape(self, width: int) -> tuple[int, ...]:
        marker = (1,) if self.sharding == "div" else ()
        return self.num_shards, *marker, self.rows_per_shard, width

    def index(self, ids: Any) -> tuple[Any, ...]:
        """Where `ids` are in the stored array: the shard comes first and the row last."""
        if self.sharding == "div":
            return ids // self.rows_per_shard, 0, ids % self.rows_per_shard
        return ids % self.num_shards, ids // self.num_shards

    def positions(self, ids: Any) -> Any:
        """Renumbers ids as `shard * rows_per_shard + row`, so that each shard owns one range."""
        if self.sharding == "div" or self.num_shards == 1:
            return ids
        shards, rows = self.index(ids)
        return shards * self.rows_per_shard + rows

    def ids(self, shard: Any, rows: Any) -> Any:
        """The ids that `shard` keeps in `rows`."""
        if self.sharding == "div":
            return shard * self.rows_per_shard + rows
        return rows * self.num_shards + shard
