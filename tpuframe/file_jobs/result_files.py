"""A job's output file, which survives a kill at any moment and is never another's file.

Beside `OUT` lies `.OUT.job`, with the job's settings and checksums of what it has written. Local
JSON lines grow in place. Parquet and `gs://` cannot, so they gather in `OUT.parts` until the end.
"""

import abc
import base64
import contextlib
import fcntl
import fnmatch
import json
import math
import os
import pathlib
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from tpuframe.errors import UserError
from tpuframe.storage import filesystem, is_remote, names_in, to_path, write_atomically

Row = Mapping[str, Any]
AsText = Callable[[Row], str]
"""Gives a row as whole lines."""

_VERSION = 1
_BLOCK = 1 << 20
_DRAFT = ".joined.tmp"
_OTHER_FORMATS = (".csv", ".tsv", ".arrow", ".npy", ".npz", ".gz", ".zst", ".xz", ".bz2", ".zip")
_PART = re.compile(r"(\d{12})-(\d{12})-([0-9a-f]{8})\.\w+")
_START_AGAIN = "choose another --out, or remove it to start again."


class Position(NamedTuple):
    """How many records have results, and a checksum of those records."""

    records: int = 0
    checksum: int = 0


class _Mark(NamedTuple):
    """A position, and the size and checksum of the output up to it."""

    records: int = 0
    checksum: int = 0
    size: int = 0
    output_checksum: int = 0


def json_line(row: Row) -> str:
    try:
        line = json.dumps(row, ensure_ascii=False, allow_nan=False, default=_plain)
    except ValueError:
        line = json.dumps(_finite(row), ensure_ascii=False, default=_plain)
    # Some readers split lines at the first three, and UTF-8 cannot carry a lone surrogate.
    return re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda c: f"\\u{ord(c[0]):04x}", line)


def is_parquet(out: str) -> bool:
    return out.lower().endswith(".parquet")


def check_unused(out: str, source: str | None = None, *, also: str = "") -> None:
    """Refuses at once what no job could write to, whatever its settings.

    `also` tells of a further format that the command writes.
    """
    path = to_path(out)
    if path.suffix.lower() in _OTHER_FORMATS:
        remedy = f"use .jsonl or .parquet{also}"
        raise UserError(f"--out {out}: results are JSON lines or Parquet; {remedy}.")
    if out.endswith("/") or path.is_dir():
        raise UserError(f"--out {out} is a folder; name a file, such as results.jsonl.")
    if source and "://" not in source.removeprefix("gs://"):
        read, own = str(to_path(source)), pathlib.PurePath(str(path))
        is_deep = "**" in read and fnmatch.fnmatchcase(str(path), read.replace("**/", "*"))
        if is_deep or any(x.match(read) for x in (own, *own.parents)):
            raise UserError(f"--out {out} would be read as part of {source}; write it elsewhere.")
    if path.exists() and not _notes_path(path).exists():
        raise UserError(f"{out} exists, and is not a job's output; choose another --out.")


def noted_settings(out: str) -> dict[str, Any]:
    """The settings with which a job began to write `out`. Empty if none did."""
    with contextlib.suppress(
        FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError
    ):
        if to_path(out).exists() or names_in(to_path(f"{out}.parts")):
            return dict(json.loads(_notes_path(to_path(out)).read_bytes())["settings"])
    return {}


@contextlib.contextmanager
def open_results(out: str, settings: Row, as_text: AsText | None = None) -> Iterator["ResultFile"]:
    """The file holds Parquet if its name says so, and otherwise `as_text` of each row, or JSON."""
    check_unused(out)
    path = to_path(out)
    with contextlib.ExitStack() as stack:
        if not is_remote(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_locked(path, out))
        if is_parquet(out):
            yield _ParquetParts(out, settings)
        else:
            yield (_Parts if is_remote(path) else _Appended)(out, settings, as_text)


def remove_results(out: str) -> None:
    """Removes a job's complete output and its notes. Any other file of that name stays."""
    path = to_path(out)
    if _notes_path(path).exists():
        path.unlink(missing_ok=True)
        _notes_path(path).unlink()


class ResultFile(abc.ABC):
    position: Position
    """Where an earlier run got to."""

    def __init__(self, out: str, settings: Row, as_text: AsText | None = None) -> None:
        self._out, self._path, self._settings = out, to_path(out), settings
        self._files = filesystem(self._path)
        self._as_text = as_text or (lambda row: json_line(row) + "\n")

    @abc.abstractmethod
    def add(self, rows: Sequence[Row], position: Position) -> None:
        """Stores the results up to `position` for good."""

    @abc.abstractmethod
    def complete(self) -> None: ...

    def _encode(self, rows: Sequence[Row]) -> bytes:
        return "".join(map(self._as_text, rows)).encode()

    def _earlier_marks(self, holder: str) -> list[_Mark]:
        """Those of the job that wrote `holder`, which must have had the same settings."""
        try:
            notes = json.loads(_notes_path(self._path).read_bytes())
            version, before = notes["version"], dict(notes["settings"])
            marks = [_Mark(*mark) for mark in notes["marks"]]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise UserError(f"{holder} is not a job's output; choose another --out.") from None
        if version != _VERSION:
            raise UserError(f"{holder} was written by a newer tpuframe; upgrade to go on with it.")
        changes = [
            f"{key} was {before.get(key)!r} and is {self._settings.get(key)!r}"
            for key in {**before, **self._settings}
            if before.get(key) != self._settings.get(key)
        ]
        if changes:
            found = "; ".join(changes)
            raise UserError(f"{holder} holds results of other settings ({found}); {_START_AGAIN}")
        return marks

    def _note(self, *marks: _Mark) -> None:
        notes = {"version": _VERSION, "settings": self._settings, "marks": marks}
        write_atomically(_notes_path(self._path), json.dumps(notes))

    def _holds(self, mark: _Mark) -> bool:
        """Whether the output starts with what it held at `mark`."""
        with self._files.open(str(self._path), "rb") as file:
            return _checksum(file, mark.size) == mark.output_checksum

    def _size(self) -> int:
        return self._files.size(str(self._path)) if self._path.exists() else 0

    def _changed(self) -> UserError:
        return UserError(f"{self._out} has changed since the job wrote it; {_START_AGAIN}")


class _Appended(ResultFile):
    """Each chunk is noted and then appended. No byte is ever taken back."""

    def __init__(self, out: str, settings: Row, as_text: AsText | None = None) -> None:
        super().__init__(out, settings, as_text)
        self._mark = _Mark()
        if size := self._size():
            marks = [_Mark(), *self._earlier_marks(out)]
            self._mark = [mark for mark in marks if mark.size <= size][-1]
            if size > marks[-1].size or not self._holds(self._mark):
                raise self._changed()
        else:
            self._note()
        self.position = Position(*self._mark[:2])

    def add(self, rows: Sequence[Row], position: Position) -> None:
        data, last = self._encode(rows), self._mark
        self._mark = _Mark(*position, last.size + len(data), zlib.crc32(data, last.output_checksum))
        with open(self._path, "a+b") as file:
            file.seek(last.size)
            written = file.read(len(data))  # The start of a chunk that was cut off.
            if not data.startswith(written) or os.fstat(file.fileno()).st_size < last.size:
                raise self._changed()
            if len(written) < len(data):
                self._note(last, self._mark)
                file.write(data[len(written) :])
                file.flush()
                os.fsync(file.fileno())

    def complete(self) -> None:
        if self._size() != self._mark.size:
            raise self._changed()
        open(self._path, "ab").close()


class _Parts(ResultFile):
    """Each chunk is a whole file, whose name says which records it covers."""

    def __init__(self, out: str, settings: Row, as_text: AsText | None = None) -> None:
        super().__init__(out, settings, as_text)
        self._folder = self._path.with_name(f"{self._path.name}.parts")
        self._is_joined, self._parts, self.position = self._path.exists(), [], Position()
        names = sorted(name for name in names_in(self._folder) if not name.startswith("."))
        if self._is_joined:
            mark = max(self._earlier_marks(out), default=None)
            if mark is None or self._size() != mark.size or not self._holds(mark):
                raise self._changed()
            self.position = Position(*mark[:2])
        elif names:
            self._earlier_marks(f"{out}.parts")
        else:
            self._note()
        for part in filter(None, map(_PART.fullmatch, () if self._is_joined else names)):
            if int(part[1]) == self.position.records:
                self.position = Position(int(part[2]), int(part[3], 16))
                self._parts.append(self._folder / part[0])

    def add(self, rows: Sequence[Row], position: Position) -> None:
        if self._is_joined:
            raise UserError(f"{self._out} is complete, but the input has grown; {_START_AGAIN}")
        name = f"{self.position.records:012d}-{position.records:012d}-{position.checksum:08x}"
        part = self._folder / f"{name}{self._path.suffix or '.jsonl'}"
        if not is_remote(part):
            self._folder.mkdir(exist_ok=True)
        write_atomically(part, self._encode(rows))
        self._parts.append(part)
        self.position = position

    def complete(self) -> None:
        if not self._is_joined:
            if self._path.exists():
                raise UserError(f"{self._out} has appeared meanwhile; move it, and run this again.")
            self._write_whole()
        own = [n for n in names_in(self._folder) if _PART.match(n.removeprefix("."))]
        if own:
            self._files.rm([str(self._folder / name) for name in own])
        if not is_remote(self._folder):
            with contextlib.suppress(OSError):
                os.rmdir(self._folder)

    def _write_whole(self) -> None:
        """The file appears whole, and only once the notes say that it is this job's."""
        with tempfile.TemporaryDirectory() as scratch:
            remote = is_remote(self._path)
            draft = os.path.join(scratch if remote else self._folder, _DRAFT)
            os.makedirs(os.path.dirname(draft), exist_ok=True)
            with open(draft, "w+b") as file:
                self._join(file)
                file.flush()
                size = file.tell()
                file.seek(0)
                os.fsync(file.fileno())
                self._note(_Mark(*self.position, size, _checksum(file, size)))
            (self._files.put_file if remote else os.replace)(draft, str(self._path))

    def _join(self, into: IO[bytes]) -> None:
        for part in self._parts:
            with self._files.open(str(part), "rb") as file:
                shutil.copyfileobj(file, into)


class _ParquetParts(_Parts):
    """A column's type may widen from part to part, as when its first values are all null."""

    def __init__(self, out: str, settings: Row) -> None:
        from tpuframe.file_jobs.parquet import Columns

        super().__init__(out, settings)
        self._columns = Columns(out, self._contents)
        for content in self._contents():
            self._columns.include(content)

    def _encode(self, rows: Sequence[Row]) -> bytes:
        return self._columns.encode(rows)

    def _join(self, into: IO[bytes]) -> None:
        self._columns.join(into)

    def _contents(self) -> Iterator[bytes]:
        return (self._files.cat_file(str(part)) for part in self._parts)


def _checksum(file: IO[bytes], size: int) -> int:
    checksum = 0
    while size and (block := file.read(min(size, _BLOCK))):
        checksum, size = zlib.crc32(block, checksum), size - len(block)
    return checksum


@contextlib.contextmanager
def _locked(path: Any, out: str) -> Iterator[None]:
    lock = path.with_name(f".{path.name}.lock")
    with open(lock, "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another job is writing {out}; wait for it, or stop it.") from None
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def _notes_path(path: Any) -> Any:
    return path.with_name(f".{path.name}.job")


def _plain(value: Any) -> Any:
    """What JSON has no type for: arrays, bytes, dates and decimals."""
    if isinstance(value, np.ndarray | np.generic):
        return _finite(value.tolist())
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(x) for x in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
