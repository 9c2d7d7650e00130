"""Finds the faults by which an earlier release read other records of some data than are read now.

A run refuses to resume on changed data. If one of these faults explains the change, a run that
was begun with that release goes on with the corrected records instead. Nothing here reads records
in the old way: each function only says whether a fault applies, and describes it.
"""

import re
from collections.abc import Iterator, Sequence

from tpuframe import storage
from tpuframe.data.config import DataConfig, Source
from tpuframe.data.corpus.columnar import are_large, find_row_groups
from tpuframe.data.corpus.opening import MOST_BYTES_LOADED, SMALL_BYTES
from tpuframe.data.corpus.prepared import is_prepared
from tpuframe.data.pairs import fields_of
from tpuframe.data.records.builtin import BUILTIN
from tpuframe.data.records.cards import DATASET_DICT
from tpuframe.data.records.files import HUB, DataFile, filesystem
from tpuframe.data.records.indexed import GRAIN
from tpuframe.data.records.lines import decode_lines, detect_encoding, open_text_lines
from tpuframe.data.records.listing import find_files, folder_files
from tpuframe.data.records.reader import read_fields
from tpuframe.data.records.record import BadRecords
from tpuframe.data.records.splits import split_words
from tpuframe.data.records.table_rows import SAMPLE_SIZE
from tpuframe.errors import DataError


def corrections_to_text(config: DataConfig) -> Iterator[str]:
    """The corrections that apply to the training data of a text run."""
    sources = config.sources(config.train or ())
    if config.holdout and len(sources) > 1:
        yield "an input that one source of the mixture holds out is now held out of all"
    for source in sources:
        if not any(map(is_prepared, source.paths)):
            yield from corrections_to_files(source.paths, config, source.split)
            if config.skip_bad_records and _has_empty_answers(source, config):
                yield f"{source.name}: an empty list of targets is now the empty answer"


def corrections_to_files(
    paths: Sequence[str], config: DataConfig, split: str, *, read_every_split: bool = False
) -> Iterator[str]:
    """`read_every_split` says that the release took no notice of splits for this kind of run."""
    for path in (path for path in paths if not path.startswith((BUILTIN, GRAIN))):
        try:
            files = find_files([path], config, split)
        except DataError:
            files = []
        taken = {file.path for file in files}
        if _is_folder(path) and taken != _taken_before(path, config, split, read_every_split):
            yield f"{path}: other files of it now make the {split} split"
        yield from filter(None, (_fault_in(file, config) for file in files))
        if sum(file.size for file in files) > SMALL_BYTES:
            groups = find_row_groups(files)
            if are_large(groups) and sum(group.size for group in groups) > MOST_BYTES_LOADED:
                yield f"{path} is now read in place, and so in another order"


def _is_folder(path: str) -> bool:
    return filesystem(path).isdir(path) if path.startswith(HUB) else storage.to_path(path).is_dir()


def _taken_before(path: str, config: DataConfig, split: str, every_split: bool) -> set[str]:
    """The release went by the first word of a path that names a split, if it saw two splits."""
    folder = path.rstrip("/") if path.startswith(HUB) else str(storage.to_path(path))
    everything = folder_files(folder)
    data = {file.path for file in find_files([path], config, None)}
    names = [x for x, file in everything.items() if file.path in data or x == "config.json"]
    first = {name: words[0] for name in names if (words := split_words(name))}
    has_splits = len(set(first.values())) > 1 and 2 * len(first) >= len(names)
    if config.reader_version > 1 and not every_split:
        if not (wanted := split_words(split)):
            names = [name for name in names if split.lower() in name.lower()]
        elif has_splits or DATASET_DICT in everything:
            names = [name for name in first if first[name] == wanted[0]]
    return {everything[name].path for name in names}


def _fault_in(file: DataFile, config: DataConfig) -> str | None:
    if file.format not in ("text", "csv", "tsv"):
        return None
    encoding = detect_encoding(file, config.encoding)
    if file.format == "text":
        with open_text_lines(file, encoding) as lines:
            has_cr = any("\r" in line for line in lines)
        return f"{file.path}: a carriage return within a line no longer ends it" if has_cr else None
    with file.open() as stream:
        fault = _fault_in_table(decode_lines(stream, encoding, newline=""))
    return fault and f"{file.path}: {fault}"


def _fault_in_table(lines: Iterator[str]) -> str | None:
    size, is_within_quotes = 0, False
    for line in lines:
        if not size and re.search("[,;\t|] ", line):
            return "a space in the header no longer trims every cell"
        if re.fullmatch(r'"\s*"\s*', line):
            return "a row of one empty cell is now a record"
        if (size := size + len(line)) > SAMPLE_SIZE and '"' in line and "\t" in line:
            return "quotes late in the file are now told from ordinary characters"
        is_within_quotes ^= line.count('"') % 2 == 1
        if is_within_quotes and "\r" in line:
            return "line breaks within quotes are now kept as they are"
    return None


def _has_empty_answers(source: Source, config: DataConfig) -> bool:
    fields = fields_of(source.converter.fields, source.templates, source.unnest)
    records = read_fields(source.paths, fields, config, BadRecords(True, quiet=True), source.split)
    try:
        return bool(fields.listed) and any(("",) in record.values() for record in records)
    except DataError:
        return False
