"""The base of every config dataclass: checks all fields and reports every problem at once.

pydantic checks each value. Its dataclasses cannot do the walk, since they give no instance once a
field is bad, and the checks across fields must still run.
"""

import contextlib
import dataclasses
import functools
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NoReturn, Self

from tpuframe.config.values import AsTyped, alternatives, convert
from tpuframe.errors import ConfigError, suggestion

Problem = tuple[str, str]
"""A key, relative to its section, and what is wrong with it."""


@dataclasses.dataclass(frozen=True)
class Section:
    """A frozen dataclass whose fields are converted and checked from their annotations."""

    given_keys: ClassVar[frozenset[str]] = frozenset()
    """The keys that were written, not left to their defaults."""

    def __post_init__(self) -> None:
        _Reader(type(self)).read(self, dict(vars(self)))

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Builds the section from nested dicts, as a YAML file holds them."""
        return _Reader(cls).read(object.__new__(cls.variant(values)), values)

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


@dataclasses.dataclass
class _Reader:
    """Walks nested values, collecting problems instead of stopping at the first."""

    root: type[Section]
    found: list[Problem] = dataclasses.field(default_factory=list)

    def read(self, section: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
        """Fills the section. The outermost one, which has no prefix, raises for all."""
        types = _field_types(type(section))
        unknown = [str(key) for key in values if key not in types]
        self.found += [(prefix + key, self._unknown(key, types, prefix)) for key in unknown]
        already_found = len(self.found)
        for field in dataclasses.fields(section):
            key = prefix + field.name
            given = values[field.name] if field.name in values else self._default(field, key)
            object.__setattr__(section, field.name, self._value(types[field.name], given, key))
        has_bad_fields = len(self.found) > already_found
        for check in section.checks():
            with contextlib.suppress(Exception) if has_bad_fields else contextlib.nullcontext():
                for key, message in check:
                    self.found.append(((prefix + key).rstrip("."), message))
        if self.found and not prefix:
            raise ConfigError(dict.fromkeys(self.found))
        object.__setattr__(section, "given_keys", frozenset(values))
        return section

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
        if isinstance(value, AsTyped) and set(alternatives(annotation)) <= {str, type(None)}:
            return value.text
        if value is None and _is_section(annotation):
            value = {}  # A heading with nothing under it.
        for option in alternatives(annotation):
            if _is_section(option) and isinstance(value, option):
                return value
            if _is_section(option) and isinstance(value, Mapping):
                return self.read(object.__new__(option.variant(value)), value, f"{key}.")
            if typing.get_origin(option) is tuple and isinstance(value, list | tuple):
                item = typing.get_args(option)[0]
                return tuple(self._value(item, v, f"{key}[{i}]") for i, v in enumerate(value))
        try:
            return convert(annotation, value)
        except ValueError as error:
            self.found.append((key, str(error)))
            return _Refused()

    def _unknown(self, name: str, siblings: Iterable[str], prefix: str) -> str:
        elsewhere = [key for key in dotted_keys(self.root) if key.split(".")[-1] == name]
        if elsewhere:
            return f"unknown key. Did you mean {' or '.join(map(repr, elsewhere))}?"
        if hint := suggestion(name.lower(), siblings):
            return "unknown key." + hint.replace("'", f"'{prefix}", 1)
        return f"unknown key. The keys here are {', '.join(siblings)}."


def _resolve_types(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


_field_types: Callable[[Any], dict[str, Any]] = functools.cache(_resolve_types)


def _is_section(annotation: Any) -> bool:
    is_class = isinstance(annotation, type) and typing.get_origin(annotation) is None
    return is_class and issubclass(annotation, Section)


def _plain(value: Any) -> Any:
    if isinstance(value, Section):
        return value.to_mapping()
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
