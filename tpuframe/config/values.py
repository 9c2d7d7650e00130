"""Converts one config value to the type of its field."""

import contextlib
import functools
import math
import os
import re
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from tpuframe.errors import ConfigError, suggestion

PositiveInt = Annotated[int, Field(gt=0, lt=2**63, description="a whole number above 0")]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**63, description="a whole number, 0 or more")]
PositiveFloat = Annotated[float, Field(gt=0, lt=math.inf, description="a number above 0")]
NonNegativeFloat = Annotated[float, Field(ge=0, lt=math.inf, description="a number, 0 or more")]
Fraction = Annotated[float, Field(ge=0, lt=1, description="a number from 0 to below 1")]

_PLAIN_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_adapter: Any = functools.cache(TypeAdapter)
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}(_[0-9]{1,30}){0,9}")
_DECIMAL = re.compile(r"[-+]?([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class Unquoted(str):
    """A bare word from a file or an override, whose meaning depends on its field.

    `1e-4` is a number in a numeric field and `007` stays `007` in a text field.
    """

    def guess(self) -> bool | int | float | str:
        if self.lower() in ("true", "false"):
            return self.lower() == "true"
        if _INTEGER.fullmatch(self):
            return int(self)
        return float(self) if _DECIMAL.fullmatch(self) else str(self)


class AsTyped:
    """An override that looks like YAML. A key that holds only text takes `text` in its place."""

    text: str


class TypedList(AsTyped, list[Any]):
    """As in `data.prefix=[NLU]`."""


class TypedMapping(AsTyped, dict[str, Any]):
    """As in `data.input_template={question}`."""


class NotYaml(AsTyped, Unquoted):
    """As in `data.input_template={a} {b}`. For any other kind of key, `error` is what is wrong."""

    error: str


def untyped(value: Any) -> Any:
    """A value for a field that declares no type: bare words mean what they look like."""
    if isinstance(value, NotYaml):
        raise ConfigError(value.error)
    if isinstance(value, Mapping):
        return {str(key): untyped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [untyped(item) for item in value]
    return value.guess() if isinstance(value, Unquoted) else value


def alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def convert(annotation: Any, value: Any) -> Any:
    """Returns `value` as the annotated type, or raises a ValueError that says what fits."""
    if isinstance(value, NotYaml):
        raise ValueError(value.error)
    if annotation is Any:
        return untyped(value)
    # Text is tried last, so that a bare `4` in an `int | str` field is a number.
    for option in sorted(alternatives(annotation), key=lambda option: option is str):
        with contextlib.suppress(ValidationError, TypeError):
            return _convert_to(option, value)
    words = [word for option in alternatives(annotation) for word in _choices(option)]
    hint = suggestion(value.lower(), map(str, words)) if isinstance(value, str) else ""
    expected = " or ".join(_describe(option) for option in alternatives(annotation))
    got = "null" if value is None else repr(value)
    raise ValueError(f"expected {expected}, got {got[:77] + '...' if got[80:] else got}.{hint}")


def _convert_to(option: Any, value: Any) -> Any:
    if option is str and isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    value = untyped(value)
    if _choices(option) and isinstance(value, str):
        value = next((c for c in _choices(option) if str(c).lower() == value.lower()), value)
    if isinstance(value, bool) and option is not bool:
        raise TypeError  # Python would let `true` pass as the number 1.
    if typing.get_origin(option) is tuple or hasattr(option, "__dataclass_fields__"):
        raise TypeError  # Lists and sections are walked by `Section`.
    return _adapter(option).validate_python(value)


def _choices(option: Any) -> tuple[Any, ...]:
    return typing.get_args(option) if typing.get_origin(option) is Literal else ()


def _describe(option: Any) -> str:
    if words := _choices(option):
        return ("one of " if len(words) > 1 else "") + ", ".join(map(str, words))
    if typing.get_origin(option) is Annotated:
        base, constraint = typing.get_args(option)[:2]
        return getattr(constraint, "description", None) or _describe(base)
    if typing.get_origin(option) in (tuple, list):
        return "a list"
    return "null" if option is type(None) else _PLAIN_NAMES.get(option, "keys with values")
