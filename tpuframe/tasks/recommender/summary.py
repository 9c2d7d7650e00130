"""What a run must know of its examples before the first step, found in constant memory."""

import dataclasses
import zlib
from collections.abc import Sequence

import numpy as np

from tpuframe.data.ragged import offsets_of
from tpuframe.tasks.recommender.spool import Dataset
from tpuframe.tasks.recsys.values import Progress


@dataclasses.dataclass(frozen=True)
class Summary:
    fingerprint: str
    labels: range
    """From the least to the greatest."""
    dense_mean: np.ndarray
    dense_deviation: np.ndarray
    largest_ids: list[int]
    most_ids_in_an_example: list[int]


def summarize(dataset: Dataset, num_features: list[int]) -> Summary:
    """`num_features` has the number of bags of each table."""
    tables, progress = len(num_features), Progress("summarised")
    largest, most, ids_before = [0] * tables, [0] * tables, [0] * tables
    least_label, greatest_label = np.inf, -np.inf
    checksum, moments = _ColumnChecksum(2 + 3 * tables), _Moments()
    for number, examples in enumerate(dataset.chunks()):
        columns = [examples.labels, examples.dense]
        for table, (samples, ids, weights) in enumerate(examples.tables(num_features)):
            sizes = np.bincount(samples, minlength=len(examples) * num_features[table])
            columns += [ids, (ids_before[table] + offsets_of(sizes))[bool(number) :], weights]
            ids_before[table] += len(ids)
            largest[table] = max(largest[table], int(ids.max(initial=0)))
            most[table] = max(most[table], int(sizes.reshape(len(examples), -1).sum(1).max()))
        checksum.add(columns)
        moments.add(examples.dense)
        least_label = min(least_label, examples.labels.min())
        greatest_label = max(greatest_label, examples.labels.max())
        progress.add(len(examples))
    fingerprint = f"{len(dataset):,} examples with checksum {checksum.value():08x}"
    labels = range(int(least_label), int(greatest_label) + 1)
    return Summary(fingerprint, labels, *moments.result(), largest, most)


class _ColumnChecksum:
    """The CRC-32 of whole columns one after another, which saved runs hold, from their pieces."""

    def __init__(self, columns: int) -> None:
        self._checksums, self._sizes = [0] * columns, [0] * columns

    def add(self, pieces: Sequence[np.ndarray]) -> None:
        for column, piece in enumerate(pieces):
            self._checksums[column] = zlib.crc32(piece.tobytes(), self._checksums[column])
            self._sizes[column] += piece.nbytes

    def value(self) -> int:
        """A CRC is linear: a prefix changes a column's CRC as it changes that of as many zeros."""
        total, zeros = 0, memoryview(bytes(1 << 20))
        for checksum, size in zip(self._checksums, self._sizes, strict=True):
            alone = 0
            for start in range(0, size, len(zeros)):
                total, alone = (zlib.crc32(zeros[: size - start], x) for x in (total, alone))
            total ^= alone ^ checksum
        return total


class _Moments:
    """Of the values that are not missing. Sums run from an early value, to keep their digits."""

    def __init__(self) -> None:
        self._origin: np.ndarray | None = None
        self._sums = np.zeros((3, 1))

    def add(self, dense: np.ndarray) -> None:
        early = np.fmax.reduce(dense).astype(np.float64)
        known = early if self._origin is None else self._origin
        self._origin = np.where(np.isnan(known), early, known)
        shifted = dense - self._origin
        terms = ~np.isnan(shifted), shifted, shifted**2
        self._sums = self._sums + np.array([np.nansum(term, axis=0) for term in terms])

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        assert self._origin is not None
        mean, square = self._sums[1:] / np.maximum(self._sums[0], 1)
        return np.nan_to_num(self._origin) + mean, np.sqrt(np.maximum(square - mean**2, 0))
