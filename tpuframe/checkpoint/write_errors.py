"""Words for a run directory that takes no more writes."""

import errno
import functools
import logging
import os
import sys

from tpuframe.errors import RunError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_failure(path: str | os.PathLike[str], error: BaseException) -> RunError:
    cause, remedy = root_cause(error), "Mend that"
    for reason in map(os.strerror, _NO_ROOM):
        if reason in str(error) or reason in cause:
            cause, remedy = f"the disk is full ({reason})", "Free some space"
    return RunError(
        f"{path} could not be written: {cause}.\n"
        f"Earlier checkpoints are intact. {remedy}, then run the same command to resume."
    )


@functools.cache
def silence_echoes() -> None:
    """Orbax's threads print each error that they also raise, which would bury our message."""
    logging.getLogger("absl").addFilter(
        lambda manifest: "raised an exception" not in str(manifest.msg)
    )
    report = sys.unraisablehook

    def unless_late_write(unraisable: "sys.UnraisableHookArgs") -> None:
        # TensorStore reports a write to an event loop that another write's failure has closed.
        if unraisable.object is not None or str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = unless_late_write


def root_cause(error: BaseException) -> str:
    """The first line of the innermost error, less the source locations that TensorStore adds."""
    while error.__cause__ is not None:
        error = error.__cause__
    line = str(error).partition("\n")[0].partition(" [source")[0].partition(" [tensorstore")[0]
    return line[:600] or type(error).__name__
