"""Words for a run directory that takes no more writes."""

import errno
import os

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


def root_cause(error: BaseException) -> str:
    """The first line of the innermost error, less the source locations that TensorStore adds."""
    while error.__cause__ is not None:
        error = error.__cause__
    line = str(error).partition("\n")[0].partition(" [source")[0].partition(" [tensorstore")[0]
    return line[:600] or type(error).__name__
