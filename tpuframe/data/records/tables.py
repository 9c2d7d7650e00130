"""Reads CSV and TSV files: finds the header and the delimiter, and makes a record of each row.

The delimiter is the one that splits a header into the wanted names. `csv.Sniffer` cannot find it,
since it fails on ragged rows and on single columns.
"""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from tpuframe.data.config import DataConfig
from tpuframe.data.records.files import DataFile
from tpuframe.data.records.lines import check_line
from tpuframe.data.records.record import (
    MAX_RECORD_SIZE,
    BadRecord,
    BadRecords,
    Fields,
    Record,
    missing_field,
    plain_name,
)
from tpuframe.data.records.table_rows import (
    NO_CHARACTER,
    SAMPLE_SIZE,
    Layout,
    Row,
    RowReader,
    is_blank,
    split_rows,
    take_sample,
)
from tpuframe.errors import DataError

_HEADER_LINES = 50
_DELIMITERS = {"csv": (",", ";", "\t", "|", "::"), "tsv": ("\t", ",", ";", "|", "::")}


def read_table(
    file: DataFile,
    lines: Iterator[str],
    encoding: str,
    fields: Fields,
    bad: BadRecords,
    config: DataConfig,
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_SIZE + 1))
    sample = take_sample(lines)
    if is_blank(sample):
        return
    layout = find_layout(file, sample, fields, config)
    try:
        positions = fields.locate(layout.names)
    except BadRecord as cause:
        raise DataError(f"{file.path}, line {max(1, layout.header_lines)}: {cause}") from None

    body = itertools.chain(sample[layout.header_lines :], lines)
    for row in RowReader(file.path, layout, bad).rows(body, config.quoted):
        if not _is_record(row, layout, fields):
            continue
        cells, where = row.cells, f"{file.path}, line {row.line_number}"
        try:
            check_line("".join(cells), encoding)
            if not layout.fits(cells):
                raise BadRecord(
                    f"expected {len(layout.names)} cells, but the row has {len(cells)}. "
                    f"A cell that holds {layout.delimiter!r} must be in double quotes"
                )
            values = ((field, cells[position]) for field, position in positions.items())
            is_plain = fields.as_text or fields.raw
            record = Record(values, where) if is_plain else fields.pick(_typed(values), where)
            if fields.whole:
                record.own = _by_name(layout.names, cells)
            yield record
        except BadRecord as cause:
            bad.add(where, cause)


def _is_record(row: Row, layout: Layout, fields: Fields) -> bool:
    """Blank lines are not records, and neither are the repeated headers of joined files."""
    if not is_blank(row.cells):
        return not (layout.header_lines and len(row.cells) > 1 and row.cells == layout.names)
    if len(row.cells) <= 1:
        return len(layout.names) == 1 and '"' in row.lines[0]  # `""` is an empty text.
    # Spreadsheets write rows of empty cells around a table, which training passes over. A job that
    # writes one result for each record must keep them, or its results would shift.
    return fields.whole and layout.fits(row.cells)


def find_layout(file: DataFile, sample: list[str], fields: Fields, config: DataConfig) -> Layout:
    given = "\t" if config.delimiter in ("tab", "\\t") else config.delimiter
    delimiters = (given,) if given else _DELIMITERS[file.format]
    if config.columns:
        first = next(line for line in sample if line.strip())
        fitting = (d for d in delimiters if len(_split(first, d)) == len(config.columns))
        return Layout(list(config.columns), next(fitting, delimiters[0]), 0)

    # Each of the first lines, split by each delimiter, may be the header.
    wanted = set(map(plain_name, fields.required))
    candidates = [
        (number, delimiter, _split(line, delimiter))
        for number, line in enumerate(sample[:_HEADER_LINES], start=1)
        for delimiter in delimiters
    ]
    # Where every field is optional, a header must have at least one of them.
    known = wanted or set(map(plain_name, fields.optional))
    named = ((entry, set(map(plain_name, entry[2]))) for entry in candidates)
    headers = [entry for entry, names in named if wanted <= names and known & names]
    if not headers:
        number, _, names = max(candidates, key=lambda entry: _header_likeness(entry[2], wanted))
        raise DataError(f"{file.path}, line {number}: {_no_header(names, fields)}")
    # A one-word title looks like a header of one column, unless a wider table follows it.
    tables = (
        (number, delimiter, names)
        for number, delimiter, names in headers
        if len(names) > 1 and (number == headers[0][0] or _has_rows(sample, number, delimiter))
    )
    number, delimiter, names = next(tables, headers[0])
    # In a table of one column, no program quotes a delimiter other than its own.
    title, own = headers[0][0], _DELIMITERS[file.format][0]
    if not given and delimiter != own and not is_blank(sample[title : number - 1]):
        raise DataError(
            f"{file.path}, line {title}: this may be the header of one column, or a title above "
            f"the header on line {number}. Say which with data.delimiter: {own!r} for one column, "
            f"or {delimiter!r} for the table"
        )
    if len(names) == 1 and not given:
        delimiter = "\t" if file.format == "tsv" else NO_CHARACTER
    as_written = _split(sample[number - 1], delimiter, skip_initial_space=False)
    skip_initial_space = as_written[1:] != names[1:]
    return Layout([name.strip() for name in names], delimiter, number, skip_initial_space)


def _no_header(cells: list[str], fields: Fields) -> str:
    """The message for a table whose likeliest header, split into `cells`, lacks a field."""
    wanted = fields.required or fields.optional
    absent = next(field for field in wanted if plain_name(field) not in map(plain_name, cells))
    remedy = f"name its columns in order: data.columns=[{','.join(wanted)}]"
    if len(cells) > len(wanted):  # Only the user knows which of the columns are the wanted ones.
        remedy = (
            f"name all {len(cells)} of its columns with data.columns=[...], in the file's order. "
            f"Call the right ones {', '.join(wanted)}, and the others anything"
        )
    cause = missing_field(absent, cells, fields.config_keys)
    return f"{cause}. If the file has no header, {remedy}"


def _has_rows(sample: list[str], header_number: int, delimiter: str) -> bool:
    lines = sample[header_number - 1 : header_number + 4]
    widths = [len(_split(line, delimiter)) for line in lines if line.strip()]
    return len(widths) > 1 and len(set(widths)) == 1


def _header_likeness(names: list[str], wanted: set[str]) -> tuple[int, bool]:
    return len(wanted.intersection(map(plain_name, names))), sum(map(bool, names)) > 1


def _split(line: str, delimiter: str, *, skip_initial_space: bool = True) -> list[str]:
    skip = skip_initial_space and delimiter != " "
    return next(split_rows([line[:SAMPLE_SIZE]], delimiter, skipinitialspace=skip), [])


def _by_name(names: list[str], cells: list[str]) -> dict[str, Any]:
    """A row as a dict. A column with no name, or a repeated one, is called `column_N`."""
    values: dict[str, Any] = {}
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), start=1):
        if name or cell:
            values[name if name and name not in values else f"column_{number}"] = cell
    return values


def _typed(cells: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Reads a cell that holds a JSON number or list as one, and leaves the rest as text."""
    values: dict[str, Any] = dict(cells)
    for field, cell in values.items():
        try:
            value = json.loads(cell)
        except (ValueError, RecursionError):
            continue
        if type(value) in (int, float, list):
            values[field] = value
    return values
