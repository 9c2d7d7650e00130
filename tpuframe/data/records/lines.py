"""Decodes a file into lines, whatever its encoding and line ends."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from typing import IO

from tpuframe.data.records.files import DataFile
from tpuframe.data.records.record import MAX_RECORD_SIZE, TOO_LONG, BadRecord, has_surrogates
from tpuframe.errors import DataError

logger = logging.getLogger(__name__)

_MARKED = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_OTHER_KINDS = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "an Office document; save it as CSV or text",
    rb"%PDF-": "a PDF; extract its text",
    rb"PAR1\x15": "Parquet; name it .parquet or set data.format=parquet",
    rb"ARROW1\0|\xff\xff\xff\xff": "Arrow; name it .arrow or set data.format=arrow",
    rb"(?s).{4}\0{4}[^\0]{2}..\n": "TFRecord; name it .tfrecord or set data.format=tfrecord",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
}
_SAMPLE_SIZE = 1 << 18
_MARK_BAD_BYTES = "tpuframe.mark"
# No decoder produces a lone surrogate, so one marks the line that had undecodable bytes.
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udc80", error.end))  # type: ignore[attr-defined]


def detect_encoding(file: DataFile, given: str | None, *, search: int = 64 << 20) -> str:
    """A byte-order mark decides, then `given`, then the first text in `search` bytes not ASCII.

    charset_normalizer cannot do this: it reads some Windows-1252 as UTF-16, refuses ordinary
    Finnish and Portuguese, and gives up on UTF-8 with one bad record.
    """
    with file.open(None if search else 2 * _SAMPLE_SIZE) as stream:
        sample = stream.read(_SAMPLE_SIZE)
        for encoding in _MARKED:
            if sample.startswith("\ufeff".encode(encoding)):
                return encoding
        if given:
            return codecs.lookup(given).name
        for signature, kind in _OTHER_KINDS.items():
            if re.match(signature, sample):
                raise DataError(f"{file.path} is not a text file. It is {kind}")
        if sample.count(0) > len(sample) // 50 + 1:
            return _wide_encoding(file, sample)
        for _ in range(search // _SAMPLE_SIZE - 1):
            if sample and sample.isascii():
                sample = stream.read(_SAMPLE_SIZE)
        sample += stream.read(_SAMPLE_SIZE)
        is_whole = not stream.read(1)
    return _narrow_encoding(file, sample, is_whole)


def _binary(file: DataFile) -> DataError:
    return DataError(f"{file.path} is binary, not text. Check data.format and data.encoding")


def _wide_encoding(file: DataFile, sample: bytes) -> str:
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if min(even, odd) * 10 > max(even, odd):
        raise _binary(file)
    return "utf-16-be" if even > odd else "utf-16-le"


def _narrow_encoding(file: DataFile, sample: bytes, is_whole: bool) -> str:
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample, is_whole)
    invalid = len(re.findall("[\udc80-\udcff]", text))
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    # Legacy text is valid UTF-8 only by rare chance, so such a file is UTF-8 with bad records.
    if valid * 4 >= invalid:
        return "utf-8"
    if len(re.findall(rb"[\0-\x08\x0e-\x19]", sample)) > len(sample) // 50 + 1:
        raise _binary(file)
    foreign = re.findall(rb"[\xc0-\xff]{4,}", sample)  # Western words have few accents in a row.
    if sum(map(len, foreign)) * 4 > invalid:
        raise DataError(
            f"{file.path} is not UTF-8, and does not look like Windows-1252 either. Name its "
            "encoding with data.encoding (such as cp1251 or shift_jis), or save it as UTF-8"
        )
    logger.warning("%s is not UTF-8; reading it as Windows-1252 (see data.encoding)", file.path)
    return "cp1252"


def decode_lines(stream: IO[bytes], encoding: str) -> Iterator[str]:
    """Lines that end in a plain newline, still to be passed through `check_line`."""
    with io.TextIOWrapper(stream, encoding, _MARK_BAD_BYTES) as text:  # type: ignore[type-var]
        while line := text.readline(MAX_RECORD_SIZE + 1):
            # Files that were joined have a byte-order mark at each seam.
            yield line.lstrip("\ufeff") if len(line) <= MAX_RECORD_SIZE else line
            while line and not line.endswith("\n"):
                line = text.readline(MAX_RECORD_SIZE)


def check_line(line: str, encoding: str) -> None:
    if len(line) > MAX_RECORD_SIZE:
        raise BadRecord(TOO_LONG)
    if has_surrogates(line):
        raise BadRecord(
            f"it has bytes that are not {encoding}. If the whole file is in another encoding, "
            "name that with data.encoding"
        )
