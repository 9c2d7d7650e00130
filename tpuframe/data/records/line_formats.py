"""Text and JSON Lines: the formats with one record a line."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from tpuframe.data.records.files import DataFile
from tpuframe.data.records.lines import check_line
from tpuframe.data.records.objects import records_of
from tpuframe.data.records.record import (
    MAX_RECORD_SIZE,
    BadRecord,
    BadRecordError,
    BadRecords,
    Fields,
    Record,
)
from tpuframe.errors import DataError


def read_lines(
    file: DataFile,
    lines: Iterable[str],
    encoding: str,
    fields: Fields,
    bad: BadRecords,
    offset: int = 0,
) -> Iterator[Record]:
    """The records of the lines that start `offset` bytes into a file."""
    _check_fields(file, fields)
    keeps_blanks = fields.whole and file.format == "text"
    # Counting the lines before the offset means reading them, so it waits for an error.
    origin = f" after byte {offset}" if offset else ""
    for number, line in enumerate(lines, start=1):
        if (not line or line.isspace()) and not keeps_blanks:
            continue
        where = f"{file.path}, line {number}{origin}"
        try:
            try:
                if file.format == "text":
                    check_line(line, encoding)
                    yield fields.of_line(line.removesuffix("\n"), where)
                else:
                    check_line(line, encoding, fields.longest_object)
                    yield from from_json(line, fields, where, bad)
            except BadRecord as cause:
                bad.add(where, cause)
        except BadRecordError as error:
            if not offset:
                raise
            exact = f"{file.path}, line {file.lines_before(offset) + number}"
            raise BadRecordError(str(error).replace(where, exact, 1)) from None


def read_long_documents(
    file: DataFile, lines: Iterable[str], encoding: str, fields: Fields, bad: BadRecords, unit: str
) -> Iterator[Record]:
    """One record for each paragraph of a text file, or for the whole file. Line breaks stay."""
    _check_fields(file, fields)

    def is_gap(numbered: tuple[int, str]) -> bool:
        return unit == "paragraph" and not numbered[1].strip()

    for _, group in itertools.groupby(enumerate(lines, start=1), is_gap):
        first, text = next(group)
        kept, size = [text], len(text)
        for _, line in group:  # noqa: B031
            kept.append(line)
            if (size := size + len(line)) > MAX_RECORD_SIZE:
                break
        text, where = "".join(kept), f"{file.path}, line {first}"
        try:
            check_line(text, encoding)
            if text.strip():
                yield fields.of_line(text.removesuffix("\n"), where)
        except BadRecord as cause:
            bad.add(where, cause)


def _check_fields(file: DataFile, fields: Fields) -> None:
    if file.format == "text" and not fields.fit_a_line:
        raise DataError(
            f"{file.path} is read as plain text, one document a line, so it cannot hold "
            f"{' and '.join(map(repr, fields.required))}. Use JSONL, CSV, TSV or Parquet, and set "
            "data.format if the file's extension does not say which. For a table with no header, "
            "name all its columns, in the file's order, with data.columns=[...]. Or give a file "
            "for each field, aligned by line, as in [train.source, train.target]"
        )


def read_json_document(
    file: DataFile, lines: Iterable[str], encoding: str, fields: Fields, bad: BadRecords
) -> Iterator[Record]:
    """The records of a JSON array, or of objects that are spread over several lines."""
    kept, size, longest = [], 0, fields.longest_object or MAX_RECORD_SIZE
    for line in lines:
        kept.append(line)
        if (size := size + len(line)) > longest:
            raise DataError(
                f"{file.path} is one JSON document of over {longest >> 20} MiB. Write it "
                "as JSON Lines, one object a line"
            )
    text = "".join(kept)
    is_array = text.lstrip().startswith("[")
    position, counted, number = text.index("[") + 1 if is_array else 0, 0, 1
    while (position := _next_value(text, position)) < len(text):
        if is_array and text[position] == "]":
            is_array, position = False, position + 1
            continue
        number, counted = number + text.count("\n", counted, position), position
        where = f"{file.path}, line {number}"
        try:
            _, position = _PLAIN.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{where}: the record here is not valid JSON ({error})") from None
        try:
            check_line(text[counted:position], encoding, longest)
            yield from from_json(text[counted:position], fields, where, bad)
        except BadRecord as cause:
            bad.add(where, cause)
    if is_array:
        raise DataError(f"{file.path} is cut short: its JSON array never closes")


def is_json_document(first_line: str) -> bool:
    """Whether a file's first non-blank line shows that it is JSON rather than JSON Lines."""
    line = first_line.strip()
    return line in ("{", "[", "[]") or (line[:1] == "[" and line[1:].lstrip().startswith("{"))


def from_json(text: str, fields: Fields, where: str, bad: BadRecords) -> Iterator[Record]:
    try:
        values = (_AS_WRITTEN if fields.as_text else _TYPED).decode(text)
        own = _TYPED.decode(text) if fields.whole and fields.as_text else values
    except json.JSONDecodeError as error:
        raise BadRecord(f"not valid JSON ({error.msg}, column {error.pos + 1})") from None
    except (RecursionError, ValueError):
        raise BadRecord("the JSON is nested too deeply, or has a number too long") from None
    if not isinstance(values, dict):
        raise BadRecord(f"expected a JSON object with {' and '.join(map(repr, fields.required))}")
    return records_of(values, fields, where, bad, own=own)


def _next_value(text: str, position: int) -> int:
    while position < len(text) and text[position] in " \t\n,":
        position += 1
    return position


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise BadRecord(f"the key {key[:40]!r} stands twice")
        values[key] = value
    return values


_PLAIN = json.JSONDecoder()
_TYPED = json.JSONDecoder(object_pairs_hook=_without_duplicates)
# A number that is wanted as text keeps its spelling: 1.50 stays 1.50, as it would in a CSV file.
_AS_WRITTEN = json.JSONDecoder(
    object_pairs_hook=_without_duplicates, parse_int=str, parse_float=str
)
