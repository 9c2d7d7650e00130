"""Weights that do not train, which a run stores once for all its checkpoints."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

FROZEN_FOLDER = "frozen"


@dataclasses.dataclass
class FrozenWeights:
    candidates: Collection[str] = ()
    """The arrays that are not expected to change."""
    record: dict[str, Any] | None = None
    """The newest manifest's `frozen`: the `folder`, its `files`, and each array's checksum."""

    def unchanged(self, checksums: Mapping[str, int]) -> dict[str, int]:
        """What a checkpoint may leave out. An array that has changed after all is saved in it."""
        if self.record is None:
            return {name: checksums[name] for name in self.candidates}
        return {name: x for name, x in self.record["arrays"].items() if checksums.get(name) == x}
