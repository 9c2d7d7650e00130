"""CSV and TSV: finds the header, the delimiter and the quoting, then reads the rows.

The delimiter is the one that splits a header into the wanted names. `csv.Sniffer` fails on ragged
rows and on single columns, and never reports that quotes are ordinary characters.
"""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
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
from tpuframe.errors import DataError

_HEADER_LINES = 50
_SAMPLE_SIZE = 1 << 20
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_NO_DELIMITER = "\x1f"
_QUOTE_REMEDY = "If quotes in this file are ordinary characters, set data.quoted=false"


@dataclass(frozen=True)
class _Layout:
    names: list[str]
    delimiter: str
    #: The lines before the first row: titles and the header.
    skipped_lines: int
    #: The header has spaces around its names, so those around cells are layout too.
    padded: bool = False
    quoted: bool = True

    def reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=True,
        )

    def fits(self, cells: list[str]) -> bool:
        """Empty cells past the last name, and absent ones under no name, do no harm."""
        width = len(self.names)
        return len(cells) == width or _is_blank(cells[width:] + self.names[len(cells) :])


def read_table(
    file: DataFile,
    lines: Iterator[str],
    encoding: str,
    fields: Fields,
    bad: BadRecords,
    config: DataConfig,
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_SIZE + 1))
    sample = _sample(lines)
    if _is_blank(sample):
        return
    layout = _find_layout(file, sample, fields, config)
    body = sample[layout.skipped_lines :]
    quoted = config.quoted
    if quoted is None:
        quoted = layout.delimiter != "\t" or _uses_quotes(file, body, layout)
    layout = replace(layout, quoted=quoted)
    try:
        positions = fields.locate(layout.names)
    except BadRecord as cause:
        raise DataError(f"{file.path}, line {max(1, layout.skipped_lines)}: {cause}") from None

    for where, cells in _rows(file, itertools.chain(body, lines), layout, bad):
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


def _rows(
    file: DataFile, lines: Iterable[str], layout: _Layout, bad: BadRecords
) -> Iterator[tuple[str, list[str]]]:
    """Each row with its place, less blank rows and the repeated headers of joined files."""
    reader = layout.reader(lines)
    while True:
        lines_read = reader.line_num
        where = f"{file.path}, line {layout.skipped_lines + lines_read + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"its quotes do not pair up ({error}). {_QUOTE_REMEDY}"
            if reader.line_num > lines_read + 1:
                # There is no telling how many records the open quote has swallowed.
                raise DataError(f"{where}: {cause}") from None
            bad.add(where, cause)
            continue
        if layout.padded:
            cells = [cell.strip(" ") for cell in cells]
        is_header = layout.skipped_lines and len(cells) > 1 and cells == layout.names
        if not is_header and not _is_blank(cells):
            yield where, cells


def _find_layout(file: DataFile, sample: list[str], fields: Fields, config: DataConfig) -> _Layout:
    given = "\t" if config.delimiter == "tab" else config.delimiter
    delimiters = given or _DELIMITERS[file.format]
    if config.columns:
        first = next(line for line in sample if line.strip())
        fitting = (d for d in delimiters if len(_split(first, d)) == len(config.columns))
        return _Layout(list(config.columns), next(fitting, delimiters[0]), 0)

    wanted = set(map(plain_name, fields.required))
    candidates = [
        (number, delimiter, _split(line, delimiter))
        for number, line in enumerate(sample[:_HEADER_LINES], start=1)
        for delimiter in delimiters
    ]
    headers = [entry for entry in candidates if wanted <= set(map(plain_name, entry[2]))]
    if not headers:
        number, _, names = max(candidates, key=lambda entry: _header_likeness(entry[2], wanted))
        absent = next(f for f in fields.required if plain_name(f) not in map(plain_name, names))
        others = [f"column_{n + 1}" for n in range(len(fields.required), min(len(names), 12))]
        columns = ",".join([*fields.required, *others])
        raise DataError(
            f"{file.path}, line {number}: {missing_field(absent, names)}. If the file has no "
            f"header, name its columns in order: data.columns=[{columns}]"
        )
    # A one-word title looks like a header of one column, unless a wider table follows it.
    tables = (
        (number, delimiter, names)
        for number, delimiter, names in headers
        if len(names) > 1 and (number == headers[0][0] or _has_rows(sample, number, delimiter))
    )
    number, delimiter, names = next(tables, headers[0])
    if len(names) == 1 and not given:
        delimiter = "\t" if file.format == "tsv" else _NO_DELIMITER
    line = sample[number - 1]
    padded = len(names) > 1 and f"{delimiter} " in line
    return _Layout([name.strip() for name in names], delimiter, number, padded)


def _has_rows(sample: list[str], header_number: int, delimiter: str) -> bool:
    lines = sample[header_number - 1 : header_number + 4]
    widths = [len(_split(line, delimiter)) for line in lines if line.strip()]
    return len(widths) > 1 and len(set(widths)) == 1


def _header_likeness(names: list[str], wanted: set[str]) -> tuple[int, bool]:
    return len(wanted.intersection(map(plain_name, names))), sum(map(bool, names)) > 1


def _uses_quotes(file: DataFile, body: list[str], layout: _Layout) -> bool:
    """Spreadsheets quote the cells of a TSV file, while most programs just join them with tabs."""
    literal = [line.removesuffix("\n").split("\t") for line in body]
    reader, start, unclear = layout.reader(body), 0, None
    try:
        for cells in reader:
            spanned = literal[start : reader.line_num]
            if len(spanned) > 1 and len(cells) > 1 and all(map(layout.fits, spanned)):
                if not layout.fits(cells):
                    return False
                unclear = unclear or layout.skipped_lines + start + 1
            elif len(spanned) > 1 or len(spanned[0]) > max(1, len(cells)):
                return True
            elif any('"' in cell and not cell.lstrip(" ").startswith('"') for cell in spanned[0]):
                return False  # A writer that quotes would have quoted this cell.
            start = reader.line_num
    except csv.Error:
        return False
    if unclear:
        raise DataError(
            f"{file.path}, line {unclear}: this is one row with a quoted line break, or several "
            "with ordinary quote marks. Say which with data.quoted=true or data.quoted=false"
        )
    return True


def _sample(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        if (size := size + len(line)) > _SAMPLE_SIZE:
            break
    return sample


def _split(line: str, delimiter: str) -> list[str]:
    head = line[:_SAMPLE_SIZE]
    return next(csv.reader([head], delimiter=delimiter, skipinitialspace=delimiter != " "), [])


def _is_blank(cells: Iterable[str]) -> bool:
    return not any(map(str.strip, cells))


def _by_name(names: list[str], cells: list[str]) -> dict[str, Any]:
    """A cell whose column has no name, or one already taken, is named by its place."""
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
