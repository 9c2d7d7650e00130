"""Checks one table's sparse inputs and folds its combiner into the weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpuframe.embedding.table import TableConfig
from tpuframe.errors import DataError, suggestion

COMBINERS = ("sum", "mean", "sqrtn")


class Entries(NamedTuple):
    """Sample `samples[i]` receives row `ids[i]` times `gains[i]`."""

    samples: Any
    ids: Any
    gains: Any

    @property
    def traced(self) -> bool:
        return any(isinstance(values, jax.core.Tracer) for values in self)


def bag_denominators(samples: np.ndarray, weights: np.ndarray, combiner: str) -> np.ndarray:
    """What "mean" or "sqrtn" divides each bag by, for float32 weights."""
    exact = weights.astype(np.float64)
    if combiner == "sqrtn":
        return np.sqrt(np.bincount(samples, exact * exact))
    sums = np.bincount(samples, exact)
    # Weights such as 0.1, 0.2 and -0.3 sum to zero, though they leave a rounding error.
    noise = np.finfo(np.float32).eps * np.bincount(samples, np.abs(exact))
    return np.where(np.abs(sums) > noise, sums, 0)


@dataclass(frozen=True)
class EntryReader:
    """Reads the inputs of `table` for `num_examples` examples."""

    table: TableConfig
    num_examples: int
    combiner: str

    def __post_init__(self) -> None:
        if self.combiner not in COMBINERS:
            hint = suggestion(str(self.combiner), COMBINERS)
            raise self._error(f"combiner {self.combiner!r} is not sum, mean or sqrtn.{hint}")

    @property
    def num_samples(self) -> int:
        return self.num_examples * self.table.num_features

    def read(self, sample_indices: Any, embedding_indices: Any, weights: Any) -> Entries:
        """Checks the inputs now or, for values that are being traced, when the program runs."""
        ids = self._vector("embedding_indices", embedding_indices, np.integer)
        if sample_indices is None:
            if len(ids) != self.num_samples:
                raise self._error(
                    f"without sample_indices each of the {self.num_samples} samples needs "
                    f"exactly one id, but there are {len(ids)} ids"
                )
            sample_indices = np.arange(len(ids))
        if weights is None:
            weights = np.ones(len(ids), np.float32)
        samples = self._vector("sample_indices", sample_indices, np.integer)
        weights = self._vector("aggregation_weights", weights, np.integer, np.floating)
        if not len(samples) == len(ids) == len(weights):
            raise self._error(
                "sample_indices, embedding_indices and aggregation_weights must have the same "
                f"length, not {len(samples)}, {len(ids)} and {len(weights)}"
            )
        if Entries(samples, ids, weights).traced:
            jax.debug.callback(self._check_at_run_time, samples, ids, weights)
            gains = self._traced_gains(samples, jnp.asarray(weights, jnp.float32))
            return Entries(jnp.asarray(samples, jnp.int32), jnp.asarray(ids, jnp.int32), gains)
        self._check_range("sample_indices", "sample", samples, self.num_samples)
        self._check_range("embedding_indices", "id", ids, self.table.vocabulary_size)
        samples, ids = samples.astype(np.int32), ids.astype(np.int32)
        return Entries(samples, ids, self._gains(samples, weights))

    def _check_at_run_time(self, *inputs: jax.Array) -> None:
        self.read(*inputs)

    def _vector(self, name: str, values: Any, *kinds: type) -> Any:
        if values is None:
            raise self._error(f"{name} is required; pass an empty array for no ids")
        if not isinstance(values, jax.core.Tracer):
            try:
                values = np.asarray(values)
            except ValueError:
                raise self._error(f"{name} is ragged; flatten it with bags_from_lists") from None
        if values.ndim != 1:
            raise self._error(
                f"{name} must have rank 1, not shape {values.shape}; enqueue takes lists "
                "with one array for each table"
            )
        if len(values) == 0:
            return np.zeros(0, np.int32)  # whatever its type: NumPy reads [] as floats
        if not any(jnp.issubdtype(values.dtype, kind) for kind in kinds):
            wanted = "real numbers" if np.floating in kinds else "integers"
            raise self._error(f"{name} must hold {wanted}, not {values.dtype}")
        return values

    def _check_range(self, name: str, noun: str, values: np.ndarray, limit: int) -> None:
        if len(values) and (values.min() < 0 or values.max() >= limit):
            position = np.argmax((values < 0) | (values >= limit))
            raise self._error(
                f"{noun} {values[position]} at position {position} of {name} is out of range; "
                f"{noun}s run from 0 to {limit - 1}"
            )

    def _gains(self, samples: np.ndarray, weights: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            gains = weights.astype(np.float32)
        if not np.isfinite(gains).all():
            position = np.argmin(np.isfinite(gains))
            raise self._error(
                f"weight {weights[position]} at position {position} of aggregation_weights "
                "is not a finite float32"
            )
        if self.combiner == "sum":
            return gains
        denominators = bag_denominators(samples, gains, self.combiner)[samples]
        if not denominators.all():
            sample = samples[np.argmax(denominators == 0)]
            example, feature = divmod(sample, self.table.num_features)
            what = "weights" if self.combiner == "mean" else "squared weights"
            raise self._error(
                f"the {what} of sample {sample} (example {example}, feature {feature}) sum to "
                f"zero, so its {self.combiner!r} is undefined; leave its ids out, or use 'sum'"
            )
        return (gains / denominators).astype(np.float32)

    def _traced_gains(self, samples: jax.Array, weights: jax.Array) -> jax.Array:
        if self.combiner == "sum":
            return weights
        terms = weights if self.combiner == "mean" else weights * weights
        totals = jax.ops.segment_sum(terms, samples, self.num_samples)[samples]
        return weights / (totals if self.combiner == "mean" else jnp.sqrt(totals))

    def _error(self, problem: str) -> DataError:
        return DataError(f"table {self.table.name!r}: {problem}")
