"""Reads a whole column of plain values at once. None leaves it to be read value by value."""

import re
import zlib
from typing import Any

import numpy as np

from tpuframe.data.ragged import Ragged

_PLAIN_NUMBERS = re.compile(r"[-.0-9]*")
_PLAIN_KEYS = re.compile(r"[-\w]*", re.ASCII)


def plain_numbers(cells: list[Any], allow_missing: bool) -> Ragged | None:
    """One number a cell, NaN for a missing one."""
    kinds = set(map(type, cells))
    if kinds == {str} and _PLAIN_NUMBERS.fullmatch("".join(cells)):
        cells = [cell or "nan" for cell in cells]
    elif kinds <= {int, float, type(None)}:
        cells = [np.nan if cell is None else cell for cell in cells]
    else:
        return None
    try:
        numbers = np.fromiter(map(float, cells), np.float64, len(cells))
    except (ValueError, OverflowError):
        return None
    is_too_large = (np.abs(numbers) > np.finfo(np.float32).max).any()
    if is_too_large or (np.isnan(numbers).any() and not allow_missing):
        return None
    return Ragged(numbers, np.arange(len(cells) + 1))


def plain_indices(cells: list[Any], limit: int, allow_missing: bool) -> Ragged | None:
    if (column := plain_numbers(cells, allow_missing)) is None:
        return None
    is_present = ~np.isnan(column.values)
    ids = column.values[is_present]
    are_valid = ((ids >= 0) & (ids < limit) & (ids % 1 == 0)).all()
    return Ragged.from_lengths(ids, is_present) if are_valid else None


def plain_hashes(cells: list[Any], limit: int) -> Ragged | None:
    """For keys that are already in the spelling that `hash_ids` gives them."""
    if not set(map(type, cells)) <= {str, int}:
        return None
    keys = list(map(str, cells))
    if not _PLAIN_KEYS.fullmatch("".join(keys)):
        return None
    hashes = np.fromiter(map(zlib.crc32, map(str.encode, filter(None, keys))), np.int64)
    return Ragged.from_lengths(hashes % limit, np.fromiter(map(bool, keys), bool, len(keys)))
