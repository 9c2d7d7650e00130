"""How a table's rows are dealt to the shards."""

from dataclasses import dataclass
from typing import Any

from tpuframe.embedding.table import TableConfig

# A shard's rows fill whole tiles of 8 on each of up to 4 SparseCores.
ROW_ALIGNMENT = 32


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class RowLayout:
    """A table is stored as [rows, shards, dim] for "mod" and [shards, rows, dim] for "div".

    Either is the table in id order, padded and reshaped. So a stored array can be read without
    knowing the mesh or the strategy that wrote it.
    """

    table: TableConfig
    num_shards: int

    @property
    def shard_axis(self) -> int:
        return 1 if self.table.sharding == "mod" else 0

    @property
    def rows_per_shard(self) -> int:
        rows = -(-self.table.vocabulary_size // self.num_shards)
        return round_up(rows, ROW_ALIGNMENT)

    def shape(self, width: int, num_shards: int | None = None) -> tuple[int, ...]:
        """The stored shape of all the shards, or of `num_shards` of them."""
        sizes = [self.rows_per_shard, width]
        sizes.insert(self.shard_axis, num_shards or self.num_shards)
        return tuple(sizes)

    def positions(self, ids: Any) -> Any:
        """Renumbers ids as `shard * rows_per_shard + row`, so that each shard owns one range."""
        if self.table.sharding == "div" or self.num_shards == 1:
            return ids
        return ids % self.num_shards * self.rows_per_shard + ids // self.num_shards

    def ids(self, shard: Any, rows: Any) -> Any:
        """The ids that `shard` keeps in `rows`."""
        if self.table.sharding == "div":
            return shard * self.rows_per_shard + rows
        return rows * self.num_shards + shard
