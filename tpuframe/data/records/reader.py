"""One way in to every kind of data file."""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Iterator, Sequence

from tpuframe.data.config import DataConfig
from tpuframe.data.records.aligned import AlignedFiles, align, read_aligned
from tpuframe.data.records.beir import QRELS_COLUMNS, BeirFolder
from tpuframe.data.records.builtin import BUILTIN, read_builtin
from tpuframe.data.records.files import DataFile
from tpuframe.data.records.formats import refuse_archive
from tpuframe.data.records.indexed import GRAIN, IndexedRecords
from tpuframe.data.records.labels import ClassNames, names_beside
from tpuframe.data.records.line_formats import (
    is_json_document,
    read_json_document,
    read_lines,
    read_long_documents,
)
from tpuframe.data.records.lines import decode_lines, detect_encoding, open_text_lines
from tpuframe.data.records.listing import find_files
from tpuframe.data.records.record import BadRecord, BadRecordError, BadRecords, Fields, Record
from tpuframe.data.records.tables import read_table
from tpuframe.data.records.tfrecord import read_tfrecord
from tpuframe.errors import DataError

logger = logging.getLogger(__name__)

Paths = str | os.PathLike[str] | Sequence[str]
#: What is read in one go: a `builtin:` or `grain:` name, a file, or files side by side.
Part = str | DataFile | AlignedFiles

# If a file starts with this many bad records, its settings are wrong and skipping will not help.
_MOST_BAD_AT_FIRST = 100


def read_records(
    paths: str | os.PathLike[str] | Sequence[str],
    fields: Sequence[str],
    config: DataConfig | None = None,
    *,
    optional: Sequence[str] = (),
    as_text: bool = True,
    bad: BadRecords | None = None,
    raw: bool = False,
    whole: bool = False,
    split: str | None = None,
) -> Iterator[Record]:
    """Yields the records of files, folders or globs, in order, as dicts of the named fields.

    Args:
        paths: Local, gs:// or hf:// paths, `builtin:NAME` or `grain:package.module:name`.
        fields: What every record must have, as names or dotted paths. A text file has one field.
        config: Says how to read the files, and whether to skip bad records.
        optional: Fields that a record may lack.
        as_text: Whether values are strings. If not, they are numbers and lists where the file
            holds those, and where a CSV cell spells one in JSON.
        bad: Counts the skipped records, for a caller that wants the number.
        raw: Values are exactly the file's: a CSV cell is text, and a null is no bad record.
        whole: Each record also has all its fields as `own`, and blank lines of text count.
        split: `train`, `eval` or another to take from a folder that has several. None takes all.

    Raises:
        DataError: For a bad record, naming its file and line, or if there is no record at all.
    """
    wanted = Fields(tuple(fields), tuple(optional), as_text and not raw, raw, whole)
    return read_fields(paths, wanted, config or DataConfig(), bad, split)


def read_fields(
    paths: Paths, fields: Fields, config: DataConfig, bad: BadRecords | None, split: str | None
) -> Iterator[Record]:
    """`read_records`, with its options gathered in `fields`."""
    names = [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else list(paths)
    bad = bad or BadRecords(config.skip_bad_records)
    is_empty = True
    for part in aligned_parts(names, fields, config, split):
        for record in read_part(part, fields, bad, config):
            is_empty = False
            yield record
    if bad.count and not bad.quiet:
        logger.warning("skipped %s bad records of %s", f"{bad.count:,}", ", ".join(names))
    if is_empty:
        raise DataError(f"there is no usable record in {', '.join(names)}")


def read_plainly(path: str, fields: Fields, config: DataConfig) -> Iterator[Record]:
    """Reads a file of a known layout, to which the settings for the user's own do not apply."""
    return read_fields(path, fields, DataConfig(encoding=config.encoding), None, None)


def find_parts(
    names: Sequence[str], config: DataConfig, split: str | None = None
) -> list[DataFile | str]:
    """The `builtin:` and `grain:` names as they are, then the files that the others stand for."""
    named: list[DataFile | str] = [name for name in names if name.startswith((BUILTIN, GRAIN))]
    return [*named, *find_files([name for name in names if name not in named], config, split)]


def aligned_parts(
    names: Sequence[str], fields: Fields, config: DataConfig, split: str | None
) -> list[Part]:
    """Like `find_parts`, but text files that each hold one of the fields make a single part."""
    parts = find_parts(names, config, split)
    files = [part for part in parts if isinstance(part, DataFile)]
    named = [part for part in parts if isinstance(part, str)]
    return [*named, *align(files, fields, config, are_listed=len(parts) == len(names))]


def read_part(part: Part, fields: Fields, bad: BadRecords, config: DataConfig) -> Iterator[Record]:
    """The records of one result of `find_parts` or `aligned_parts`."""
    if fields.unnest is None:
        fields = dataclasses.replace(fields, unnest=config.unnest)
    try:
        yield from _records(part, fields, bad, config)
    except BadRecordError as error:
        if _has_a_good_record(part, fields, config):
            raise
        message = str(error).removesuffix(error.ADVICE)
        raise DataError(f"{message}. No record near the start of the file is usable") from None


def class_names_of(file: DataFile, fields: Fields, config: DataConfig) -> ClassNames:
    return names_beside(file.path, fields) if config.reader_version > 1 else {}


class _FewBadRecords(BadRecords):
    """Skips only the first bad records, to find out whether a good one follows."""

    def add(self, where: str, cause: object) -> None:
        self.skip = self.count < _MOST_BAD_AT_FIRST
        super().add(where, cause)


def _has_a_good_record(part: Part, fields: Fields, config: DataConfig) -> bool:
    try:
        return any(_records(part, fields, _FewBadRecords(True, quiet=True), config))
    except DataError:
        return False


def _records(part: Part, fields: Fields, bad: BadRecords, config: DataConfig) -> Iterator[Record]:
    """Chooses the reader for the part's format."""
    if isinstance(part, str) and part.startswith(BUILTIN):
        return read_builtin(part, fields)
    if isinstance(part, str):
        return IndexedRecords((part,)).read_all(fields, bad)
    if isinstance(part, AlignedFiles):
        return read_aligned(part, fields, bad, config)
    if "/qrels/" in part.path and _wants_texts(fields) and (beir := BeirFolder.named_by(part.path)):
        return _read_beir_pairs(beir, part, fields, config)
    if part.format == "array_record":
        indexed = IndexedRecords((part.path,), class_names_of(part, fields, config))
        return indexed.read_all(fields, bad)
    if part.format == "tfrecord":
        return read_tfrecord(part, fields, bad, class_names_of(part, fields, config))
    if part.format in ("parquet", "arrow"):
        from tpuframe.data.records.columnar import read_columnar

        return read_columnar(part, fields, bad, names_classes=config.reader_version > 1)
    return _read_text(part, fields, bad, config)


def _wants_texts(fields: Fields) -> bool:
    """Whether a file of relevance grades stands for the texts whose ids it lists."""
    return not fields.required or not set(fields.required) <= set(QRELS_COLUMNS)


def _read_beir_pairs(
    beir: BeirFolder, qrels: DataFile, fields: Fields, config: DataConfig
) -> Iterator[Record]:
    read = functools.partial(read_plainly, config=config)
    for judgment, query, document in beir.read_pairs(read, qrels.path):
        values = {"id": judgment.query_id, config.input_field: query, config.target_field: document}
        try:
            yield fields.pick(values, judgment.where)
        except BadRecord as cause:
            raise DataError(f"{judgment.where}: {cause}") from None


def _read_text(
    file: DataFile, fields: Fields, bad: BadRecords, config: DataConfig
) -> Iterator[Record]:
    if config.format and config.reader_version > 1:
        with file.open() as stream:
            refuse_archive(file, stream.read(512))
    encoding = detect_encoding(file, config.encoding)
    if file.format == "text" and not fields.fit_a_line and (config.delimiter or config.columns):
        file = dataclasses.replace(file, format="tsv")  # As MovieLens's `ratings.dat` is.
    if file.format == "text":
        with open_text_lines(file, encoding) as lines:
            if config.documents == "line":
                yield from read_lines(file, lines, encoding, fields, bad)
            else:
                yield from read_long_documents(file, lines, encoding, fields, bad, config.documents)
        return
    with file.open() as stream:
        if file.format in ("csv", "tsv"):
            # `csv` finds the line ends itself, and leaves those within quotes as they are.
            lines = decode_lines(stream, encoding, newline="")
            yield from read_table(file, lines, encoding, fields, bad, config)
            return
        lines, head = decode_lines(stream, encoding, longest=fields.longest_object), []
        for line in lines:
            head.append(line)
            if line.strip():
                break
        read = read_json_document if is_json_document("".join(head)) else read_lines
        yield from read(file, itertools.chain(head, lines), encoding, fields, bad)
