"""Parquet and Arrow files, read a few rows at a time, in order or by their groups of rows."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from tpuframe.data.records.files import DataFile, compression_of
from tpuframe.data.records.labels import names_in_schema, pick_labelled
from tpuframe.data.records.record import BadRecord, BadRecords, Fields, Record
from tpuframe.errors import DataError

_ROWS = 256
_ARROW_FILE = b"ARROW1"
_SMALL_READS = 1 << 16


class RowGroup(NamedTuple):
    """A Parquet row group or an Arrow record batch, which can be read without the rest."""

    file: DataFile
    number: int
    rows_before: int
    #: Its bytes without compression.
    size: int


def read_columnar(
    file: DataFile, fields: Fields, bad: BadRecords, *, names_classes: bool
) -> Iterator[Record]:
    batches = _parquet_batches(file, fields) if file.format == "parquet" else _arrow_batches(file)
    return records_in(batches, file, fields, bad, names_classes=names_classes)


def records_in(
    batches: Iterable[pyarrow.RecordBatch],
    file: DataFile,
    fields: Fields,
    bad: BadRecords,
    rows_before: int = 0,
    *,
    names_classes: bool = True,
) -> Iterator[Record]:
    numbers, names = itertools.count(rows_before + 1), None
    for batch in batches:
        with _decoding(file):
            batch.validate(full=True)  # Nothing else checks a corrupt Arrow file's offsets.
            wanted = fields.columns(batch.schema.names)
            if names is None:
                names = names_in_schema(batch.schema.metadata) if names_classes else {}
            columns = batch.schema.names if fields.whole else wanted
            values = [_values(batch[name], fields.as_text) for name in columns]
        for row in zip(*values, strict=True):
            where = f"{file.path}, row {next(numbers)}"
            if all(value is None for value in row) and len(row) > 1:
                continue  # A blank row of the sheet that the file was made from.
            try:
                yield pick_labelled(dict(zip(columns, row, strict=True)), fields, where, names)
            except BadRecord as cause:
                bad.add(where, cause)


def row_groups(file: DataFile) -> list[RowGroup] | None:
    """None if the file can only be read from its start."""
    with _decoding(file):
        if file.format == "parquet":
            footer = _footer(file)
            groups = map(footer.row_group, range(footer.num_row_groups))
            sizes = [(group.num_rows, group.total_byte_size) for group in groups]
        elif "://" in file.path or compression_of(head := file.read(0, 10)) or _ARROW_FILE in head:
            return None
        else:
            sizes = [(len(batch), batch.get_total_buffer_size()) for batch in _mapped(file)]
    before = itertools.accumulate((rows for rows, _ in sizes), initial=0)
    return [RowGroup(file, n, next(before), size) for n, (_, size) in enumerate(sizes)]


def read_row_group(group: RowGroup, fields: Fields) -> list[pyarrow.RecordBatch]:
    file = group.file
    file.check_unchanged()
    with _decoding(file):
        if file.format == "arrow":
            return [_mapped(file)[group.number]]
        with file.open(_SMALL_READS) as stream:
            table = pyarrow.parquet.ParquetFile(stream, metadata=_footer(file))
            columns = fields.columns(table.schema_arrow.names)
            return table.read_row_group(group.number, columns, use_threads=False).to_batches()


@functools.lru_cache(maxsize=256)
def _footer(file: DataFile) -> pyarrow.parquet.FileMetaData:
    with file.open(_SMALL_READS) as stream:
        return pyarrow.parquet.read_metadata(stream)


@functools.lru_cache(maxsize=256)
def _mapped(file: DataFile) -> list[pyarrow.RecordBatch]:
    return list(pyarrow.ipc.open_stream(pyarrow.memory_map(file.path)))


def _parquet_batches(file: DataFile, fields: Fields) -> Iterator[pyarrow.RecordBatch]:
    with _decoding(file), file.open() as stream:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        columns = None if fields.whole else fields.columns(table.schema_arrow.names)
        yield from table.iter_batches(batch_size=_ROWS, columns=columns, use_threads=False)


def _arrow_batches(file: DataFile) -> Iterator[pyarrow.RecordBatch]:
    """`datasets` writes Arrow's stream format, and Feather is its file format."""
    with _decoding(file), file.open() as stream:
        is_file = stream.read(len(_ARROW_FILE)) == _ARROW_FILE
        stream.seek(0)
        reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(stream)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            yield from (batch.slice(start, _ROWS) for start in range(0, len(batch), _ROWS))


@contextlib.contextmanager
def _decoding(file: DataFile) -> Iterator[None]:
    try:
        yield
    except BadRecord as cause:
        raise DataError(f"{file.path}: {cause}") from None
    except DataError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        if getattr(error, "errno", None):
            raise  # The disk or the network has failed, not the file.
        raise DataError(f"{file.path} cannot be read as {file.format.title()}: {error}") from error


def _values(column: pyarrow.Array, as_text: bool) -> list[object]:
    if as_text and pyarrow.types.is_float32(column.type):
        # Through Python's float, 0.1 would become 0.10000000149011612.
        with contextlib.suppress(pyarrow.ArrowException):
            return [text and float(text) for text in column.cast(pyarrow.string()).to_pylist()]
    return column.to_pylist()
