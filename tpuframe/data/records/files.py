"""Finds data files, local or on Cloud Storage, and opens them."""

import contextlib
import glob
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import zstandard

from tpuframe import storage
from tpuframe.data.config import FileFormat
from tpuframe.errors import DataError, suggestion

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
_EXTENSION = re.compile(r"\.(\w+?)(-\d+-of-\d+)?(\.gz|\.gzip|\.zst|\.zstd)?$", re.IGNORECASE)
_CHUNK = 16 << 20
_GZIP = b"\x1f\x8b"
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # A frame, or pzstd's index before one.
COMPRESSED = (_GZIP, *_ZSTD)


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
        """The content, decompressed if its first bytes say gzip or zstd."""
        with reading(self.path), contextlib.ExitStack() as stack:
            stream: Any = stack.enter_context(storage.to_path(self.path).open("rb"))
            magic = stream.read(4)
            stream.seek(0)
            if magic.startswith(_GZIP):
                stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
            elif magic in _ZSTD:
                stream = io.BufferedReader(_ZstdFrames(stream))
            yield stream


class _ZstdFrames(io.RawIOBase):
    """Decompresses zstd. The library's own reader takes a file cut short for a complete one."""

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
def reading(path: str) -> Iterator[None]:
    """Reports a file that cannot be read as bad input, by name."""
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, zstandard.ZstdError) as error:
        raise DataError(f"{path} is corrupt or cut short ({error}); copy it again") from error
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(f"cannot read {path}: {error.strerror or 'it is missing'}") from error


def read_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """The bytes from each start to each stop, or to the file's end, and nothing around them."""
    with reading(path):
        if storage.is_remote(path):
            starts, stops = map(list, zip(*ranges, strict=True))
            return _cloud().cat_ranges([path] * len(ranges), starts, stops, on_error="raise")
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
        return found
    if path.exists():
        if not storage.is_remote(path) and not os.path.isfile(path):
            raise DataError(f"{pattern} is a pipe or a device; save its content to a file")
        return {str(path): path.stat().length}
    if found := _matches(str(path)):
        return found
    nearby = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
    raise DataError(f"no file matches {path}.{suggestion(path.name, nearby)}")


def _matches(pattern: str) -> dict[str, int]:
    if storage.is_remote(pattern):
        found = _cloud().glob(pattern, detail=True).items()
        files = ((name, facts) for name, facts in found if facts["type"] == "file")
        return {f"gs://{name}": facts["size"] for name, facts in files if not name.endswith("/")}
    names = glob.glob(pattern, recursive=True)
    return {name: os.path.getsize(name) for name in names if os.path.isfile(name)}


def _format_of(path: str) -> FileFormat | None:
    match = _EXTENSION.search(path)
    return _FORMATS.get(match[1].lower()) if match else None


def _cloud() -> Any:
    """The file system behind `storage`'s gs:// paths, for listings with sizes and ranged reads."""
    import fsspec

    return fsspec.filesystem("gcs")
