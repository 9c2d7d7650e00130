"""A file on the hub that is read in parts, and never downloaded whole."""

import io
import types
from typing import IO

import huggingface_hub
from huggingface_hub import utils

from tpuframe.errors import RunError

_BLOCK_BYTES = 1 << 16


class HubFile:
    """As much of a path as the readers of weight files use."""

    def __init__(self, url: str) -> None:
        self._url, self.name = url, url.rpartition("/")[2]
        self._size = huggingface_hub.get_hf_file_metadata(url).size or 0

    def __str__(self) -> str:
        return self._url

    def is_file(self) -> bool:
        return True

    def stat(self) -> types.SimpleNamespace:
        return types.SimpleNamespace(length=self._size)

    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BufferedReader(_Ranges(self._url, self._size), _BLOCK_BYTES)


class _Ranges(io.RawIOBase):
    """Makes one request for each read."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        start, end = self._position, min(self._position + len(buffer), self._size)
        if start >= end:
            return 0
        try:
            content = _fetch(self._url, start, end)
        except Exception as error:  # The HTTP client's errors differ between releases.
            raise RunError(f"{self._url} cannot be read now ({error}); try again.") from None
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def _fetch(url: str, start: int, end: int) -> bytes:
    headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
    with utils.get_session().stream("GET", url, headers=headers, timeout=60) as response:
        utils.hf_raise_for_status(response)
        # A mirror that serves no ranges sends the file from its beginning.
        to_skip, content = 0 if response.status_code == 206 else start, bytearray()
        for chunk in response.iter_bytes():
            content += chunk[to_skip:]
            to_skip = max(to_skip - len(chunk), 0)
            if len(content) >= end - start:
                break
    return bytes(content[: end - start])
