"""gcloud reaches several hosts at once only with a key that ssh can use without asking."""

import logging
import os
import shutil
import subprocess

from tpuframe.errors import UserError

logger = logging.getLogger(__name__)

_NO_AGENT = 2  # The status of ssh-add.


def exists(key_file: str) -> bool:
    return os.path.isfile(os.path.expanduser(key_file))


def make_usable(key_file: str) -> None:
    """Adds the key to a running agent, as gcloud insists. With none, it needs no passphrase."""
    path = os.path.expanduser(key_file)
    if not (exists(path) and shutil.which("ssh-add") and shutil.which("ssh-keygen")):
        return
    held = _ask("ssh-add", "-l")
    if held.returncode == _NO_AGENT:
        if _ask("ssh-keygen", "-y", "-P", "", "-f", path).returncode:
            raise UserError(
                f"ssh cannot use {key_file} without its passphrase, and no ssh-agent is running; "
                f'run: eval "$(ssh-agent)" && ssh-add {key_file}'
            )
        return
    fingerprint = _ask("ssh-keygen", "-l", "-f", path).stdout.split()[1:2]
    if not set(fingerprint) & set(held.stdout.split()):
        logger.info("adding %s to ssh-agent", key_file)
        if subprocess.run(["ssh-add", path], stdout=2).returncode:
            raise UserError(f"gcloud needs its key in ssh-agent; run: ssh-add {key_file}")


def _ask(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input="", text=True, capture_output=True)
