"""Line-aligned text files, in which line N of each file is one field of record N.

Translation and summarisation corpora ship like this: `train.source` beside `train.target`, or
`train.en` beside `train.de`.
"""

import collections
import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tpuframe.data.config import DataConfig
from tpuframe.data.records.files import DataFile
from tpuframe.data.records.lines import check_line, detect_encoding, open_text_lines
from tpuframe.data.records.record import BadRecord, BadRecords, Fields, Record
from tpuframe.errors import DataError

# The words that mark a file as holding one of the default fields, besides the field's own name.
_WORDS = {"input": ("source", "src"), "target": ("tgt", "trg")}


class AlignedFiles(NamedTuple):
    #: The file of each field.
    files: dict[str, DataFile]


def is_side_of_a_pair(name: str, config: DataConfig) -> bool:
    """Whether a file's extension says that it holds inputs or targets."""
    extension = re.sub(r"\.(gz|zst|xz|bz2)$", "", name.lower()).rpartition(".")[2]
    return any(extension in _words_for(x) for x in (config.input_field, config.target_field))


def align(
    files: Sequence[DataFile], fields: Fields, config: DataConfig, *, are_listed: bool
) -> Sequence[DataFile | AlignedFiles]:
    """Puts together the plain text files that belong together. Other files stay as they are.

    `are_listed` says that the user has named each file, so that their order means something.
    """
    texts = [file for file in files if file.format == "text"]
    # A job that needs only the inputs must still not take the file of targets for more of them.
    names = (config.input_field, config.target_field) if fields.line_field else fields.required
    if len(names) < 2 or (fields.fit_a_line and not fields.line_field):
        return files
    groups: dict[str, dict[str, DataFile]] = {}
    for file in texts:
        if marked := _field_in_path(file.path, names):
            groups.setdefault(marked[1], {})[marked[0]] = file
    complete = [group for group in groups.values() if len(group) == len(names)]
    if not complete and are_listed and not fields.line_field and _differ_in_extension(texts, names):
        complete = [dict(zip(names, texts, strict=True))]
    group_of = {file: group for group in complete for file in group.values()}

    parts: list[DataFile | AlignedFiles] = []
    for file in files:
        if (group := group_of.get(file)) is None:
            parts.append(file)
        elif file == group[names[0]]:
            parts.append(file if fields.line_field else AlignedFiles(group))
    return parts


def read_aligned(
    aligned: AlignedFiles, fields: Fields, bad: BadRecords, config: DataConfig
) -> Iterator[Record]:
    names, files = list(aligned.files), list(aligned.files.values())
    encodings = [detect_encoding(file, config.encoding) for file in files]
    paths = " and ".join(file.path for file in files)
    with contextlib.ExitStack() as stack:
        streams = [
            stack.enter_context(open_text_lines(*x)) for x in zip(files, encodings, strict=True)
        ]
        rows = itertools.zip_longest(*streams)
        for number, lines in enumerate(rows, start=1):
            is_blank = not any(line and line.strip() for line in lines)
            if None in lines and not is_blank:
                raise _unequal(files, number - 1, itertools.chain([lines], rows))
            if is_blank and (None in lines or not fields.whole):
                continue
            where = f"{paths}, line {number}"
            try:
                for line, encoding in zip(lines, encodings, strict=True):
                    check_line(line, encoding)
            except BadRecord as cause:
                bad.add(where, cause)
                continue
            texts = (line.removesuffix("\n") for line in lines)
            yield fields.pick(dict(zip(names, texts, strict=True)), where)


def _words_for(field: str) -> tuple[str, ...]:
    """A nested field, such as `translation.en`, goes by its last part."""
    return field.lower().rpartition(".")[2], *_WORDS.get(field, ())


def _field_in_path(path: str, fields: Sequence[str]) -> tuple[str, str] | None:
    """The field that a file's name mentions last, and the path without that word."""
    field_of = {word: field for field in fields for word in _words_for(field)}
    folder, _, name = path.rpartition("/")
    for word in reversed(list(re.finditer(r"[^\W_]+", name))):
        if field := field_of.get(word[0].lower()):
            return field, f"{folder}/{name[: word.start()]}*{name[word.end() :]}"
    return None


def _differ_in_extension(files: Sequence[DataFile], fields: Sequence[str]) -> bool:
    """Whether there is a file for each field, named alike but for one word, as in a.en and a.de."""
    parts = [file.path.split(".") for file in files]
    if len(files) != len(fields) or len(set(map(len, parts))) > 1:
        return False
    differing = [words for words in zip(*parts, strict=True) if len(set(words)) > 1]
    return len(differing) == 1 and all(re.fullmatch("[A-Za-z_-]+", x) for x in differing[0])


def _unequal(
    files: Sequence[DataFile], before: int, rest: Iterable[Sequence[str | None]]
) -> DataError:
    more = collections.Counter(i for row in rest for i, line in enumerate(row) if line is not None)
    found = " and ".join(f"{x.path} has {before + more[i]:,}" for i, x in enumerate(files))
    return DataError(
        f"line-aligned files need equally many lines, but {found}. Find the line that was split "
        "or lost, since every pair after it is wrong"
    )
