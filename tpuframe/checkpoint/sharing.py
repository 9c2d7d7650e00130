"""Finds out whether the hosts of a pod see one folder."""

import time
import uuid

import jax
from etils import epath

from tpuframe.errors import ConfigError
from tpuframe.parallel import pod
from tpuframe.storage import is_remote, names_in, write_atomically

_PATIENCE_SECONDS = 5  # A network file system may show a new file late.


def hosts_apart(folder: epath.Path) -> list[int]:
    """The hosts that do not see a file that host 0 writes in `folder`. Every host must call it.

    A local folder is created if need be. The file is removed again.
    """
    if jax.process_count() == 1:
        return []
    probe = folder / f".probe-{pod.gather(uuid.uuid4().hex)[0]}"

    def write() -> None:
        if not is_remote(folder):
            folder.mkdir(parents=True, exist_ok=True)
        write_atomically(probe, b"")

    def is_seen() -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (seen := probe.name in names_in(folder)) and time.monotonic() < deadline:
            time.sleep(0.2)
        return seen

    pod.on_leader(write)
    try:
        return [host for host, seen in enumerate(pod.gather(pod.on_each(is_seen))) if not seen]
    finally:
        if pod.is_leader():
            probe.unlink(missing_ok=True)


def require_shared(run_dir: epath.Path) -> None:
    """Raises on every host unless all see one `run_dir`."""
    if apart := hosts_apart(run_dir):
        message = (
            f"host {', '.join(map(str, apart))} cannot see what host 0 writes in {run_dir}, and "
            "every host writes part of a checkpoint; use a gs:// path or a shared file system."
        )
        raise ConfigError([("run_dir", message)])
