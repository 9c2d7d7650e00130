"""The sizes that the data gives a model, and how a checkpoint records them.

A table's array is padded to fit the mesh, so its shape does not give its number of rows. That is
stored in the checkpoint's identity, where a resume compares it and `predict` reads it back.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from tpuframe.checkpoint.reader import Manifest


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The parts of a model's shape that depend on its data."""

    #: The number of rows in each table, by its name.
    table_rows: Mapping[str, int]
    #: The number of dense features.
    dense_width: int
    #: 1 for the binary head, else the number of items.
    num_outputs: int


class StoredTable(NamedTuple):
    """A table's entry in a checkpoint's identity. Its spelling is part of the checkpoint format."""

    name: str
    rows: int
    combiner: str

    def to_identity(self) -> dict[str, str]:
        return {f"data.sparse_fields: {self.name}": f"{self.rows:,} rows, {self.combiner}"}

    @classmethod
    def from_identity(cls, identity: Mapping[str, Any], name: str) -> Self | None:
        """None if the checkpoint has no table of that name."""
        entry = re.fullmatch(
            r"([\d,]+) rows, (\w+)", identity.get(f"data.sparse_fields: {name}", "")
        )
        return cls(name, int(entry[1].replace(",", "")), entry[2]) if entry else None


def stored_sizes(manifest: Manifest, table_rows: Mapping[str, int]) -> Sizes:
    """Adds the sizes that the shapes of the dense weights show."""
    shapes = {name: array["shape"] for name, array in manifest["arrays"].items()}
    last_layer = len(manifest["identity"]["model.top_mlp"])
    return Sizes(
        table_rows,
        dense_width=shapes.get("model.bottom.layers.0.mean", [0])[0],
        num_outputs=shapes[f"model.top.layers.{last_layer}.bias"][0],
    )
