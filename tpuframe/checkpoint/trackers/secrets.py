"""Keeps credentials out of what a tracker is sent, and out of what is said about it."""

import os
import re
from collections.abc import Mapping
from typing import Any

_HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|credential|authorization|(api|access|private)[_-]?key"
    r"|(^|[_.-])(token|auth)$|(access|auth|api)token$",
    re.IGNORECASE,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_QUERY = re.compile(r"(://[^\s?]+\?)\S+")
_SHORTEST_SECRET = 8  # Shorter values, such as `1` or `true`, are switches.


def public_settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config by dotted key, with its secrets hidden."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and not _SECRET_NAME.search(str(key)):
            flat |= public_settings(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = _public(value, str(key))
    return flat


def without_secrets(text: str) -> str:
    """Hides the login and query of URLs, and the values of secret environment variables."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, _HIDDEN)
    return _URL_QUERY.sub(rf"\1{_HIDDEN}", _URL_LOGIN.sub(_HIDDEN, text))


def _public(value: Any, key: str) -> Any:
    if value is not None and _SECRET_NAME.search(key):
        return _HIDDEN
    if isinstance(value, Mapping):
        return public_settings(value)
    if isinstance(value, list | tuple):
        return [_public(item, key) for item in value]
    return value if isinstance(value, int | float | None) else without_secrets(str(value))
