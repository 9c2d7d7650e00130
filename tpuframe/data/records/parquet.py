"""Parquet files, read a few rows at a time."""

import contextlib
from collections.abc import Iterator

import pyarrow
import pyarrow.parquet

from tpuframe.data.records.files import DataFile
from tpuframe.data.records.record import BadRecord, BadRecords, Fields, Record
from tpuframe.errors import DataError


def read_parquet(file: DataFile, fields: Fields, bad: BadRecords) -> Iterator[Record]:
    for number, row in enumerate(_rows(file, fields), start=1):
        where = f"{file.path}, row {number}"
        if all(value is None for value in row.values()) and len(row) > 1:
            continue  # A blank row of the sheet that the file was made from.
        try:
            yield fields.pick(row, where)
        except BadRecord as cause:
            bad.add(where, cause)


def _rows(file: DataFile, fields: Fields) -> Iterator[dict[str, object]]:
    try:
        with file.open() as stream:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            names = table.schema_arrow.names
            columns = {field: names[i] for field, i in fields.locate(names).items()}
            wanted = list(dict.fromkeys(columns.values()))
            for batch in table.iter_batches(batch_size=256, columns=wanted, use_threads=False):
                values = [_values(batch[name], fields.as_text) for name in columns.values()]
                for row in zip(*values, strict=True):
                    yield dict(zip(columns, row, strict=True))
    except BadRecord as cause:
        raise DataError(f"{file.path}: {cause}") from None
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"{file.path} cannot be read as Parquet: {error}") from error


def _values(column: pyarrow.Array, as_text: bool) -> list[object]:
    if as_text and pyarrow.types.is_float32(column.type):
        # Through Python's float, 0.1 would become 0.10000000149011612.
        with contextlib.suppress(pyarrow.ArrowException):
            return [text and float(text) for text in column.cast(pyarrow.string()).to_pylist()]
    return column.to_pylist()
