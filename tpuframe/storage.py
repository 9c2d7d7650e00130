"""Paths that are either local or on Cloud Storage."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from typing import Any

from etils import epath

from tpuframe.errors import RunError, UserError

# Where TensorFlow is installed, etils would use its client, which has other errors and credentials.
# etils reads this variable once, at the first use of any path, so it is set on import.
os.environ["EPATH_USE_TF"] = "0"

# The packages whose errors mean that Cloud Storage has failed. They do not raise `OSError`.
_CLIENT_PACKAGES = ("gcsfs.", "aiohttp.", "google.auth.", "google.api_core.")


def is_remote(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


def to_path(path: str | os.PathLike[str]) -> epath.Path:
    """A `gs://` path as it is, or a local one made absolute."""
    text = os.fspath(path)
    if is_remote(text):
        _configure_clients()
        return epath.Path(text)
    if "://" in text:
        raise UserError(f"{text}: only local and gs:// paths are supported; copy it to either.")
    return epath.Path(os.path.abspath(os.path.expanduser(text)))


def cloud() -> Any:
    """The file system behind `gs://` paths, for listings with details and for ranged reads."""
    import fsspec

    _configure_clients()
    return fsspec.filesystem("gcs")


def filesystem(path: str | os.PathLike[str]) -> Any:
    """The fsspec file system that holds a path from `to_path`."""
    import fsspec

    return cloud() if is_remote(path) else fsspec.filesystem("file")


def names_in(folder: epath.Path) -> list[str]:
    """The entries of a folder; none if it does not exist, as an empty one on `gs://` does not."""
    try:
        return [entry.name for entry in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replaces a file so that a reader, or a crash, finds the old content or the new."""
    target = to_path(path)
    data = content.encode() if isinstance(content, str) else content
    if is_remote(target):
        cloud().pipe_file(str(target), data)  # An object appears only once it is complete.
        return
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
    finally:
        draft.unlink(missing_ok=True)


def copy_files(source: epath.Path, target: epath.Path) -> None:
    """Copies a file, or a folder with all that it holds, within one disk or within `gs://`."""
    if is_remote(source):
        # One by one, since a recursive copy passes over the objects that it could not copy.
        for name in cloud().find(str(source)):
            cloud().cp_file(name, str(target / os.path.relpath(f"gs://{name}", source)))
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, target)


@contextlib.contextmanager
def naming_outages() -> Iterator[None]:
    """Turns what the storage client raises, once it has retried in vain, into a message."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith(_CLIENT_PACKAGES):
            raise
        message = f"Cloud Storage failed: {error}. Run the same command again once it answers."
        raise RunError(message) from error


def _configure_clients() -> None:
    """Sets up gcsfs, which moves files, and TensorStore, which moves arrays."""
    import fsspec.config

    options = fsspec.config.conf.setdefault("gcs", {})
    options["use_listings_cache"] = False  # TensorStore and other hosts write behind its back.
    emulator = os.environ.get("STORAGE_EMULATOR_HOST", "default")
    if emulator not in ("", "default"):
        # Only gcsfs knows that variable, and both would still go looking for credentials.
        options["token"] = "anon"
        os.environ.update(
            FSSPEC_GCS_TOKEN="anon",  # For input workers, which are new processes.
            GCSFS_NO_TELEMETRY="1",
            GOOGLE_AUTH_TOKEN_FOR_TESTING="emulator",
            TENSORSTORE_GCS_BACKEND="gcs",
            TENSORSTORE_GCS_HTTP_URL=emulator if "://" in emulator else f"http://{emulator}",
        )
