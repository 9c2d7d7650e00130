"""Splits the lines of a CSV or TSV file into rows of cells, with the `csv` module.

CSV always has quoting. TSV comes in two kinds: spreadsheets quote their cells, while most programs
only join them with tabs, so that a quote is an ordinary character. `data.quoted` says which. When
it is not set, the file is read as the kind that can have written it, and refused if both can.
"""

import csv
import enum
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tpuframe.data.records.record import BadRecords
from tpuframe.errors import DataError

SAMPLE_SIZE = 1 << 20
#: No decoded text holds this character. `csv` splits at one character only, so it stands in for a
#: longer delimiter. It is also the delimiter of a table of one column, whose commas are text.
NO_CHARACTER = "\udfff"
_QUOTE_REMEDY = "If quotes in this file are ordinary characters, set data.quoted=false"


@dataclass(frozen=True)
class Layout:
    """What a table's header says about its rows."""

    names: list[str]
    delimiter: str
    #: The number of lines before the first row: titles and the header.
    header_lines: int
    #: A space follows the header's delimiters, so spaces around unquoted cells are not text.
    skip_initial_space: bool = False

    def reader(self, lines: Iterable[str], quoted: bool) -> Iterator[list[str]]:
        return split_rows(
            lines,
            self.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=self.skip_initial_space,
            strict=True,
        )

    def fits(self, cells: list[str]) -> bool:
        """Whether a row has a cell for each name. Unnamed columns may be empty or missing."""
        width = len(self.names)
        return len(cells) == width or is_blank(cells[width:] + self.names[len(cells) :])


class Row(NamedTuple):
    cells: list[str]
    #: The lines that the cells were read from: several if a quoted cell holds a line break.
    lines: list[str]
    #: The number of the first of those lines, from 1.
    line_number: int


class _Writer(enum.Enum):
    """What kind of program can have written a row of a TSV file."""

    QUOTES_CELLS = enum.auto()
    JOINS_CELLS = enum.auto()
    #: Both can have, and they would mean different numbers of rows by it.
    AMBIGUOUS = enum.auto()


class RowReader:
    """Reads the lines after a table's header."""

    def __init__(self, path: str, layout: Layout, bad: BadRecords) -> None:
        self._path, self._layout, self._bad = path, layout, bad
        self._next_line = layout.header_lines + 1

    def rows(self, lines: Iterator[str], quoted: bool | None) -> Iterator[Row]:
        if quoted is None and self._layout.delimiter == "\t":
            return self._tsv_rows(lines)
        return self._parse(lines, quoted=quoted is not False)

    def _parse(self, lines: Iterable[str], *, quoted: bool) -> Iterator[Row]:
        consumed: list[str] = []
        reader = self._layout.reader(_recorded(lines, consumed), quoted)
        while True:
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                where = f"{self._path}, line {self._next_line}"
                cause = f"its quotes do not pair up ({error}). {_QUOTE_REMEDY}"
                if len(consumed) > 1:
                    # There is no telling how many records the open quote has swallowed.
                    raise DataError(f"{where}: {cause}") from None
                self._bad.add(where, cause)
            else:
                if self._layout.skip_initial_space:
                    cells = _without_trailing_space(cells, "".join(consumed) if quoted else "")
                yield Row(cells, consumed.copy(), self._next_line)
            self._next_line += len(consumed)
            consumed.clear()

    def _tsv_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        """Both kinds of TSV read alike up to the first quote, however late in the file it comes."""
        sample: list[str] = []

        def before_first_quote() -> Iterator[str]:
            for line in lines:
                if '"' in line:
                    sample.extend([line, *take_sample(lines)])
                    return
                yield line

        yield from self._parse(before_first_quote(), quoted=False)
        writer = self._writer_of_sample(sample)
        quoted = writer is not _Writer.JOINS_CELLS
        for row in self._parse(itertools.chain(sample, lines), quoted=quoted):
            writer = writer or self._writer_of_row(row.cells, row.lines)
            if quoted and writer in (_Writer.AMBIGUOUS, _Writer.JOINS_CELLS):
                raise DataError(
                    f"{self._path}, line {row.line_number}: the quotes in this file may wrap "
                    "cells, or be ordinary characters. Say which with data.quoted=true or "
                    "data.quoted=false"
                )
            yield row

    def _writer_of_sample(self, sample: list[str]) -> _Writer | None:
        """The first row that only one kind of program can have written decides."""
        consumed: list[str] = []
        try:
            for cells in self._layout.reader(_recorded(sample, consumed), quoted=True):
                writer = self._writer_of_row(cells, consumed)
                if writer in (_Writer.QUOTES_CELLS, _Writer.JOINS_CELLS):
                    return writer
                consumed.clear()
        except csv.Error:
            return _Writer.JOINS_CELLS
        return None

    def _writer_of_row(self, cells: list[str], lines: list[str]) -> _Writer | None:
        """Compares the `cells` that quoting gives with the same lines split at every tab."""
        split = [line.rstrip("\r\n").split("\t") for line in lines]
        if len(lines) > 1 and len(cells) > 1 and all(map(self._layout.fits, split)):
            return _Writer.AMBIGUOUS if self._layout.fits(cells) else _Writer.JOINS_CELLS
        if len(lines) > 1 or len(split[0]) > max(1, len(cells)):
            return _Writer.QUOTES_CELLS  # A cell holds a line break or a tab.
        if any('"' in cell and not cell.lstrip(" ").startswith('"') for cell in split[0]):
            return _Writer.JOINS_CELLS  # A program that quotes would have quoted this cell.
        return None


def split_rows(lines: Iterable[str], delimiter: str, **options: Any) -> Iterator[list[str]]:
    """`csv.reader`, for a delimiter of any length."""
    if len(delimiter) == 1:
        return csv.reader(lines, delimiter=delimiter, **options)

    def restored(cells: list[str]) -> list[str]:
        return [cell.replace(NO_CHARACTER, delimiter) for cell in cells]

    marked = (line.replace(delimiter, NO_CHARACTER) for line in lines)
    # Unlike a generator, `map` goes on after a row that raises.
    return map(restored, csv.reader(marked, delimiter=NO_CHARACTER, **options))


def take_sample(lines: Iterator[str]) -> list[str]:
    """The next lines, up to about `SAMPLE_SIZE` characters."""
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        if (size := size + len(line)) > SAMPLE_SIZE:
            break
    return sample


def is_blank(cells: Iterable[str]) -> bool:
    return not any(map(str.strip, cells))


def _recorded(lines: Iterable[str], consumed: list[str]) -> Iterator[str]:
    for line in lines:
        consumed.append(line)
        yield line


def _without_trailing_space(cells: list[str], source: str) -> list[str]:
    """`csv` skips only the space before a cell. A cell that is quoted in `source` is kept."""
    return [
        cell.rstrip(" ")
        if cell.endswith(" ") and '"{}"'.format(cell.replace('"', '""')) not in source
        else cell
        for cell in cells
    ]
