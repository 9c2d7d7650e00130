"""Finds the files of this machine that a config depends on, and where workers will have them."""

import ast
import contextlib
import dataclasses
import glob
import importlib.machinery
import importlib.metadata
import importlib.util
import json
import os
import pathlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tpuframe.data.records.indexed import GRAIN
from tpuframe.errors import UserError
from tpuframe.hub import ModelFiles
from tpuframe.pretrained import adapters
from tpuframe.tasks.config import NamedPath, RunConfig

FAMILIES = "tpuframe.families"
OUTSIDE = "outside"  # Holds what lies outside the current folder, under its absolute path.
_INSTALLED = ("site-packages", "dist-packages")


@dataclasses.dataclass
class LocalFiles:
    files: dict[str, pathlib.Path] = dataclasses.field(default_factory=dict)
    """By their path in a worker's folder."""
    overrides: list[str] = dataclasses.field(default_factory=list)
    """They point the config at the files that move."""
    moved: dict[str, str] = dataclasses.field(default_factory=dict)
    """What a worker calls each of those."""
    rewritten: dict[str, bytes] = dataclasses.field(default_factory=dict)
    """New contents for the files that name another file which moves."""
    requirements: list[str] = dataclasses.field(default_factory=list)
    families: dict[str, str] = dataclasses.field(default_factory=dict)
    """The entry points of the families that travel as files, and so are not installed."""
    missing: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    """A problem for each key that names something which is not here."""


def find_local_files(config: RunConfig, include: Sequence[str] = ()) -> LocalFiles:
    return find_files(config.named_paths(), config.named_modules(), include)


def find_files(
    paths: Iterable[NamedPath], modules: Iterable[tuple[str, str]], include: Sequence[str]
) -> LocalFiles:
    found = LocalFiles()
    for named in paths:
        moved = _relocate(named, named.value, found)
        if moved != named.value:
            found.overrides.append(f"{named.key}={json.dumps(moved, ensure_ascii=False)}")
    for key, module in modules:
        _add_module(key, module, found)
    _add_families(found)
    for pattern in include:
        if _place(pattern) != os.path.normpath(pattern) or not _add_matches(pattern, found):
            raise UserError(f"--include: {pattern} must be a relative path to files under here.")
    return found


def paths_in(value: Any) -> Iterator[str]:
    """The paths in the value of a `NamedPath`."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from paths_in(item)
    elif isinstance(value, dict):
        yield from paths_in(value["path"])
    elif value:
        yield value


def is_here(pattern: str) -> bool:
    """Whether this machine has it. A name with a scheme, such as `builtin:`, is not a file."""
    return bool(_matches(pattern))


def _relocate(named: NamedPath, value: Any, found: LocalFiles) -> Any:
    """Adds the files that `value` names, and returns it as a worker needs it."""
    if isinstance(value, list | tuple):
        return type(value)(_relocate(named, item, found) for item in value)
    if isinstance(value, dict):
        return value | {"path": _relocate(named, value["path"], found)}
    if value is None or value == "bytes" or value.startswith("builtin:") or "://" in value:
        return value
    if not value:
        found.missing.append((named.key, "is not set; give a file, a folder or a glob."))
    elif value.startswith(GRAIN):
        _add_module(named.key, value.removeprefix(GRAIN).partition(":")[0], found)
    elif _add_matches(value, found):
        if named.is_model and os.path.isdir(os.path.expanduser(value)):
            _add_adapters_base(value, found)
        if _place(value) != os.path.normpath(value):
            return found.moved.setdefault(value, _place(value))
    elif named.is_data and not value.startswith(("/", "~")):  # Those may be a worker's disk.
        message = f"no file here matches {value}; give one, or a gs:// path."
        found.missing.append((named.key, message))
    return value


def _add_adapters_base(model: str, found: LocalFiles) -> None:
    """An adapter names its base model, which may be another folder of this machine."""
    with contextlib.suppress(UserError):  # The check reports what is wrong with a model.
        files = ModelFiles(model)
        if (base := adapters.base_of(files)) and _add_matches(base, found):
            settings = files.read_json(adapters.CONFIG_FILE) or {}
            settings["base_model_name_or_path"] = _place(base)
            file = os.path.normpath(f"{_place(model)}/{adapters.CONFIG_FILE}")
            found.rewritten[file] = json.dumps(settings, indent=2).encode()


def _matches(pattern: str) -> list[str]:
    path = os.path.expanduser(pattern)
    return [path] if os.path.exists(path) else glob.glob(path, recursive=True)


def _add_matches(pattern: str, found: LocalFiles) -> bool:
    matches = _matches(pattern)
    found.files |= {_place(match): pathlib.Path(match) for match in matches}
    return bool(matches)


def _place(path: str) -> str:
    normal = os.path.normpath(os.path.expanduser(path))
    is_outside = os.path.isabs(normal) or normal.split(os.sep)[0] == os.pardir
    return OUTSIDE + os.path.abspath(normal) if is_outside else normal


def _add_families(found: LocalFiles) -> None:
    """Adds every one, since a trained model names its family only once it is read."""
    for entry in importlib.metadata.entry_points(group=FAMILIES):
        package = LocalFiles()
        _add_module("model.family", entry.module, package)
        found.files |= package.files
        found.requirements += package.requirements
        if package.files:
            found.families[entry.name] = entry.value


def _add_module(key: str, module: str, found: LocalFiles) -> None:
    """Ships a module of the user's own; one installed from an index is installed again."""
    name = module.partition(".")[0]
    if name == "tpuframe" or name in sys.stdlib_module_names:
        return
    spec = importlib.machinery.PathFinder.find_spec(name, [*sys.path, os.getcwd()])
    if spec is None and name.isidentifier():  # An editable install has a finder of its own.
        spec = importlib.util.find_spec(name)
    if spec is None:
        found.missing.append((key, f"no module {name!r}; launch from the folder that holds it."))
        return
    source = pathlib.Path(next(iter(spec.submodule_search_locations or [spec.origin or name])))
    if source.parent.name in _INSTALLED:
        for owner in importlib.metadata.packages_distributions().get(name, ()):
            distribution = importlib.metadata.distribution(owner)
            if distribution.read_text("direct_url.json") is None:
                found.requirements.append(f"{owner}=={distribution.version}")
                return
    _add_source(source, found)


def _add_source(source: pathlib.Path, found: LocalFiles) -> None:
    """Ships a module or a package, and those beside it or in this folder that it imports."""
    if source.name in found.files:
        return
    found.files[source.name] = source
    beside = [] if source.parent.name in _INSTALLED else [source.parent]
    for name in sorted(_imported_names(source) - {"tpuframe", *sys.stdlib_module_names}):
        for folder in (*beside, pathlib.Path.cwd()):
            if next((folder / name).rglob("*.py"), None):
                _add_source(folder / name, found)
            elif (folder / f"{name}.py").is_file():
                _add_source(folder / f"{name}.py", found)


def _imported_names(source: pathlib.Path) -> set[str]:
    """The top-level names in the import statements of a module or a package."""
    modules: list[str] = []
    for file in source.rglob("*.py") if source.is_dir() else [source]:
        with contextlib.suppress(SyntaxError, ValueError):  # Such a file cannot be imported.
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    modules += [alias.name for alias in node.names]
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    modules.append(node.module)
    return {module.partition(".")[0] for module in modules}
