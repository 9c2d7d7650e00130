"""Errors that the command line reports as a message rather than a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A bad config or input, which the user can mend. Exit status 2."""


class ConfigError(UserError):
    """One or more bad config keys, given as a message or as (key, message) pairs."""

    def __init__(self, problems: str | Iterable[tuple[str, str]]) -> None:
        self.problems = [("", problems)] if isinstance(problems, str) else list(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        lines = [f"{key}: {message}" if key else message for key, message in self.problems]
        if len(lines) == 1:
            return lines[0]
        return "\n  ".join([f"the config has {len(lines)} problems:", *lines])


class DataError(UserError):
    """A data file or record that cannot be used."""


class RunError(RuntimeError):
    """A fault of the machine or of the run, with a known cause. Exit status 1."""


class Preempted(Exception):
    """The run was asked to stop, and has saved its state. Exit status 143."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the choice nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_few(names: Iterable[str], most: int = 5) -> str:
    """Some names for a message, in order, and a count of the rest."""
    names = sorted(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
