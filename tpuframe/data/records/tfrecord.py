"""TFRecord files: each record is its length and then its bytes, both with a checksum."""

import itertools
import struct
from collections.abc import Iterator

import google_crc32c

from tpuframe.data.records.files import DataFile
from tpuframe.data.records.indexed import to_records
from tpuframe.data.records.labels import ClassNames
from tpuframe.data.records.record import (
    MAX_RECORD_SIZE,
    TOO_LONG,
    BadRecord,
    BadRecords,
    Fields,
    Record,
)
from tpuframe.errors import DataError

_HEADER_SIZE = 12


def starts_a_record(head: bytes) -> bool:
    return head[8:_HEADER_SIZE] == _checksum(head[:8])


def read_tfrecord(
    file: DataFile, fields: Fields, bad: BadRecords, class_names: ClassNames
) -> Iterator[Record]:
    with file.open() as stream:
        for number in itertools.count(1):
            where = f"{file.path}, record {number}"
            if not (header := stream.read(_HEADER_SIZE)):
                return
            if not starts_a_record(header):
                raise _corrupt(where)
            (size,) = struct.unpack("<Q", header[:8])
            if size > 4 * MAX_RECORD_SIZE:
                raise DataError(f"{where}: {TOO_LONG}")
            content = stream.read(size)
            if stream.read(4) != _checksum(content):
                raise _corrupt(where)
            try:
                yield from to_records(content, fields, where, bad, class_names)
            except BadRecord as cause:
                bad.add(where, cause)


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _corrupt(where: str) -> DataError:
    return DataError(f"{where}: the file is corrupt, cut short or no TFRecord; copy it again")
