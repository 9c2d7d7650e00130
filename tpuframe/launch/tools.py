"""Runs gcloud and kubectl, or prints what it would run."""

import dataclasses
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence

from tpuframe.errors import RunError, UserError


class ToolError(RunError):
    """A command ended with a non-zero status."""


@dataclasses.dataclass(frozen=True)
class Tools:
    """No command goes through a shell on this machine."""

    dry_run: bool

    def run(self, command: Sequence[str], stdin: str = "") -> None:
        """Lets the command speak on stderr."""
        if self.dry_run:
            print(shlex.join(command))
            return
        sys.stdout.flush()
        _check(subprocess.run(_found(command), input=stdin, text=True, stdout=2))

    def show(self, command: Sequence[str], redact: Callable[[str], str]) -> None:
        """Prints the command's output, which is the result that was asked for."""
        if self.dry_run:
            print(shlex.join(command))
            return
        sys.stdout.flush()
        done = subprocess.run(_found(command), input="", errors="replace", stdout=subprocess.PIPE)
        print(redact(done.stdout), end="", flush=True)
        _check(done)

    def read(self, command: Sequence[str]) -> str:
        """The output of a command that changes nothing."""
        done = subprocess.run(_found(command), input="", text=True, capture_output=True)
        if done.returncode:
            raise ToolError(f"`{_title(command)}` failed: {done.stderr.strip()}")
        return done.stdout


def _check(done: subprocess.CompletedProcess[str]) -> None:
    if done.returncode:
        raise ToolError(f"`{_title(done.args)}` ended with status {done.returncode}; see above.")


def _found(command: Sequence[str]) -> Sequence[str]:
    if shutil.which(command[0]) is None:
        raise UserError(f"{command[0]} is not on the PATH; install it, or add --dry-run.")
    return command


def _title(command: Sequence[str]) -> str:
    return " ".join(word for word in command if not word.startswith("-"))
