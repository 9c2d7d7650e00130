"""Gathers config values from a file, the files it extends, and overrides."""

import os
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from tpuframe.config import yaml_text
from tpuframe.config.values import AsTyped, NotYaml, TypedList, TypedMapping, Unquoted
from tpuframe.errors import ConfigError, suggestion
from tpuframe.storage import is_remote, to_path

MAX_FILES = 64


def bundled_configs() -> dict[str, pathlib.Path]:
    """The configs that ship with tpuframe, by name."""
    package = pathlib.Path(__file__).resolve().parents[1]
    in_wheel = package / "bundled_configs"
    folder = in_wheel if in_wheel.is_dir() else package.parent / "configs"
    files = sorted(folder.rglob("*.yaml"))
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in files}


def read_values(config: str | os.PathLike[str], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The nested values of a file or bundled config, with `section.key=value` overrides on top."""
    values = _read_extended(_locate(os.fspath(config), None), chain=(), read=[])
    return merge(values, parse_overrides(overrides))


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    problems = []
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")):
            problems.append((override, "an override has the form section.key=value."))
            continue
        try:
            values = merge(values, _nest({key.strip(): _override_value(key, text)}, override))
        except ConfigError as error:
            problems.extend(error.problems)
    if problems:
        raise ConfigError(problems)
    return values


def merge(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """Sections merge key by key; any other value, a list included, is replaced whole."""
    merged = dict(base)
    for key, value in top.items():
        below = merged.get(key)
        # A template such as `{question}` reads as a mapping, but has no value to merge.
        below = None if isinstance(below, AsTyped) and ":" not in below.text else below
        if isinstance(below, Mapping) and (value is None or isinstance(value, Mapping)):
            if key == "train" and value and value.get("steps") is not None:
                below = {k: v for k, v in below.items() if k != "epochs"}  # The later one holds.
            if key == "data" and value and isinstance(below.get("inherit"), list):
                # A length that is set again here is no longer a default.
                kept = [name for name in below["inherit"] if name not in list(value)]
                below = {**below, "inherit": kept}
            merged[key] = merge(below, value or {})
        else:
            merged[key] = value
    return merged


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of some nested sections, under its dotted key."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _override_value(key: str, text: str) -> Any:
    # Only lists, mappings and quotes go through YAML, which would cut text at `#` or `: `.
    is_yaml = text[:1] + text[-1:] in ("[]", "{}", "''", '""') or text in ("null", "~")
    if not is_yaml:
        return Unquoted(text)
    # Whether it is meant as YAML depends on the key's type, which only its section knows.
    typed: AsTyped
    try:
        value = yaml_text.parse(text, f"the value of {key}")
    except ConfigError as error:
        typed = NotYaml(text)
        typed.error = str(error)
    else:
        if not isinstance(value, list | dict):
            return value
        typed = TypedList(value) if isinstance(value, list) else TypedMapping(value)
    typed.text = text
    return typed


def _nest(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Expands top-level keys written as `section.key`."""
    nested = {key: value for key, value in values.items() if "." not in key}
    for key in (key for key in values if "." in key):
        *sections, name = key.split(".")
        if len(sections) > yaml_text.MAX_DEPTH:
            raise ConfigError(f"{source}: a key may have at most {yaml_text.MAX_DEPTH} parts.")
        level: Any = nested
        for section in sections:
            if isinstance(level, dict) and isinstance(level.get(section), dict | None):
                level[section] = dict(level.get(section) or {})  # An alias may share it.
            level = level[section] if isinstance(level, dict) else None
        if not isinstance(level, dict) or name in level:
            raise ConfigError(f"{source}: {key} is set twice; keep one.")
        level[name] = values[key]
    return nested


def _locate(name: str, extended_by: epath.Path | None) -> epath.Path:
    is_relative = extended_by is not None and not (is_remote(name) or name.startswith(("/", "~")))
    path = to_path(extended_by.parent / name if extended_by and is_relative else name)
    try:
        if path.is_file():
            return path
    except (OSError, ValueError) as error:
        raise ConfigError(f"{name[:200]!r} cannot be read as a config: {error}.") from None
    bundled = bundled_configs()
    if name.removesuffix(".yaml") in bundled:
        return to_path(bundled[name.removesuffix(".yaml")])
    where = f"{extended_by}: extends: " if extended_by else ""
    names = ", ".join(name for name in bundled if "/" not in name)
    raise ConfigError(
        f"{where}{name!r} is neither a file ({path}) nor a bundled config ({names})."
        + suggestion(name, bundled)
    )


def _read_extended(path: epath.Path, chain: tuple[str, ...], read: list[str]) -> dict[str, Any]:
    name = str(path) if is_remote(path) else os.path.realpath(path)
    if name in chain:
        cycle = " -> ".join([*chain[chain.index(name) :], name])
        raise ConfigError(f"extends: these files form a cycle: {cycle}. Remove one link.")
    read.append(name)
    if len(read) > MAX_FILES:
        raise ConfigError(f"extends: {chain[0]} draws on more than {MAX_FILES} files; merge some.")
    values = _read_file(path)
    parents = values.pop("extends", None) or []
    inherited: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, str):
            raise ConfigError(
                f"{path}: extends: expected a path, a bundled name or a list of them."
            )
        inherited = merge(inherited, _read_extended(_locate(parent, path), (*chain, name), read))
    return merge(inherited, values)


def _read_file(path: epath.Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(yaml_text.MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error}.") from None
    values = yaml_text.parse(yaml_text.decode(data, str(path)), str(path))
    if values is not None and not isinstance(values, dict):
        raise ConfigError(f"{path}, line 1: a config holds `key: value` lines, such as `seed: 0`.")
    return _nest(values or {}, str(path))
