"""Opens a data file, and reads parts of it."""

import contextlib
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any

import fsspec.compression
import zstandard

from tpuframe import storage
from tpuframe.data.config import FileFormat
from tpuframe.errors import DataError, RunError

try:
    from lzma import LZMAError
except ImportError:  # Python can be built without it.
    LZMAError = EOFError  # type: ignore[assignment, misc]

HUB = "hf://"
#: So many first bytes tell how a file is compressed.
SIGNATURE_SIZE = 512

_CHUNK = 16 << 20
_PARALLEL_REQUESTS = 100  # As many connections as gcsfs's HTTP client keeps open.
# The first bytes of each kind of compressed file. A download's extension is often wrong.
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",  # A frame, or pzstd's index before one.
    "xz": rb"\xfd7zXZ\0",
    "bz2": rb"BZh\d(1AY&SY|\x17rE8P\x90)",
}
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": lambda: zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj(),
    "zlib": zlib.decompressobj,
}


@dataclass(frozen=True)
class DataFile:
    path: str
    size: int
    format: FileFormat
    version: str | None = None

    def read(self, start: int, stop: int) -> bytes:
        return _read_range(self, start, stop)

    def check_unchanged(self) -> None:
        if not self.path.startswith(HUB):
            self.read(0, 1)

    def changed(self) -> DataError:
        return DataError(
            f"{self.path} has been changed or replaced since the run started. Put it back as it "
            "was and run the same command, or start a new run"
        )

    def lines_before(self, offset: int) -> int:
        ranges = ((start, min(start + _CHUNK, offset)) for start in range(0, offset, _CHUNK))
        return sum(self.read(*span).count(b"\n") for span in ranges)

    @contextlib.contextmanager
    def open(self, block_size: int | None = None) -> Iterator[IO[bytes]]:
        """The content, decompressed if its first bytes say so. Remote files come in blocks."""
        with reading(self.path), filesystem(self.path).open(self.path, "rb", block_size) as raw:
            compression = compression_of(raw.read(SIGNATURE_SIZE))
            raw.seek(0)
            if compression is None:
                yield raw
                return
            try:
                if compression in _DECOMPRESSORS:
                    yield io.BufferedReader(_Frames(raw, _DECOMPRESSORS[compression]))
                else:
                    yield fsspec.compression.compr[compression](raw, mode="rb")
            except (EOFError, OSError, zlib.error, LZMAError, zstandard.ZstdError) as error:
                if getattr(error, "errno", None) or _is_from_the_hub(error):
                    raise  # The disk or the network has failed, not the file.
                raise DataError(
                    f"{self.path} is corrupt or cut short ({error}); copy it again"
                ) from error


def compression_of(head: bytes) -> str | None:
    named = (name for name, magic in _COMPRESSIONS.items() if re.match(magic, head))
    return next(named, "zlib" if _is_zlib(head[:SIGNATURE_SIZE]) else None)


def _is_zlib(head: bytes) -> bool:
    """Its header is only two bytes, with which a text such as "x^2" or a TFRecord may start too."""
    if not (re.match(rb"x[\x01^\x9c\xda]", head) and re.search(rb"[\0-\x08]", head)):
        return False
    try:
        return bool(zlib.decompressobj().decompress(head))
    except zlib.error:
        return False


class _Frames(io.RawIOBase):
    """Decompresses one frame after another.

    fsspec has no zlib reader, and its zstd reader takes a file cut short for a whole one. pyarrow's
    refuses `zstd --long`.
    """

    def __init__(self, compressed: IO[bytes], decompressor: Callable[[], Any]) -> None:
        self._compressed, self._decompressor = compressed, decompressor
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
                    raise EOFError("it ends in the middle of a compressed frame")
                return 0
            if self._frame is None:
                self._frame = self._decompressor()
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
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(f"cannot read {path}: {error.strerror or 'it is missing'}") from error
    except Exception as error:
        if not (path.startswith(HUB) and _is_from_the_hub(error)):
            raise
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            raise DataError(f"the hub refuses {path}; set HF_TOKEN to one with access") from error
        raise RunError(f"the hub failed to give {path} ({error}); try again") from error


def _is_from_the_hub(error: Exception) -> bool:
    return type(error).__module__.startswith(("huggingface_hub", "httpx", "httpcore"))


def filesystem(path: str) -> Any:
    return fsspec.filesystem("hf") if path.startswith(HUB) else storage.filesystem(path)


def version_of(facts: os.stat_result | Mapping[str, Any]) -> str | None:
    """What changes when a file is written again, from its `stat` or its fsspec details."""
    if isinstance(facts, Mapping):
        return facts.get("generation") and str(facts["generation"])
    return f"{facts.st_size}/{facts.st_mtime_ns}"


def stat_file(path: str, file_format: FileFormat = "text") -> DataFile:
    with reading(path):
        facts = filesystem(path).info(path) if "://" in path else os.stat(path)
    size = facts["size"] if isinstance(facts, Mapping) else facts.st_size
    return DataFile(path, size, file_format, version_of(facts))


def read_ranges(ranges: Sequence[tuple[DataFile, int, int]]) -> list[bytes]:
    """The bytes from each start to each stop, or to the file's end, and nothing around them.

    Requests to Cloud Storage go out together. A file that has been written again is an error.
    """
    if len(ranges) > 1 and all(storage.is_remote(file.path) for file, _, _ in ranges):
        cloud = storage.cloud()  # fsspec would make another client for each thread that asks.
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
            return list(threads.map(lambda span: _download(cloud, *span), ranges))
    return [_read_range(*span) for span in ranges]


def _download(cloud: Any, file: DataFile, start: int, stop: int) -> bytes:
    stop = min(stop, file.size)
    if start >= stop:
        return b""
    # Asking for the object's generation makes the request fail if the object has been replaced.
    # Only the newest gcsfs passes a generation through `cat_file`, so the URL carries it.
    url = cloud.url(file.path) + (f"&generation={file.version}" if file.version else "")
    try:
        return cloud.call("GET", url, headers={"Range": f"bytes={start}-{stop - 1}"})[1]
    except FileNotFoundError:
        raise file.changed() from None


def _read_range(file: DataFile, start: int, stop: int) -> bytes:
    if storage.is_remote(file.path):
        return _download(storage.cloud(), file, start, stop)
    with reading(file.path), open(file.path, "rb", buffering=0) as stream:
        content = os.pread(stream.fileno(), stop - start, start)
        if file.version not in (None, version_of(os.fstat(stream.fileno()))):
            raise file.changed()
    return content
