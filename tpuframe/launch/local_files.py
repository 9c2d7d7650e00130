"""Finds the files of this machine that a config depends on, and where workers will have them."""

import dataclasses
import glob
import importlib.machinery
import importlib.metadata
import json
import os
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

from tpuframe.errors import UserError
from tpuframe.tasks.config import NamedPath, RunConfig

_OUTSIDE = "outside"  # Holds what lies outside the current folder, under its absolute path.


@dataclasses.dataclass
class LocalFiles:
    files: dict[str, pathlib.Path] = dataclasses.field(default_factory=dict)
    """By their path in a worker's folder."""
    overrides: list[str] = dataclasses.field(default_factory=list)
    """They point the config at the files that move."""
    requirements: list[str] = dataclasses.field(default_factory=list)
    missing: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """A problem for each key that names something which is not here."""


def find_local_files(config: RunConfig, include: Sequence[str] = ()) -> LocalFiles:
    found = LocalFiles()
    for named in config.named_paths():
        moved = _relocate(named, named.value, found)
        if moved != named.value:
            found.overrides.append(f"{named.key}={json.dumps(moved, ensure_ascii=False)}")
    for key, module in config.named_modules():
        _add_module(key, module.partition(".")[0], found)
    for pattern in include:
        if _place(pattern) != os.path.normpath(pattern) or not _add_matches(pattern, found):
            raise UserError(f"--include: {pattern} must be a relative path to files under here.")
    return found


def _relocate(named: NamedPath, value: Any, found: LocalFiles) -> Any:
    """Adds the files that `value` names, and returns it as a worker needs it."""
    if isinstance(value, list):
        return [_relocate(named, item, found) for item in value]
    if isinstance(value, dict):
        return value | {"path": _relocate(named, value["path"], found)}
    if value is None or value == "bytes" or value.startswith("builtin:") or "://" in value:
        return value
    if not value:
        found.missing.append((named.key, "is not set; give a file, a folder or a glob."))
    elif _add_matches(value, found):
        return value if _place(value) == os.path.normpath(value) else _place(value)
    elif named.is_data and not value.startswith(("/", "~")):  # Those may be a worker's disk.
        message = f"no file here matches {value}; give one, or a gs:// path."
        found.missing.append((named.key, message))
    return value


def _add_matches(pattern: str, found: LocalFiles) -> bool:
    path = os.path.expanduser(pattern)
    matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
    found.files |= {_place(match): pathlib.Path(match) for match in matches}
    return bool(matches)


def _place(path: str) -> str:
    normal = os.path.normpath(os.path.expanduser(path))
    is_outside = os.path.isabs(normal) or normal.split(os.sep)[0] == os.pardir
    return _OUTSIDE + os.path.abspath(normal) if is_outside else normal


def _add_module(key: str, name: str, found: LocalFiles) -> None:
    """Ships a module of the user's own; one installed from an index is installed again."""
    if name == "tpuframe":
        return
    spec = importlib.machinery.PathFinder.find_spec(name, [*sys.path, os.getcwd()])
    if spec is None:
        found.missing.append((key, f"no module {name!r}; launch from the folder that holds it."))
        return
    source = pathlib.Path(next(iter(spec.submodule_search_locations or [spec.origin or name])))
    if source.parent.name in ("site-packages", "dist-packages"):
        for owner in importlib.metadata.packages_distributions().get(name, ()):
            distribution = importlib.metadata.distribution(owner)
            if distribution.read_text("direct_url.json") is None:
                found.requirements.append(f"{owner}=={distribution.version}")
                return
    found.files[source.name] = source
