"""Finds data files, local or on Cloud Storage, and opens them."""

import contextlib
import glob
import io
import logging
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import fsspec.compression
import zstandard

from tpuframe import storage
from tpuframe.data.config import FileFormat
from tpuframe.errors import DataError, suggestion

try:
    from lzma import LZMAError
except ImportError:  # Python can be built without it.
    LZMAError = EOFError  # type: ignore[assignment, misc]

logger = logging.getLogger(__name__)

_FORMATS: dict[str, FileFormat] = {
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
_EXTENSION = re.compile(r"\.(\w+?)(-\d+-of-\d+)?(\.(gz|gzip|zstd?|xz|bz2))?$", re.IGNORECASE)
_CHUNK = 16 << 20
# fsspec goes by the extension, which a download often loses or outlives.
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",  # A frame, or pzstd's index before one.
    "xz": rb"\xfd7zXZ\0",
    "bz2": rb"BZh\d(1AY&SY|\x17rE8P\x90)",
}


@dataclass(frozen=True)
class DataFile:
    path: str
    size: int
    format: FileFormat

    def lines_before(self, offset: int) -> int:
        ranges = ((start, min(start + _CHUNK, offset)) for start in range(0, offset, _CHUNK))
        return sum(read_ranges(self.path, [span])[0].count(b"\n") for span in ranges)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The content, decompressed if its first bytes say so."""
        with _reading(self.path), storage.filesystem(self.path).open(self.path, "rb") as raw:
            compression = compression_of(raw.read(10))
            raw.seek(0)
            if compression is None:
                yield raw
                return
            try:
                if compression == "zstd":
                    yield io.BufferedReader(_ZstdFrames(raw))
                else:
                    yield fsspec.compression.compr[compression](raw, mode="rb")
            except (EOFError, OSError, zlib.error, LZMAError, zstandard.ZstdError) as error:
                if getattr(error, "errno", None):
                    raise  # The disk or the network has failed, not the file.
                raise DataError(
                    f"{self.path} is corrupt or cut short ({error}); copy it again"
                ) from error


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, head)), None)


class _ZstdFrames(io.RawIOBase):
    """fsspec's zstd reader takes a file cut short for a whole one; pyarrow's refuses `--long`."""

    def __init__(self, compressed: IO[bytes]) -> None:
        self._compressed = compressed
        self._frame: Any = None
        self._unread = b""
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            # Small reads bound what one call can expand to.
            data, self._unread = self._unread or self._compressed.read(4096), b""
            if not data:
                if self._frame is not None:
                    raise EOFError("it ends in the middle of a zstd frame")
                return 0
            if self._frame is None:
                self._frame = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
            self._ready = memoryview(self._frame.decompress(data))
            if self._frame.eof:
                self._unread, self._frame = self._frame.unused_data, None
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    """Reports a file that cannot be read as bad input, by name."""
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(f"cannot read {path}: {error.strerror or 'it is missing'}") from error


def read_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """The bytes from each start to each stop, or to the file's end, and nothing around them."""
    with _reading(path):
        if storage.is_remote(path):
            starts, stops = map(list, zip(*ranges, strict=True))
            return storage.cloud().cat_ranges([path] * len(ranges), starts, stops, on_error="raise")
        with open(path, "rb", buffering=0) as file:
            return [os.pread(file.fileno(), stop - start, start) for start, stop in ranges]


def find_files(patterns: Sequence[str], file_format: FileFormat | None) -> list[DataFile]:
    """The files that paths, folders and globs stand for, in an order that every host shares."""
    sizes: dict[str, int] = {}
    for pattern in patterns:
        sizes |= sorted(_expand(pattern, any_extension=file_format is not None).items())
    return [DataFile(p, size, file_format or _format_of(p) or "text") for p, size in sizes.items()]


def _expand(pattern: str, *, any_extension: bool) -> dict[str, int]:
    path = storage.to_path(pattern)
    if path.is_dir():
        found = {
            name: size
            for name, size in _matches(f"{glob.escape(str(path))}/**").items()
            if not re.search("/[._]", name.removeprefix(str(path)))
            and (any_extension or _format_of(name))
        }
        if not found:
            raise DataError(
                f"the folder {pattern} holds no data file (.txt, .jsonl, .csv, .tsv, .parquet or "
                ".array_record). For other extensions, set data.format"
            )
        # Reading these beside the others would change the data of runs that began without them.
        archives = {n for n in found if not any_extension and n.lower().endswith((".xz", ".bz2"))}
        if archives and len(archives) < len(found):
            logger.warning(
                "%s: leaving out its .xz and .bz2 files, such as %s; list them to read them too",
                pattern,
                min(archives),
            )
            return {name: size for name, size in found.items() if name not in archives}
        return found
    if path.exists():
        if not storage.is_remote(path) and not os.path.isfile(path):
            raise DataError(f"{pattern} is a pipe or a device; save its content to a file")
        return {str(path): path.stat().length}
    if found := _matches(str(path)):
        return found
    nearby = storage.names_in(path.parent)
    raise DataError(f"no file matches {path}.{suggestion(path.name, nearby)}")


def _matches(pattern: str) -> dict[str, int]:
    if storage.is_remote(pattern):
        found = storage.cloud().glob(pattern, detail=True).items()
        files = ((name, facts) for name, facts in found if facts["type"] == "file")
        return {f"gs://{name}": facts["size"] for name, facts in files if not name.endswith("/")}
    # Unlike fsspec's, this follows links to folders, and `*` passes over hidden files.
    names = glob.glob(pattern, recursive=True)
    return {name: os.path.getsize(name) for name in names if os.path.isfile(name)}


def _format_of(path: str) -> FileFormat | None:
    match = _EXTENSION.search(path)
    return _FORMATS.get(match[1].lower()) if match else None
