"""One live run a directory."""

import fcntl
import os
import socket

from etils import epath

from tpuframe.errors import UserError


class Claim:
    """A lock on a local run directory, which the kernel drops when its process dies."""

    def __init__(self, run_dir: epath.Path) -> None:
        self._file = open(run_dir / ".claim", "a+")  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.seek(0)
            holder = self._file.read().strip() or "another process"
            self._file.close()
            raise UserError(
                f"run_dir: {run_dir} is in use by another run ({holder}); "
                "stop that run, or choose another run_dir."
            ) from None
        self._file.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", file=self._file, flush=True)

    def release(self) -> None:
        self._file.close()
