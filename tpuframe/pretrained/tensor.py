"""A stored tensor, of which a host reads only the part that it needs."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from etils import epath

from tpuframe.errors import UserError
from tpuframe.hub import fetches_weights

Box = tuple[slice, ...]
"""A start and a stop on every axis."""

Tensors = dict[str, Callable[[], np.ndarray]]
"""A reader for each tensor, under PyTorch's name and in PyTorch's orientation."""


@dataclasses.dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    read: Callable[[Box], np.ndarray]

    def __call__(self) -> np.ndarray:
        return self.read(tuple(slice(0, size) for size in self.shape))


def as_tensor(reader: Callable[[], np.ndarray]) -> Tensor:
    """One that can only be read whole is read now."""
    if isinstance(reader, Tensor):
        return reader
    values = reader()
    return Tensor(values.shape, values.__getitem__)


def are_equal(first: Callable[[], np.ndarray], second: Callable[[], np.ndarray]) -> bool:
    """Tables that differ nearly always do so in the first row, and then no more is read."""
    if first is second:
        return True
    a, b = as_tensor(first), as_tensor(second)
    row = (slice(0, 1), *(slice(0, size) for size in a.shape[1:]))
    if a.shape != b.shape or not np.array_equal(a.read(row), b.read(row)):
        return False
    return not fetches_weights() or np.array_equal(a(), b())  # A check or a plan goes by that row.


def raw_tensor(
    read: Callable[[int, int], bytes],
    dtype: Any,
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    offset: int = 0,
) -> Tensor:
    """Over bytes that `read(start, end)` gives. The strides and the offset count elements."""
    size = np.dtype(dtype).itemsize
    steps = [math.prod(shape[n + 1 :]) for n in range(len(shape))] if strides is None else strides

    def read_box(box: Box) -> np.ndarray:
        lengths = [part.stop - part.start for part in box]
        if 0 in lengths:
            return np.zeros(lengths, dtype)
        first = offset + sum(part.start * step for part, step in zip(box, steps, strict=True))
        content = read(first * size, (first + extent(lengths, steps)) * size)
        return np.ndarray(lengths, dtype, content, strides=[step * size for step in steps])

    return Tensor(tuple(shape), read_box)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def read_bytes(path: epath.Path, base: int, start: int, end: int) -> bytes:
    """A range of the part of a file that begins at `base`."""
    with path.open("rb") as file:
        file.seek(base + start)
        return file.read(end - start)


def corrupt(path: epath.Path, error: Exception) -> UserError:
    if path.is_file() and read_bytes(path, 0, 0, 23) == b"version https://git-lfs":
        return UserError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`.")
    cause = str(error) or type(error).__name__
    return UserError(f"{path} is corrupt or cut short ({cause}); fetch it again.")


def not_floats(path: epath.Path, name: str, dtype: str) -> UserError:
    return UserError(
        f"{path}: {name} holds {dtype} values, not floats. If the model is quantised, use the "
        "original, or call dequantize() in transformers and save it again."
    )
