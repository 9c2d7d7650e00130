"""The variables of `--env`, of which the secret ones are never shown or put in arguments."""

import contextlib
import dataclasses
import logging
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from tpuframe.errors import UserError

logger = logging.getLogger(__name__)

_HUB_TOKEN = "HF_TOKEN"
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_USUAL_NAME = re.compile(r"[A-Z]{1,12}\d?(_[A-Z0-9]{1,12})*")
SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASS|CREDENTIAL|AUTH|KEYS?(_|$)", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"://[^/\s]+@")
_SHORTEST_REDACTED = 6  # Hiding every "1" or "true" would only garble a log.


@dataclasses.dataclass(frozen=True)
class Environment:
    plain: Mapping[str, str] = dataclasses.field(default_factory=dict)
    secret: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    """Those taken from this shell, and those whose name or value looks like a secret."""
    unset: Sequence[str] = ()
    """Those that this shell was to supply and lacks. They stop a start, but not `--delete`."""

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        plain: dict[str, str] = {}
        secret: dict[str, str] = {}
        unset: list[str] = []
        for number, word in enumerate(words, start=1):
            name, is_given, value = word.partition("=")
            if not _NAME.fullmatch(name):  # The word may be a secret, so it is not repeated.
                raise UserError(
                    f"--env number {number}: expected KEY or KEY=VALUE, as in HF_TOKEN."
                )
            if name in (*plain, *secret, *unset):
                raise UserError(f"--env: {name} is given twice; keep one.")
            if not is_given and name not in os.environ:
                unset.append(name)
            elif not is_given:
                secret[name] = os.environ[name]
            elif SECRET_NAME.search(name) or _SECRET_VALUE.search(value):
                logger.warning("export %s and give `--env %s`, or `ps` shows it here", name, name)
                secret[name] = value
            else:
                plain[name] = value
        return cls(plain, secret, unset)

    def require_all(self) -> None:
        for name in self.unset:
            # `--env $HF_TOKEN` gives the secret itself for a name.
            shown = name if _USUAL_NAME.fullmatch(name) else f"{name[:3]}..."
            raise UserError(f"--env: {shown} is not set in this shell; export it, or give a value.")

    @contextlib.contextmanager
    def for_the_hub(self) -> Iterator[None]:
        """Lets this process see what the hosts will see on the hub."""
        before = os.environ.get(_HUB_TOKEN)
        if _HUB_TOKEN in self.secret:
            os.environ[_HUB_TOKEN] = self.secret[_HUB_TOKEN]
        try:
            yield
        finally:
            os.environ.pop(_HUB_TOKEN, None)
            os.environ.update({} if before is None else {_HUB_TOKEN: before})

    def redact(self, text: str) -> str:
        for name, value in sorted(self.secret.items(), key=lambda item: -len(item[1])):
            for line in value.splitlines():
                if len(line.strip()) >= _SHORTEST_REDACTED:
                    text = text.replace(line.strip(), f"<{name}>")
        return text


def exports(variables: Mapping[str, str]) -> list[str]:
    """Shell commands that set them. `export` is built in, so it starts no process."""
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
