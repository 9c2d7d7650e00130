"""Keeps compiled programs on disk, to spare a restarted run or a later command the compile."""

import contextlib
import logging
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import zstandard
from etils import epath
from jax.experimental.compilation_cache import compilation_cache

from tpuframe.parallel import pod
from tpuframe.storage import is_remote, names_in, to_path

logger = logging.getLogger(__name__)

# JAX drops the least recently used programs from the commands' cache beyond this size.
_MOST_BYTES = 1 << 30
# JAX would keep only slow compiles, yet a start is mostly dozens of quick ones.
_EVERY_PROGRAM = {"jax_persistent_cache_min_compile_time_secs": 0}


@contextlib.contextmanager
def caching_in(run_dir: epath.Path) -> Iterator[None]:
    """Uses RUN_DIR/compilation_cache, unless the user keeps a cache elsewhere."""
    if jax.config.jax_compilation_cache_dir:
        yield
        return
    folder = run_dir / "compilation_cache"
    if not is_remote(folder):  # An object is never seen half written.
        pod.on_leader(lambda: _remove_partial(_entries(folder)))
    with _configured(jax_compilation_cache_dir=str(folder), **_EVERY_PROGRAM):
        yield


def caching_between_commands() -> contextlib.AbstractContextManager[None]:
    """Uses ~/.cache/tpuframe/compiled, unless the user keeps a cache elsewhere."""
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return _configured(**_EVERY_PROGRAM)
    folder = to_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tpuframe/compiled"
    # Reading every entry at each start would be slow, so this file holds the time of the last look.
    stamp = folder / "checked"
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        since, now = os.path.getmtime(stamp) if stamp.exists() else 0, time.time()
        with contextlib.suppress(FileNotFoundError):  # Another command has just dropped an entry.
            _remove_partial(x for x in _entries(folder) if os.path.getmtime(x) >= since)
            stamp.touch()
            os.utime(stamp, (now, now))
    except OSError as error:
        logger.warning("compiled programs are not kept (%s); set JAX_COMPILATION_CACHE_DIR", error)
        return contextlib.nullcontext()
    limit = {"jax_compilation_cache_max_size": _MOST_BYTES}
    return _configured(jax_compilation_cache_dir=str(folder), **limit, **_EVERY_PROGRAM)


@contextlib.contextmanager
def _configured(**settings: Any) -> Iterator[None]:
    before = {name: getattr(jax.config, name) for name in settings}

    def apply(values: dict[str, Any]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    try:
        yield
    finally:
        apply(before)


def _entries(folder: epath.Path) -> list[epath.Path]:
    return [folder / name for name in names_in(folder) if name.endswith("-cache")]


def _remove_partial(entries: Iterable[epath.Path]) -> None:
    """JAX writes an entry in place and never replaces one, so a kill could spoil it for good."""
    for entry in entries:
        content = entry.read_bytes()
        try:  # JAX compresses with Zstandard wherever that is installed.
            is_whole = bool(zstandard.decompress(content))
        except zstandard.ZstdError:
            is_whole = False
        if not is_whole:
            logger.info("removing %s, which was cut short", entry)
            entry.unlink()
