"""The base of every config dataclass: checks all fields and reports every problem at once."""

import dataclasses
import functools
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self

from tpuframe.config.values import alternatives, convert
from tpuframe.errors import ConfigError, suggestion

Problem = tuple[str, str]
"""A key, relative to its section, and what is wrong with it."""


@dataclasses.dataclass(frozen=True)
class Section:
    """A frozen dataclass whose fields are converted and checked from their annotations."""

    def __post_init__(self) -> None:
        reader = _Reader(type(self))
        reader.fill(self, dict(vars(self)), "")
        reader.raise_problems()

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Builds the section from nested dicts, as a YAML file holds them."""
        reader = _Reader(cls)
        section = reader.section(cls, values, "")
        reader.raise_problems()
        return section

    @classmethod
    def variant(cls, values: Mapping[str, Any]) -> type[Self]:
        """The subclass that reads these unchecked values, where they decide which keys exist."""
        return cls

    def to_mapping(self) -> dict[str, Any]:
        """Nested dicts and lists that `from_mapping` reads back."""
        return {name: _plain(getattr(self, name)) for name in _field_types(type(self))}

    def problems(self) -> Iterator[Problem]:
        """What is wrong with the fields taken together."""
        return iter(())

    def checks(self) -> Iterable[Iterator[Problem]]:
        """Independent generators of problems: a bad field stops only those that read it."""
        return [self.problems()]


def dotted_keys(cls: type[Section], prefix: str = "") -> Iterator[str]:
    """Every key that a section accepts, as `section.key`."""
    for name, annotation in _field_types(cls.variant({})).items():
        if section := next(filter(_is_section, alternatives(annotation)), None):
            yield from dotted_keys(section, f"{prefix}{name}.")
        else:
            yield prefix + name


class _Refused:
    """Stands in for a value that has been reported, so that no check goes on from it."""

    def _stop(self, *_: object) -> NoReturn:
        raise TypeError("this value was refused")

    __bool__ = __eq__ = __ne__ = __hash__ = __format__ = _stop  # type: ignore[assignment]


class _Reader:
    """Walks nested values, collecting problems instead of stopping at the first."""

    def __init__(self, root: type[Section]) -> None:
        self.root = root
        self.found: list[Problem] = []

    def raise_problems(self) -> None:
        if self.found:
            raise ConfigError(dict.fromkeys(self.found))

    def section(self, cls: type[Any], values: Mapping[str, Any], prefix: str) -> Any:
        cls = cls.variant(values)
        known = {key: value for key, value in values.items() if key in _field_types(cls)}
        for key in values:
            if key not in known:
                self.found.append((f"{prefix}{key}", self._unknown(cls, str(key), prefix)))
        section = object.__new__(cls)
        self.fill(section, known, prefix)
        return section

    def fill(self, section: Section, values: Mapping[str, Any], prefix: str) -> None:
        already_found = len(self.found)
        for field in dataclasses.fields(section):
            key = prefix + field.name
            given = values[field.name] if field.name in values else self._default(field, key)
            value = self._value(_field_types(type(section))[field.name], given, key)
            object.__setattr__(section, field.name, value)
        has_bad_fields = len(self.found) > already_found
        for check in section.checks():
            try:
                for key, message in check:
                    self.found.append(((prefix + key).rstrip("."), message))
            except Exception:
                if not has_bad_fields:
                    raise

    def _default(self, field: dataclasses.Field[Any], key: str) -> Any:
        if field.default is not dataclasses.MISSING:
            return field.default
        if field.default_factory is not dataclasses.MISSING:
            return {} if _is_section(field.default_factory) else field.default_factory()
        self.found.append((key, "is required; give it a value."))
        return _Refused()

    def _value(self, annotation: Any, value: Any, key: str) -> Any:
        if isinstance(value, _Refused):
            return value
        if value is None and _is_section(annotation):
            value = {}  # A heading with nothing under it.
        for option in alternatives(annotation):
            if _is_section(option) and isinstance(value, option):
                return value
            if _is_section(option) and isinstance(value, Mapping):
                return self.section(option, value, f"{key}.")
            if typing.get_origin(option) is tuple and isinstance(value, list | tuple):
                item = typing.get_args(option)[0]
                return tuple(self._value(item, v, f"{key}[{i}]") for i, v in enumerate(value))
        try:
            return convert(annotation, value)
        except ValueError as error:
            self.found.append((key, str(error)))
            return _Refused()

    def _unknown(self, cls: type[Section], name: str, prefix: str) -> str:
        siblings = list(_field_types(cls))
        elsewhere = [key for key in dotted_keys(self.root) if key.split(".")[-1] == name]
        if elsewhere:
            return f"unknown key. Did you mean {' or '.join(map(repr, elsewhere))}?"
        if hint := suggestion(name.lower(), siblings):
            return "unknown key." + hint.replace("'", f"'{prefix}", 1)
        return f"unknown key. The keys here are {', '.join(siblings)}."


def _field_types(cls: Any) -> dict[str, Any]:
    return _resolve_annotations(cls)


@functools.cache
def _resolve_annotations(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def _is_section(annotation: Any) -> bool:
    is_class = isinstance(annotation, type) and typing.get_origin(annotation) is None
    return is_class and issubclass(annotation, Section)


def _plain(value: Any) -> Any:
    if isinstance(value, Section):
        return value.to_mapping()
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
