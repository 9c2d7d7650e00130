"""Parquet and Arrow files, read a few rows at a time, in order or by their groups of rows."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from tpuframe.data.records.files import SIGNATURE_SIZE, DataFile, compression_of
from tpuframe.data.records.labels import names_in_schema
from tpuframe.data.records.objects import records_of
from tpuframe.data.records.record import BadRecord, BadRecords, Fields, Record, TypedRow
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
    rows: int
    #: For a piece of a large group, the group's rows that come before the piece.
    skipped: int = 0

    def pieces(self, size: int) -> list["RowGroup"]:
        """The group cut into pieces of about `size` bytes."""
        step = max(1, self.rows * size // max(1, self.size))
        return [
            RowGroup(self.file, self.number, self.rows_before + at, size, step, at)
            for at in range(0, self.rows, step)
        ]


def read_columnar(
    file: DataFile, fields: Fields, bad: BadRecords, *, names_classes: bool
) -> Iterator[Record]:
    batches = _parquet_batches(file, fields) if file.format == "parquet" else arrow_batches(file)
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
        rows = zip(*values, strict=True) if values else [()] * len(batch)
        for index, row in enumerate(rows):
            where = f"{file.path}, row {next(numbers)}"
            cells = dict(zip(columns, row, strict=True))
            own = TypedRow(cells, batch, index) if fields.whole else None
            if len(row) > 1 and all(value is None for value in row):
                # A blank row of the sheet that the file was made from. A job must keep its place.
                if not fields.whole or fields.unnest:
                    continue
                if fields.as_text:
                    cells = dict.fromkeys(fields.required, "")
            try:
                yield from records_of(cells, fields, where, bad, own=own, class_names=names)
            except BadRecord as cause:
                bad.add(where, cause)


def row_groups(file: DataFile) -> list[RowGroup] | None:
    """None if the file can only be read from its start."""
    with _decoding(file):
        if file.format == "parquet":
            footer = _footer(file)
            groups = map(footer.row_group, range(footer.num_row_groups))
            sizes = [(group.num_rows, group.total_byte_size) for group in groups]
        elif (
            "://" in file.path
            or compression_of(head := file.read(0, SIGNATURE_SIZE))
            or head.startswith(_ARROW_FILE)
        ):
            return None
        else:
            sizes = [(len(batch), batch.get_total_buffer_size()) for batch in _mapped(file)]
    before = itertools.accumulate((rows for rows, _ in sizes), initial=0)
    return [RowGroup(file, n, next(before), size, rows) for n, (rows, size) in enumerate(sizes)]


def read_row_group(group: RowGroup, fields: Fields) -> list[pyarrow.RecordBatch]:
    file = group.file
    file.check_unchanged()
    with _decoding(file):
        if file.format == "arrow":
            return [_mapped(file)[group.number].slice(group.skipped, group.rows)]
        with file.open(_SMALL_READS) as stream:
            footer = _footer(file)
            is_whole = group.rows >= footer.row_group(group.number).num_rows
            # A piece is reached by decoding the rows before it, a few pages at a time.
            buffering = {} if is_whole else {"buffer_size": 1 << 20, "pre_buffer": False}
            table = pyarrow.parquet.ParquetFile(stream, metadata=footer, **buffering)
            columns = fields.columns(table.schema_arrow.names)
            if is_whole:
                return table.read_row_group(group.number, columns, use_threads=False).to_batches()
            batches = table.iter_batches(group.rows, [group.number], columns, use_threads=False)
            return list(_rows_between(batches, group.skipped, group.skipped + group.rows))


def _rows_between(
    batches: Iterable[pyarrow.RecordBatch], start: int, stop: int
) -> Iterator[pyarrow.RecordBatch]:
    for batch in batches:
        if start < len(batch):
            yield batch[max(start, 0) : stop]
        start, stop = start - len(batch), stop - len(batch)
        if stop <= 0:
            return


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


def arrow_batches(file: DataFile, rows: int = _ROWS) -> Iterator[pyarrow.RecordBatch]:
    """`datasets` writes Arrow's stream format, and Feather is its file format."""
    with _decoding(file), file.open() as stream:
        is_file = stream.read(len(_ARROW_FILE)) == _ARROW_FILE
        stream.seek(0)
        reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(stream)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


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
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):
        return column.cast(_with_times_as_text(column.type)).to_pylist()


def _with_times_as_text(kind: pyarrow.DataType) -> pyarrow.DataType:
    """Python's times have no nanoseconds, and its years end at 9999."""
    types = pyarrow.types
    if types.is_temporal(kind):
        return pyarrow.string()
    if types.is_struct(kind):
        return pyarrow.struct([x.with_type(_with_times_as_text(x.type)) for x in kind])
    if types.is_map(kind):
        return pyarrow.map_(*map(_with_times_as_text, (kind.key_type, kind.item_type)))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pyarrow.large_list(_with_times_as_text(kind.value_type))
    return kind
