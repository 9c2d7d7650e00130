"""A hash from raw keys to table rows. Saved runs depend on it, so it never changes."""

import reprlib
import unicodedata
import zlib
from typing import Any

import numpy as np

from tpuframe.embedding.table import is_count
from tpuframe.errors import DataError, UserError


def hash_ids(keys: Any, num_buckets: int) -> np.ndarray:
    """Maps strings, bytes or integers of any size to int32 ids below `num_buckets`.

    An id is the CRC-32 of the key's text in UTF-8, modulo `num_buckets`. Text is trimmed and put
    in NFC, and a whole number is its decimal digits, so 7, 7.0 and "7" share an id.

    Args:
        keys: One key, or an array or nested list of them. The result has the same shape.
        num_buckets: The table's `vocabulary_size`.
    """
    if not is_count(num_buckets) or num_buckets > 2**31:
        raise UserError(f"num_buckets must be an integer from 1 to 2**31, not {num_buckets!r}")
    # As objects, since NumPy would round a list that holds both -1 and 2**63 to floats.
    values = np.asarray(keys, dtype=object)
    flat = values.ravel().tolist()
    for position, key in enumerate(flat):
        if isinstance(key, float | np.floating) and np.isnan(key):
            raise DataError(f"key {position} is NaN; leave missing keys out, or give them a name")
        if isinstance(key, list | tuple | np.ndarray):
            raise DataError("the keys are ragged; hash each list, and pass them to bags_from_lists")
    ids = [hash_key(key) % int(num_buckets) for key in flat]
    return np.array(ids, np.int32).reshape(values.shape)


def hash_key(key: Any) -> int:
    data = key if isinstance(key, bytes) else key_text(key).encode(errors="replace")
    return zlib.crc32(data)


def key_text(key: Any) -> str:
    """The one spelling of a key."""
    if not isinstance(key, str):
        if key is None or isinstance(key, list | tuple | dict | np.ndarray):
            raise DataError(f"a key must be text or a number, not {reprlib.repr(key)}")
        is_whole = isinstance(key, float | np.floating) and float(key).is_integer()
        key = str(int(key) if is_whole else key)
    return unicodedata.normalize("NFC", key.strip())
