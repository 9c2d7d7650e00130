"""Keeps compiled programs in the run directory, to spare a restart the compile."""

import contextlib
import logging
from collections.abc import Iterator

import jax
import zstandard
from etils import epath
from jax.experimental.compilation_cache import compilation_cache

from tpuframe.parallel import pod
from tpuframe.storage import is_remote, names_in

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def caching_in(run_dir: epath.Path) -> Iterator[None]:
    """Uses RUN_DIR/compilation_cache, unless the user keeps a cache elsewhere."""
    if jax.config.jax_compilation_cache_dir:
        yield
        return
    folder = run_dir / "compilation_cache"
    if not is_remote(folder):  # An object is never seen half written.
        pod.on_leader(lambda: _remove_partial_entries(folder))
    threshold = jax.config.jax_persistent_cache_min_compile_time_secs
    # JAX would keep only slow compiles, yet a start is mostly dozens of quick ones.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    compilation_cache.reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_compilation_cache_dir", None)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", threshold)
        compilation_cache.reset_cache()


def _remove_partial_entries(folder: epath.Path) -> None:
    """JAX writes an entry in place and never replaces one, so a kill could spoil it for good."""
    for entry in (folder / name for name in names_in(folder) if name.endswith("-cache")):
        content = entry.read_bytes()
        try:  # JAX compresses with Zstandard wherever that is installed.
            is_whole = bool(zstandard.decompress(content))
        except zstandard.ZstdError:
            is_whole = False
        if not is_whole:
            logger.info("removing %s, which was cut short", entry)
            entry.unlink()
