"""Parquet and Arrow files, read a few rows at a time."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from tpuframe.data.records.files import DataFile
from tpuframe.data.records.labels import ClassNames, names_in_schema, pick_labelled
from tpuframe.data.records.record import BadRecord, BadRecords, Fields, Record
from tpuframe.errors import DataError

_ROWS = 256


def read_columnar(
    file: DataFile, fields: Fields, bad: BadRecords, *, names_classes: bool
) -> Iterator[Record]:
    for number, (row, names) in enumerate(_rows(file, fields), start=1):
        where = f"{file.path}, row {number}"
        if all(value is None for value in row.values()) and len(row) > 1:
            continue  # A blank row of the sheet that the file was made from.
        try:
            yield pick_labelled(row, fields, where, names if names_classes else {})
        except BadRecord as cause:
            bad.add(where, cause)


def _rows(file: DataFile, fields: Fields) -> Iterator[tuple[dict[str, object], ClassNames]]:
    try:
        with file.open() as stream:
            schema, batches = (_arrow if file.format == "arrow" else _parquet)(stream)
            wanted = fields.columns(schema.names)
            columns = schema.names if fields.whole else wanted
            names = names_in_schema(schema.metadata)
            for batch in batches(columns):
                values = [_values(batch[name], fields.as_text) for name in columns]
                for row in zip(*values, strict=True):
                    yield dict(zip(columns, row, strict=True)), names
    except BadRecord as cause:
        raise DataError(f"{file.path}: {cause}") from None
    except DataError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        if getattr(error, "errno", None):
            raise  # The disk or the network has failed, not the file.
        raise DataError(f"{file.path} cannot be read as {file.format.title()}: {error}") from error


def _parquet(stream: IO[bytes]) -> tuple[pyarrow.Schema, Any]:
    table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)

    def batches(columns: list[str]) -> Iterator[pyarrow.RecordBatch]:
        return table.iter_batches(batch_size=_ROWS, columns=columns, use_threads=False)

    return table.schema_arrow, batches


def _arrow(stream: IO[bytes]) -> tuple[pyarrow.Schema, Any]:
    """`datasets` writes Arrow's stream format, and Feather is its file format."""
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(stream)

    def batches(columns: list[str]) -> Iterator[pyarrow.RecordBatch]:
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            batch.validate(full=True)  # Nothing else checks a corrupt file's offsets.
            yield from (batch.slice(start, _ROWS) for start in range(0, len(batch), _ROWS))

    return reader.schema, batches


def _values(column: pyarrow.Array, as_text: bool) -> list[object]:
    if as_text and pyarrow.types.is_float32(column.type):
        # Through Python's float, 0.1 would become 0.10000000149011612.
        with contextlib.suppress(pyarrow.ArrowException):
            return [text and float(text) for text in column.cast(pyarrow.string()).to_pylist()]
    return column.to_pylist()
