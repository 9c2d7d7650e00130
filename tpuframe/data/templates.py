"""Templates that make a text out of a record's fields. They substitute, and run nothing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

OPTIONAL = "?"

_PART = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


@dataclass(frozen=True)
class Template:
    """The text is `literals[0]`, the value of `fields[0]`, `literals[1]` and so on.

    A field whose name ends in `?` is optional: where a record lacks it, it is empty.
    """

    literals: tuple[str, ...]
    fields: tuple[str, ...]

    @classmethod
    def of_field(cls, name: str) -> Self:
        return cls(("", ""), (name,))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads `{name}` as a field, and a doubled brace as a brace. Raises a `ValueError`."""
        literals, fields, end = [""], [], 0
        for part in _PART.finditer(text):
            literals[-1] += text[end : part.start()]
            end = part.end()
            if part[0] in ("{{", "}}"):
                literals[-1] += part[0][0]
            elif name := (part[1] or "").strip():
                fields.append(name)
                literals.append("")
            else:
                raise ValueError(
                    f"has {part[0]!r} at character {part.start() + 1}; write a field as {{name}}, "
                    "and a brace as {{ or }}"
                )
        if not fields:
            raise ValueError('names no field; write one in braces, as in "question: {question}"')
        literals[-1] += text[end:]
        return cls(tuple(literals), tuple(fields))

    @property
    def only_field(self) -> str | None:
        return self.fields[0] if len(set(self.fields)) == 1 else None

    @property
    def is_bare_field(self) -> bool:
        """Whether the text is just one field's value."""
        return self.literals == ("", "")

    @property
    def required(self) -> tuple[str, ...]:
        """The fields that every record must have, each once."""
        return tuple(field for field in dict.fromkeys(self.fields) if not field.endswith(OPTIONAL))

    def spelling_of(self, name: str | None) -> str | None:
        """The entry of `fields` that stands for a record's field, if there is one."""
        return next((field for field in self.fields if name in names_in_records(field)), None)

    def render(self, record: Mapping[str, Any]) -> str:
        """Of a field with several values, this takes the first."""
        text = self.literals[0]
        for field, literal in zip(self.fields, self.literals[1:], strict=True):
            value = _value_of(field, record)
            text += (value if isinstance(value, str) else value[0]) + literal
        return text

    def render_all(self, record: Mapping[str, Any]) -> list[str]:
        """One text for each value of the only field, repeats included. A blank value gives none."""
        if (field := self.only_field) is None:
            return [self.render(record)] if self.fields else []
        values = _value_of(field, record)
        listed = [values] if isinstance(values, str) else values
        return [self.render({field: value}) for value in listed if value.strip()]

    def render_each(self, record: Mapping[str, Any]) -> tuple[str, ...]:
        """One text for each different value, where the only field holds several."""
        if (field := self.only_field) is None or isinstance(
            values := _value_of(field, record), str
        ):
            return (self.render(record),)
        return tuple(self.render({field: value}) for value in dict.fromkeys(values))


def names_in_records(field: str) -> tuple[str, ...]:
    """What a template's field may be called in a record. A column's own name may end in `?`."""
    return (field, field.removesuffix(OPTIONAL)) if field.endswith(OPTIONAL) else (field,)


def _value_of(field: str, record: Mapping[str, Any]) -> Any:
    if not field.endswith(OPTIONAL):
        return record[field]
    return next(filter(None, map(record.get, names_in_records(field))), "")
