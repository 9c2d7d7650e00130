"""Builds one table's `enqueue` inputs from ragged lists, padded arrays or sparse matrices."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuframe.errors import DataError

Ragged = Sequence[Sequence[Any]]


class Bags(NamedTuple):
    """One table's inputs. `layer.enqueue(*zip(first_table, second_table))` takes several."""

    sample_indices: np.ndarray
    embedding_indices: np.ndarray
    aggregation_weights: np.ndarray


def bags_from_lists(*features: Ragged, weights: Sequence[Ragged] | None = None) -> Bags:
    """Flattens lists of ids.

    Args:
        *features: For each feature that shares the table, a list of ids for every example.
        weights: For each feature, weights in the same arrangement as its ids. None means 1.
    """
    _require_same_examples([len(feature) for feature in features])
    lengths, ids = _flatten("ids", features)
    samples = np.repeat(np.arange(len(lengths)), lengths)
    if weights is None:
        return Bags(samples, ids, np.ones(len(ids), np.float32))
    if [len(feature) for feature in weights] != [len(feature) for feature in features]:
        raise DataError("weights must be a list with an entry for each feature, shaped as its ids")
    weight_counts, flat_weights = _flatten("weights", weights)
    for sample in np.flatnonzero(weight_counts != lengths):
        example, feature = divmod(sample, len(features))
        raise DataError(
            f"example {example} of feature {feature} has {lengths[sample]} ids "
            f"but {weight_counts[sample]} weights"
        )
    return Bags(samples, ids, flat_weights.astype(np.float32))


def bags_from_padded(ids: Any, padding: int | None = -1, weights: Any = None) -> Bags:
    """Reads an array of ids in which `padding` stands for no id.

    Args:
        ids: [examples], [examples, features] or, for bags of several, [examples, features, ids].
        padding: The value to leave out, or None to keep all. An empty bag gives zeros.
        weights: Shaped as `ids`. None means 1.
    """
    try:
        ids = np.asarray(ids)
    except ValueError:
        raise DataError("the rows of ids differ in length; use bags_from_lists") from None
    if not 1 <= ids.ndim <= 3 or ids.dtype.kind not in "iu":
        raise DataError(
            "expected integers of shape [examples], [examples, features] or "
            f"[examples, features, ids], not {ids.dtype}{list(ids.shape)}; hash_ids takes text"
        )
    weights = np.ones(ids.shape, np.float32) if weights is None else np.asarray(weights, np.float32)
    if weights.shape != ids.shape:
        raise DataError(f"weights must have the shape of ids, {ids.shape}, not {weights.shape}")
    places = np.arange(ids.size) if padding is None else np.flatnonzero(ids != padding)
    bag_size = ids.shape[2] if ids.ndim == 3 else 1
    return Bags(places // bag_size, ids.ravel()[places], weights.ravel()[places])


def bags_from_matrix(*features: Any) -> Bags:
    """Reads SciPy sparse matrices or JAX BCOO arrays of shape [examples, vocabulary].

    Args:
        *features: A matrix for each feature that shares the table. Stored values are weights.
    """
    coordinates = [_coordinates(matrix) for matrix in features]
    _require_same_examples([matrix.shape[0] for matrix in features])
    examples, ids, weights = zip(*coordinates, strict=True)
    samples = [rows * len(features) + feature for feature, rows in enumerate(examples)]
    return Bags(
        np.concatenate(samples), np.concatenate(ids), np.concatenate(weights).astype(np.float32)
    )


def _require_same_examples(counts: list[int]) -> None:
    if len(set(counts)) != 1:
        raise DataError(f"expected features with equal numbers of examples, not {counts}")


def _flatten(what: str, features: Sequence[Ragged]) -> tuple[np.ndarray, np.ndarray]:
    """The size of every bag and all their values, in sample order."""
    bags = list(itertools.chain.from_iterable(zip(*features, strict=True)))
    try:
        lengths = np.array([len(bag) for bag in bags], np.int64)
    except TypeError:
        raise DataError(f"each example needs a list of {what}, even for a single one") from None
    values = list(itertools.chain.from_iterable(bags))
    return lengths, np.array(values) if values else np.zeros(0, np.int64)


def _coordinates(matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if getattr(matrix, "ndim", None) == 2 and hasattr(matrix, "tocoo"):
        coo = matrix.tocoo()
        return coo.row.astype(np.int64), coo.col, coo.data
    if getattr(matrix, "n_sparse", None) == 2 == matrix.ndim and not hasattr(matrix, "indptr"):
        indices = np.asarray(matrix.indices, np.int64)
        stored = (indices < matrix.shape).all(axis=1)  # BCOO pads with indices past the shape
        return indices[stored, 0], indices[stored, 1], np.asarray(matrix.data)[stored]
    raise DataError(
        f"expected a SciPy sparse matrix or a BCOO array of rank 2, not a {type(matrix).__name__}"
    )
