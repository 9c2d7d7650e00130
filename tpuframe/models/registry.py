"""The model families: tpuframe's own, and those of installed packages."""

import importlib.metadata
import pkgutil
from collections.abc import Iterator

from tpuframe.models.family import Architecture, Family

DEFAULT_FAMILY = "t5"
_BUILT_IN = {
    name: f"tpuframe.models.{name}.family:FAMILY" for name in ("t5", "umt5", "t5gemma", "t5gemma2")
}
_ENTRY_POINTS = "tpuframe.families"


def family_names() -> Iterator[str]:
    """Ours come first, so that a search among them looks through no other package."""
    yield from _BUILT_IN
    yield from sorted(importlib.metadata.entry_points(group=_ENTRY_POINTS).names - {*_BUILT_IN})


def get_family(name: str) -> Family:
    if name in _BUILT_IN:
        return pkgutil.resolve_name(_BUILT_IN[name])
    return importlib.metadata.entry_points(group=_ENTRY_POINTS)[name].load()


def family_name(config: Architecture) -> str:
    return next(name for name in family_names() if get_family(name).config is type(config))


def family_of(config: Architecture) -> Family:
    return get_family(family_name(config))
