"""One way in to every kind of data file."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence

from tpuframe.data.config import DataConfig
from tpuframe.data.records.builtin import BUILTIN, read_builtin
from tpuframe.data.records.files import DataFile, find_files
from tpuframe.data.records.indexed import GRAIN, IndexedRecords
from tpuframe.data.records.line_formats import is_json_document, read_json_document, read_lines
from tpuframe.data.records.lines import decode_lines, detect_encoding
from tpuframe.data.records.record import BadRecords, Fields, Record
from tpuframe.data.records.tables import read_table
from tpuframe.errors import DataError

logger = logging.getLogger(__name__)


def read_records(
    paths: str | os.PathLike[str] | Sequence[str],
    fields: Sequence[str],
    config: DataConfig | None = None,
    *,
    optional: Sequence[str] = (),
    as_text: bool = True,
    bad: BadRecords | None = None,
) -> Iterator[Record]:
    """Yields the records of files, folders or globs, in order, as dicts of the named fields.

    Args:
        paths: Local or gs:// paths, `builtin:NAME` or `grain:package.module:name`.
        fields: What every record must have. A text file has one field: its line.
        config: Says how to read the files, and whether to skip bad records.
        optional: Fields that a record may lack.
        as_text: Whether values are strings. If not, they are numbers and lists where the file
            holds those, and where a CSV cell spells one in JSON.
        bad: Counts the skipped records, for a caller that wants the number.

    Raises:
        DataError: For a bad record, naming its file and line, or if there is no record at all.
    """
    config = config or DataConfig()
    names = [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else list(paths)
    wanted = Fields(tuple(fields), tuple(optional), as_text)
    bad = bad or BadRecords(config.skip_bad_records)
    is_empty = True
    for part in find_parts(names, config):
        for record in _read_part(part, wanted, bad, config):
            is_empty = False
            yield record
    if bad.count:
        logger.warning("skipped %s bad records of %s", f"{bad.count:,}", ", ".join(names))
    if is_empty:
        raise DataError(f"there is no usable record in {', '.join(names)}")


def find_parts(names: Sequence[str], config: DataConfig) -> list[DataFile | str]:
    """The files behind some names, after the names that stand for no file."""
    named: list[DataFile | str] = [name for name in names if name.startswith((BUILTIN, GRAIN))]
    return [*named, *find_files([name for name in names if name not in named], config.format)]


def _read_part(
    part: DataFile | str, fields: Fields, bad: BadRecords, config: DataConfig
) -> Iterator[Record]:
    if isinstance(part, str) and part.startswith(BUILTIN):
        return read_builtin(part, fields)
    if isinstance(part, str) or part.format == "array_record":
        indexed = IndexedRecords((part if isinstance(part, str) else part.path,))
        return indexed.read(range(len(indexed)), fields, bad)
    if part.format == "parquet":
        from tpuframe.data.records.parquet import read_parquet

        return read_parquet(part, fields, bad)
    return _read_text(part, fields, bad, config)


def _read_text(
    file: DataFile, fields: Fields, bad: BadRecords, config: DataConfig
) -> Iterator[Record]:
    encoding = detect_encoding(file, config.encoding)
    with file.open() as stream:
        lines = decode_lines(stream, encoding)
        if file.format in ("csv", "tsv"):
            yield from read_table(file, lines, encoding, fields, bad, config)
            return
        head = []
        for line in lines:
            head.append(line)
            if line.strip():
                break
        is_document = file.format == "jsonl" and is_json_document("".join(head))
        read = read_json_document if is_document else read_lines
        yield from read(file, itertools.chain(head, lines), encoding, fields, bad)
