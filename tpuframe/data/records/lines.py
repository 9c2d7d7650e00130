"""Decodes a file into lines, whatever its encoding and line ends."""

import codecs
import contextlib
import io
import logging
import re
from collections.abc import Iterator
from typing import IO

from tpuframe.charsets import MARKED_CHARSETS, detect_charset
from tpuframe.data.records.files import DataFile
from tpuframe.data.records.record import MAX_RECORD_SIZE, TOO_LONG, BadRecord, has_surrogates
from tpuframe.errors import DataError

logger = logging.getLogger(__name__)

# The first bytes of files that are often passed as text by mistake, and what to do about each.
_OTHER_KINDS = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "an Office document; save it as CSV or text",
    rb"%PDF-": "a PDF; extract its text",
    rb"PAR1\x15": "Parquet; name it .parquet or set data.format=parquet",
    rb"ARROW1\0|\xff\xff\xff\xff": "Arrow; name it .arrow or set data.format=arrow",
    rb"(?s).{4}\0{4}[^\0]{2}..\n": "TFRecord; name it .tfrecord or set data.format=tfrecord",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
}
#: So many of a file's first bytes decide how its lines end.
HEAD_SIZE = 16 << 10
_SAMPLE_SIZE = 1 << 18
_CONTROL_BYTES = re.compile(rb"[\0-\x08\x0e-\x19]")
# Western words have few accents in a row, so this is another script read as Windows-1252.
_RUN_OF_ACCENTS = re.compile(rb"[\xc0-\xff]{4,}")
_MARK_BAD_BYTES = "tpuframe.mark"
# No decoder produces a lone surrogate, so one marks the line that had undecodable bytes.
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udc80", error.end))  # type: ignore[attr-defined]


def detect_encoding(file: DataFile, given: str | None, *, search: int = 64 << 20) -> str:
    """The codec for a file: that of its byte-order mark, else `given`, else the detected one.

    ASCII says nothing about the encoding, so up to `search` bytes of it are passed over.
    """
    head, sample = _read_sample(file, 0 if given else search)
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8"
    charset = detect_charset(sample)
    if given and charset not in MARKED_CHARSETS:
        return codecs.lookup(given).name
    for signature, kind in _OTHER_KINDS.items():
        if re.match(signature, head):
            raise DataError(f"{file.path} is not a text file. It is {kind}")
    if charset and charset != "cp1252":
        _refuse_binary(file, sample.decode(charset).count("\0"), len(sample))
        return codecs.lookup(charset).name
    return _check_not_unicode(file, sample)


def _read_sample(file: DataFile, search: int) -> tuple[bytes, bytes]:
    """The start of a file, and its first stretch within `search` bytes that is not all ASCII."""
    with file.open(None if search else 2 * _SAMPLE_SIZE) as stream:
        head = sample = stream.read(_SAMPLE_SIZE)
        for _ in range(search // _SAMPLE_SIZE - 1):
            if sample and sample.isascii() and b"\0" not in sample:
                sample = stream.read(_SAMPLE_SIZE)
        sample += stream.read(_SAMPLE_SIZE)
        # Stop at a line end, not inside a character, and on a whole unit of UTF-16.
        if stream.read(1) and (end := sample.rfind(b"\n")) > _SAMPLE_SIZE:
            sample = sample[: end - end % 2]
    return head, sample


def _check_not_unicode(file: DataFile, sample: bytes) -> str:
    """Windows-1252 decodes nearly any bytes, so it must not hide what is really an error."""
    _refuse_binary(file, len(_CONTROL_BYTES.findall(sample)), len(sample))
    as_utf8 = sample.decode("utf-8", "ignore")
    bad_bytes = len(sample) - len(as_utf8.encode())
    if bad_bytes <= 4 * (len(as_utf8) - len(as_utf8.encode("ascii", "ignore"))):
        return "utf-8"  # It has some bad records, whose lines `check_line` will name.
    if 4 * sum(map(len, _RUN_OF_ACCENTS.findall(sample))) > bad_bytes:
        raise DataError(
            f"{file.path} is not UTF-8, and does not look like Windows-1252 either. Name its "
            "encoding with data.encoding (such as cp1251 or shift_jis), or save it as UTF-8"
        )
    logger.warning("%s is not UTF-8; reading it as Windows-1252 (see data.encoding)", file.path)
    return "cp1252"


def _refuse_binary(file: DataFile, control_characters: int, size: int) -> None:
    if control_characters > size // 50 + 1:
        raise DataError(f"{file.path} is binary, not text. Check data.format and data.encoding")


def decode_lines(
    stream: IO[bytes], encoding: str, newline: str | None = None, longest: int | None = None
) -> Iterator[str]:
    """The lines of a stream. `newline` says where they end, as it does for `open`.

    A line that is over `longest` or has undecodable bytes is still yielded, so that its reader can
    give its number when `check_line` refuses it.
    """
    longest, ends = longest or MAX_RECORD_SIZE, ("\n", "\r") if newline == "" else "\n"
    with io.TextIOWrapper(stream, encoding, _MARK_BAD_BYTES, newline) as text:  # type: ignore[type-var]
        while line := text.readline(longest + 1):
            # Files that were joined have a byte-order mark at each seam.
            yield line.lstrip("\ufeff") if len(line) <= longest else line
            while line and not line.endswith(ends):
                line = text.readline(longest)


@contextlib.contextmanager
def open_text_lines(file: DataFile, encoding: str) -> Iterator[Iterator[str]]:
    """The lines of a plain text file. Each ends in "\\n", except perhaps the last."""
    with file.open(HEAD_SIZE) as stream:
        uses_cr = ends_lines_with_cr(stream.read(HEAD_SIZE).decode(encoding, "replace"))
    with file.open() as stream:
        yield decode_lines(stream, encoding) if uses_cr else text_lines(stream, encoding)


def text_lines(stream: IO[bytes], encoding: str) -> Iterator[str]:
    """The lines of plain text, as `wc -l` counts them: a CR that no LF follows is text."""
    for line in decode_lines(stream, encoding, "\n"):
        # Text that was converted for Windows twice has two CRs before each LF.
        yield line.rstrip("\r\n") + "\n" if line.endswith(("\r\n", "\r")) else line


def ends_lines_with_cr(head: str) -> bool:
    """Whether a file that starts like this has the line ends of classic Mac OS."""
    return len(re.findall("\r(?![\r\n])", head)) > head.count("\n")


def check_line(line: str, encoding: str, longest: int | None = None) -> None:
    if len(line) > (longest or MAX_RECORD_SIZE):
        raise BadRecord(TOO_LONG)
    if has_surrogates(line):
        raise BadRecord(
            f"it has bytes that are not {encoding}. If the whole file is in another encoding, "
            "name that with data.encoding"
        )
