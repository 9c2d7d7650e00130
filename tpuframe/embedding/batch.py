"""The arguments of `enqueue`, checked and made into a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from flax import struct

from tpuframe.embedding.backend import Stack, TableBackend
from tpuframe.embedding.entries import Entries, EntryReader
from tpuframe.embedding.placement import Placement
from tpuframe.embedding.table import TableConfig, is_count
from tpuframe.errors import DataError, UserError

MODES = ("training", "inference", "backward_pass_only")

PerTable = Sequence[Any] | None


class SparseBatch(struct.PyTreeNode):
    """One step's ids, ready for the devices. It is a pytree, so it passes through `jit`.

    Attributes:
        mode: "training", "inference" or "backward_pass_only".
    """

    packed: dict[str, Any]
    mode: str = struct.field(pytree_node=False)
    made_for: tuple[Any, ...] = struct.field(pytree_node=False)


class BatchPart(NamedTuple):
    """The checked inputs of one `enqueue`, with samples numbered from the host's first."""

    entries: tuple[Entries, ...]
    mode: str
    combiners: tuple[str, ...]


def parse_mode(name: str, mode: str, unspecified: str | None = None) -> str:
    """Resolves the spellings of a mode; "unspecified" is valid where it has a meaning."""
    meanings = {known: known for known in MODES} | {"train": "training"}
    if unspecified is not None:
        meanings["unspecified"] = unspecified
    if not isinstance(mode, str) or mode not in meanings:
        raise UserError(f"{name} must be one of {', '.join(meanings)}, not {mode!r}")
    return meanings[mode]


@dataclass(frozen=True)
class BatchBuilder:
    """The host's side of a layer. It holds no arrays, so any thread can use it."""

    backends: tuple[TableBackend, ...]
    placement: Placement

    @property
    def tables(self) -> tuple[TableConfig, ...]:
        return tuple(backend.table for backend in self.backends)

    @cached_property
    def stacks(self) -> tuple[Stack, ...]:
        return self.backends[0].stacks(self.backends)

    @cached_property
    def signature(self) -> tuple[Any, ...]:
        """All that the meaning of a packed batch depends on."""
        tables = (
            (table.name, table.vocabulary_size, table.num_features, table.sharding)
            for table in self.tables
        )
        stacks = (tuple(stack.names) for stack in self.stacks)
        return self.placement.batch_size, self.placement.num_shards, *tables, *stacks

    def check(
        self,
        sample_indices: PerTable,
        embedding_indices: PerTable,
        aggregation_weights: PerTable,
        mode: str,
        combiners: Sequence[str] | None,
        device_ordinal: int | None,
    ) -> BatchPart:
        first_example, num_examples = self._examples_of(device_ordinal)
        combiners = tuple(self._per_table("combiners", combiners, default="sum"))
        entries = []
        for table, combiner, *inputs in zip(
            self.tables,
            combiners,
            self._per_table("sample_indices", sample_indices),
            self._per_table("embedding_indices", embedding_indices),
            self._per_table("aggregation_weights", aggregation_weights),
            strict=True,
        ):
            samples, ids, gains = EntryReader(table, num_examples, combiner).read(*inputs)
            entries.append(Entries(samples + first_example * table.num_features, ids, gains))
        return BatchPart(tuple(entries), mode, combiners)

    def build(self, parts: Sequence[BatchPart]) -> SparseBatch:
        joined = {}
        for backend, *pieces in zip(self.backends, *(part.entries for part in parts), strict=True):
            entries = pieces[0]
            if len(pieces) > 1:
                entries = Entries(*map(np.concatenate, zip(*pieces, strict=True)))
            joined[backend.table.name] = entries
        packed = {s.names[0]: s.pack([joined[name] for name in s.names]) for s in self.stacks}
        return SparseBatch(packed, parts[0].mode, self.signature)

    def _examples_of(self, device_ordinal: int | None) -> tuple[int, int]:
        """The first example and the number of examples of this host, or of one of its devices."""
        num_examples = len(self.placement.host_examples)
        if device_ordinal is None:
            return 0, num_examples
        num_devices = self.placement.num_local_shards
        if not is_count(device_ordinal, minimum=0) or device_ordinal >= num_devices:
            raise UserError(
                f"device_ordinal {device_ordinal!r} is out of range: this host has {num_devices} "
                f"of the layer's devices, so use 0 to {num_devices - 1}, or None for all"
            )
        ordinal = int(device_ordinal)
        each, extra = divmod(num_examples, num_devices)
        return ordinal * each + min(ordinal, extra), each + (ordinal < extra)

    def _per_table(self, name: str, values: PerTable, default: Any = None) -> Sequence[Any]:
        if values is None:
            return [default] * len(self.backends)
        is_list = isinstance(values, list | tuple) or getattr(values, "ndim", 0) == 2
        if not is_list or len(values) != len(self.backends):
            found = f"{len(values)} entries" if is_list else f"a {type(values).__name__}"
            names = ", ".join(repr(table.name) for table in self.tables)
            raise DataError(
                f"{name} must be a list with one entry for each table ({names}), not {found}"
            )
        return values
