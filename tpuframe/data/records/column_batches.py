"""Reads some fields of a large file as Arrow columns, with no Python work for each record.

This is only a faster way to the values that the record reader gives. A file that needs any of that
reader's care, or has a bad record whose line must be named, raises `NeedsRecords`.
"""

import csv
import dataclasses
import io
import json
import re
from collections.abc import Iterator

import pyarrow
import pyarrow.compute
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet

from tpuframe.data.config import DataConfig
from tpuframe.data.records.columnar import arrow_batches
from tpuframe.data.records.files import DataFile
from tpuframe.data.records.labels import names_in_schema
from tpuframe.data.records.lines import detect_encoding
from tpuframe.data.records.record import BadRecord, Fields
from tpuframe.data.records.table_rows import take_sample
from tpuframe.data.records.tables import find_layout

BLOCK_CHARACTERS = 32 << 20
BLOCK_ROWS = 2 << 20
_JSON_TYPES = {str: pyarrow.string(), int: pyarrow.int64(), float: pyarrow.float64()}
# Stands in for a delimiter of several bytes, which pyarrow does not take.
_UNIT_SEPARATOR = "\x1f"


class NeedsRecords(Exception):
    """The file must be read record by record. The message says why."""


def column_batches(
    file: DataFile | str, fields: Fields, config: DataConfig
) -> Iterator[list[pyarrow.Array]]:
    """For each block of rows, a column with no nulls for each required field. CSV cells are text.

    It may raise `NeedsRecords` after some blocks, which the caller must then discard.
    """
    readers = {"csv": _csv, "tsv": _csv, "jsonl": _json_lines, "parquet": _parquet, "arrow": _arrow}
    if config.delimiter or config.columns:
        readers["text"] = _csv
    if isinstance(file, str) or file.format not in readers:
        raise NeedsRecords("its format has no columns")
    try:
        for table in readers[file.format](file, fields, config):
            table.validate(full=True)
            if any(column.null_count for column in table.columns):
                raise NeedsRecords("a value is missing")
            if len(table):
                yield [column.combine_chunks() for column in table.columns]
    except (pyarrow.ArrowException, BadRecord, ValueError, OSError, csv.Error) as error:
        raise NeedsRecords(str(error)) from None


def _csv(file: DataFile, fields: Fields, config: DataConfig) -> Iterator[pyarrow.Table]:
    encoding = detect_encoding(file, config.encoding)
    with file.open() as stream, io.TextIOWrapper(stream, encoding) as text:  # type: ignore[type-var]
        sample = [line.lstrip("\ufeff") for line in take_sample(iter(text.readline, ""))]
        if not "".join(sample).strip():
            return
        layout = find_layout(_as_table(file), sample, fields, config)
        names = [str(number) for number in range(len(layout.names))]
        wanted = [names[position] for position in fields.locate(layout.names).values()]
        is_one_byte = len(layout.delimiter.encode()) == 1
        delimiter = layout.delimiter if is_one_byte else _UNIT_SEPARATOR
        quoted = config.quoted is not False
        # Whether a TSV file's quotes wrap cells is for the record reader to find out.
        are_quotes_plain = is_one_byte and not layout.skip_initial_space
        are_quotes_plain &= delimiter != "\t" or bool(config.quoted)
        read = pyarrow.csv.ReadOptions(column_names=names)
        parse = pyarrow.csv.ParseOptions(delimiter=delimiter, quote_char='"' if quoted else False)
        convert = pyarrow.csv.ConvertOptions(
            include_columns=wanted, column_types=dict.fromkeys(wanted, pyarrow.string())
        )
        for block in _blocks(text, "".join(sample[layout.header_lines :])):
            if quoted and '"' in block and not (are_quotes_plain and _pair_up(block, delimiter)):
                raise NeedsRecords("it has quotes that need a closer look")
            content = block if is_one_byte else block.replace(layout.delimiter, delimiter)
            yield pyarrow.csv.read_csv(pyarrow.BufferReader(content.encode()), read, parse, convert)


def _as_table(file: DataFile) -> DataFile:
    """A table whose name says nothing, as MovieLens's `ratings.dat`, is read like TSV."""
    return dataclasses.replace(file, format="tsv") if file.format == "text" else file


def _pair_up(block: str, delimiter: str) -> bool:
    """Whether each quoted cell ends on its line. pyarrow lets an open quote swallow rows."""
    ends = re.escape(delimiter) + r"\n"
    cell = rf'(?:"(?:[^"\n]|"")*"|[^"{ends}][^{ends}]*|)'
    pattern = rf"\A(?:{cell}[{ends}])*{cell}\z"
    return bool(pyarrow.compute.match_substring_regex(block, pattern).as_py())


def _json_lines(file: DataFile, fields: Fields, config: DataConfig) -> Iterator[pyarrow.Table]:
    encoding = detect_encoding(file, config.encoding)
    with file.open() as stream, io.TextIOWrapper(stream, encoding) as text:  # type: ignore[type-var]
        line = text.readline(BLOCK_CHARACTERS).lstrip("\ufeff")
        if not isinstance(first := json.loads(line), dict):
            raise NeedsRecords("it is one JSON document")
        # The first record fixes the types, or pyarrow would turn an id that looks like a date.
        names = _located(fields, list(first))
        types = {name: _JSON_TYPES.get(type(first[name]), pyarrow.null()) for name in names}
        parse = pyarrow.json.ParseOptions(
            explicit_schema=pyarrow.schema(types), unexpected_field_behavior="ignore"
        )
        for block in _blocks(text, line):
            yield pyarrow.json.read_json(pyarrow.BufferReader(block.encode()), parse_options=parse)


def _blocks(text: io.TextIOWrapper, start: str) -> Iterator[str]:
    """Whole lines, after those of `start`."""
    while block := start + text.read(BLOCK_CHARACTERS) + text.readline(BLOCK_CHARACTERS):
        if "\ufeff" in block:
            raise NeedsRecords("it was joined from files with byte-order marks")
        if not block.isspace():
            yield block
        start = ""


def _parquet(file: DataFile, fields: Fields, _: DataConfig) -> Iterator[pyarrow.Table]:
    with file.open() as stream:
        table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
        names = _typed_columns(fields, table.schema_arrow)
        for batch in table.iter_batches(BLOCK_ROWS, columns=names):
            yield pyarrow.table(batch).select(names)


def _arrow(file: DataFile, fields: Fields, _: DataConfig) -> Iterator[pyarrow.Table]:
    """`datasets` writes batches of only 1,000 rows, so those that follow each other are joined."""
    tables, rows = [], 0
    for batch in arrow_batches(file, BLOCK_ROWS):
        tables.append(pyarrow.table(batch).select(_typed_columns(fields, batch.schema)))
        if (rows := rows + len(batch)) >= BLOCK_ROWS:
            yield pyarrow.concat_tables(tables)
            tables, rows = [], 0
    if tables:
        yield pyarrow.concat_tables(tables)


def _typed_columns(fields: Fields, schema: pyarrow.Schema) -> list[str]:
    names = _located(fields, schema.names)
    if names_in_schema(schema.metadata):
        raise NeedsRecords("it has class labels, which stand for names")
    return names


def _located(fields: Fields, names: list[str]) -> list[str]:
    return [names[position] for position in fields.locate(names).values()]
