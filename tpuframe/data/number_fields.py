"""Stores a record's numbers among its tokens, so that one kind of corpus holds every field.

A number takes eight entries, one for each byte of its float64. EOS separates the fields of a
corpus, so the bytes are shifted past its id where they could be mistaken for it.
"""

import math
from collections.abc import Sequence

import numpy as np

from tpuframe.data.ragged import Ragged
from tpuframe.data.records.record import Record
from tpuframe.data.templates import Template
from tpuframe.errors import DataError


def encode_numbers(records: Sequence[Record], template: Template, eos_id: int) -> Ragged:
    return as_entries(np.array([_number(record, template) for record in records], "<f8"), eos_id)


def as_entries(numbers: np.ndarray, eos_id: int) -> Ragged:
    """The stored form of little-endian numbers of 64 bits."""
    entries = numbers.view(np.uint8).astype(np.int32) + byte_shift(eos_id)
    return Ragged.from_lengths(entries, np.full(len(numbers), 8))


def decode_numbers(stored: Ragged, eos_id: int) -> Ragged:
    """A sequence of one float64 for each record."""
    numbers = (stored.values - byte_shift(eos_id)).astype(np.uint8).view("<f8")
    return Ragged.from_lengths(numbers, np.ones(len(numbers), np.int64))


def byte_shift(eos_id: int) -> int:
    """What is added to a stored byte, so that it cannot equal the id of EOS."""
    return eos_id + 1 if eos_id < 256 else 0


def _number(record: Record, template: Template) -> float:
    text = template.render(record)
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise DataError(
        f"{record.where}: {template.fields[0]!r} is {text[:40]!r}, where a finite number is "
        "needed. Write it as in 0.5, with a point and no separator of thousands"
    )
