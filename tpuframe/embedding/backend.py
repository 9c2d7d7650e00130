"""What the layer needs of a way to run its tables."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from tpuframe.embedding.entries import Entries
from tpuframe.embedding.layout import RowLayout
from tpuframe.embedding.optimizers import Arrays
from tpuframe.embedding.placement import Placement
from tpuframe.embedding.table import TableConfig
from tpuframe.errors import DataError

SMALLEST_CAPACITY = 1024


@dataclass(frozen=True)
class TableBackend(abc.ABC):
    """How one table is stored. It holds no arrays, so `jit` takes it as static."""

    table: TableConfig
    placement: Placement

    @property
    def layout(self) -> RowLayout:
        return RowLayout(self.table.vocabulary_size, self.table.sharding, self.placement.num_shards)

    @property
    def activation_shape(self) -> tuple[int, int, int]:
        return self.placement.batch_size, self.table.num_features, self.table.dim

    def stored_width(self, width: int) -> int:
        """The room that a row of `width` values takes."""
        return width

    @classmethod
    @abc.abstractmethod
    def stacks(cls, backends: Sequence["TableBackend"]) -> tuple["Stack", ...]:
        """Groups a layer's tables into those that are looked up and updated together."""

    def fixed_capacity(self, entries: Entries) -> int | None:
        """The most ids that a host may enqueue, if the table sets a limit."""
        if self.table.max_ids_per_example is None:
            return None
        examples = len(self.placement.host_examples)
        capacity = examples * self.table.max_ids_per_example
        if len(entries.ids) > capacity:
            raise DataError(
                f"table {self.table.name!r}: {len(entries.ids)} ids for {examples} examples "
                f"exceed max_ids_per_example={self.table.max_ids_per_example}; raise it to at "
                f"least {-(-len(entries.ids) // examples)}"
            )
        return capacity

    def agreed_capacity(self, needed: int) -> int:
        """A power of two with room on every host, so that ragged batches share few programs."""
        needed = max(self.placement.largest_on_any_host(needed), SMALLEST_CAPACITY)
        return 1 << (needed - 1).bit_length()


@dataclass(frozen=True)
class Stack(abc.ABC):
    """Packs, looks up and updates some tables. Sequences have an item for each of `members`."""

    members: tuple[TableBackend, ...]

    @property
    def placement(self) -> Placement:
        return self.members[0].placement

    @property
    def names(self) -> list[str]:
        return [each.table.name for each in self.members]

    @abc.abstractmethod
    def pack(self, parts: Sequence[Entries]) -> Any:
        """Turns this host's entries, numbered from its first example, into padded arrays."""

    @abc.abstractmethod
    def lookup(self, tables: Arrays, packed: Any) -> Arrays:
        """Returns the activations, each [batch, features, dim]."""

    @abc.abstractmethod
    def update(
        self,
        states: Sequence[Arrays],
        packed: Any,
        gradients: Arrays,
        step: jax.Array,
        enabled: jax.Array,
    ) -> list[Arrays]:
        """Returns each table and its slots after one update, or unchanged if not enabled."""
