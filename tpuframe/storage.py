"""Paths that are either local or on Cloud Storage."""

import os
import uuid

from etils import epath

from tpuframe.errors import UserError


def is_remote(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


def to_path(path: str | os.PathLike[str]) -> epath.Path:
    """A `gs://` path as it is, or a local one made absolute."""
    text = os.fspath(path)
    if is_remote(text):
        return epath.Path(text)
    if "://" in text:
        raise UserError(f"{text}: only local and gs:// paths are supported; copy it to either.")
    return epath.Path(os.path.abspath(os.path.expanduser(text)))


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replaces a file so that a reader, or a crash, finds the old content or the new."""
    target = to_path(path)
    data = content.encode() if isinstance(content, str) else content
    if is_remote(target):
        target.write_bytes(data)  # An object appears only once its upload is complete.
        return
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
