"""The description of one embedding table."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from tpuframe.embedding.optimizers import SGD, RowOptimizer
from tpuframe.errors import ConfigError

# Row numbers are int32 on the device, with room to spare for padding the shards.
MAX_VOCABULARY_SIZE = 2**31 - 2**20


@dataclass(frozen=True)
class TableConfig:
    """One table, and the features that share it.

    Attributes:
        name: The table's key in activations and gradients.
        vocabulary_size: Ids run from 0 to `vocabulary_size - 1`.
        dim: Values in a row.
        num_features: Bags of ids that each example looks up in this table.
        optimizer: What `apply_gradients` does to the touched rows.
        sharding: "mod" deals the rows to the devices in turn; "div" gives each a range.
        init_stddev: Of the normal initial values; `dim ** -0.5` when None.
        max_ids_per_example: Fixes the size of every batch at this many ids an example, on
            average and over all features. A batch with more is refused. When None, sizes
            follow the data.
    """

    name: str
    vocabulary_size: int
    dim: int
    num_features: int = 1
    optimizer: RowOptimizer = SGD(learning_rate=0.01)  # noqa: RUF009 (it is frozen)
    sharding: Literal["mod", "div"] = "mod"
    init_stddev: float | None = None
    max_ids_per_example: int | None = None

    def __post_init__(self) -> None:
        self._require("name", isinstance(self.name, str) and self.name != "", "non-empty text")
        counts = ["vocabulary_size", "dim", "num_features"]
        if self.max_ids_per_example is not None:
            counts.append("max_ids_per_example")
        for key in counts:
            self._require(key, is_count(getattr(self, key)), "a positive integer")
        self._require(
            "vocabulary_size",
            self.vocabulary_size <= MAX_VOCABULARY_SIZE,
            f"at most {MAX_VOCABULARY_SIZE:,} (split the table, or hash the ids)",
        )
        self._require(
            "optimizer",
            isinstance(self.optimizer, RowOptimizer),
            "an SGD, Adagrad, RowWiseAdagrad, Adam or FTRL of tpuframe.embedding",
        )
        self._require("sharding", self.sharding in ("mod", "div"), "'mod' or 'div'")
        if self.init_stddev is not None:
            self._require("init_stddev", 0 <= self.init_stddev < math.inf, "finite and at least 0")

    def _require(self, key: str, holds: bool, rule: str) -> None:
        if not holds:
            value = getattr(self, key)
            raise ConfigError(f"table {self.name!r}: {key} must be {rule}, not {value!r}")


def is_count(value: object, minimum: int = 1) -> bool:
    """Whether `value` is an integer, and no bool, of at least `minimum`."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum
