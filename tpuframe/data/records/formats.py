"""Tells a file's format from its name or, where that says nothing, from its first bytes."""

import re

from tpuframe.data.config import FileFormat
from tpuframe.data.records.files import DataFile
from tpuframe.data.records.tfrecord import starts_a_record
from tpuframe.errors import DataError

_VERSION_1_FORMATS: dict[str, FileFormat] = {
    "txt": "text",
    "text": "text",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "jsonl",
    "csv": "csv",
    "tsv": "tsv",
    "tab": "tsv",
    "parquet": "parquet",
    "arrayrecord": "array_record",
    "array_record": "array_record",
}
_FORMATS: dict[str, FileFormat] = _VERSION_1_FORMATS | {
    "jsonlines": "jsonl",
    "jl": "jsonl",
    "pq": "parquet",
    "arrow": "arrow",
    "feather": "arrow",
    "tfrecord": "tfrecord",
    "tfrecords": "tfrecord",
    "tfrec": "tfrecord",
}
_VERSION_1_EXTENSION = re.compile(r"\.(\w+?)(-\d+-of-\d+)?(\.(gz|gzip|zstd?))?$", re.IGNORECASE)
_SHARD = r"([-._]?(part[-._]?)?\d+(-of-\d+)?|\.a[a-z])"
_COMPRESSION = r"\.(gz|gzip|zstd?|xz|bz2|zlib|zz)"
_EXTENSION = re.compile(
    rf"\.({'|'.join(_FORMATS)}){_SHARD}?({_COMPRESSION}{_SHARD}?)?$", re.IGNORECASE
)
# As Spark, Beam and `split` name their output.
_BARE_SHARD = re.compile(
    rf"(^(part|shard)[-_][\w-]*\d|\d-of-\d+|^x(a[a-z]|\d\d+))({_COMPRESSION})?$"
)
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HEAD = 4096


def format_by_name(path: str, reader_version: int) -> FileFormat | None:
    is_version_1 = reader_version == 1
    match = (_VERSION_1_EXTENSION if is_version_1 else _EXTENSION).search(path)
    return (
        (_VERSION_1_FORMATS if is_version_1 else _FORMATS).get(match[1].lower()) if match else None
    )


def format_of(file: DataFile, reader_version: int) -> FileFormat:
    if named := format_by_name(file.path, reader_version):
        return named
    if reader_version > 1:
        return _format_by_content(file)
    # Version 1 read any other file as text. That failed for binary formats, so no old run depends
    # on it, and those can be read properly.
    named = format_by_name(file.path, 2)
    is_binary = named in ("parquet", "arrow", "tfrecord") or file.path.endswith((".xz", ".bz2"))
    return named if named and is_binary else "text"


def is_bare_shard(path: str) -> bool:
    return _BARE_SHARD.search(path.rpartition("/")[2]) is not None


def _format_by_content(file: DataFile) -> FileFormat:
    with file.open() as stream:
        head = stream.read(_HEAD)
    refuse_archive(file, head)
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if starts_a_record(head):
        return "tfrecord"
    if head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "arrow"
    # Dropping all but ASCII leaves JSON's beginning as it is, in any encoding.
    return "jsonl" if _JSON.match(head.replace(b"\0", b"").decode("ascii", "ignore")) else "text"


def refuse_archive(file: DataFile, head: bytes) -> None:
    if head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[:257]:
        raise DataError(f"{file.path} is a tar archive; unpack it, and give the folder")
