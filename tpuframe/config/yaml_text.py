"""Reads and writes YAML without its surprises: no silent duplicates, guessed types or bombs."""

import codecs
import json
import re
from typing import Any

import yaml

from tpuframe.config.values import Unquoted
from tpuframe.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000

_NULLS = ("", "~", "null", "Null", "NULL")


def decode(data: bytes, source: str) -> str:
    """The text of a config saved as UTF-8, UTF-16 or Windows-1252."""
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{source}: a config may hold at most {MAX_BYTES // 1024} KiB.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError:
            continue
    raise ConfigError(f"{source}: this is not a text file; save the config as UTF-8.")


def parse(text: str, source: str) -> Any:
    """Dicts, lists, text and None. Bare words come back `Unquoted`."""
    try:
        node = _Composer(_tabs_to_spaces(text, source)).get_single_node()
        return None if node is None else _Builder().build(node, depth=0)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise ConfigError(f"{source}, line {line}: {cause}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{source}, line {line}: remove the control character.") from None
    except (ValueError, OverflowError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(f"{source}: a backslash escape is not valid ({error}).") from None


def dump(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _tabs_to_spaces(text: str, source: str) -> str:
    """Accepts tabs as white space, unless a mix with spaces leaves the nesting ambiguous."""
    try:
        json.loads(text)
        return text.replace("\t", " ")
    except (ValueError, RecursionError):
        pass
    lines = text.split("\n")
    first_style = ""
    for index, line in enumerate(lines):
        content = line.lstrip(" \t")
        indent = line[: len(line) - len(content)]
        if not content or content.startswith("#"):
            lines[index] = line.replace("\t", " ")
            continue
        first_style = first_style or indent[:1]
        if indent and (" \t" in indent or indent[0] != first_style):
            raise ConfigError(
                f"{source}, line {index + 1}: the file is indented with both tabs and spaces, "
                "so its nesting is ambiguous; indent with spaces only."
            )
        content = re.sub(r"^([\w.-]+:|-)[ \t]+", r"\1 ", content) if "\t" in content else content
        if "'" not in content and '"' not in content:
            content = re.sub(r"\t+(?=#|$)", " ", content)
        lines[index] = indent.replace("\t", "    ") + content
    return "\n".join(lines)


def _refusal(mark: yaml.Mark, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _too_deep(mark: yaml.Mark) -> yaml.MarkedYAMLError:
    return _refusal(mark, f"nested more than {MAX_DEPTH} levels deep; flatten it")


class _Composer(yaml.BaseLoader):
    """Stops at the depth limit while reading, before Python's own stack runs out."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _too_deep(self.peek_event().start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Builder:
    """Turns nodes into values, counting what aliases expand to."""

    def __init__(self) -> None:
        self.values = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise _refusal(
                node.start_mark, f"more than {MAX_VALUES:,} values once aliases are expanded"
            )
        if depth > MAX_DEPTH:
            raise _too_deep(node.start_mark)
        if node.tag.rpartition(":")[2] not in ("str", "seq", "map", "int", "float", "bool"):
            raise _refusal(node.start_mark, f"the tag {node.tag} is not supported; remove it")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        if getattr(node, "style", None):
            # JSON writes characters beyond U+FFFF as two escapes.
            return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        return None if node.value in _NULLS else Unquoted(node.value)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            key, mark = key_node.value, key_node.start_mark
            if not isinstance(key, str):
                raise _refusal(mark, "a key must be a plain word")
            if key in lines:
                raise _refusal(mark, f"duplicate key {key!r}, first on line {lines[key]}; keep one")
            lines[key] = mark.line + 1
            value = self.build(value_node, depth + 1)
            if key != "<<":
                own[key] = value
                continue
            for base in reversed(value if isinstance(value, list) else [value]):
                if not isinstance(base, dict):
                    raise _refusal(mark, "`<<` merges keys with values, such as `<<: *defaults`")
                merged.update(base)
        return merged | own


class _Dumper(yaml.SafeDumper):
    """Quotes text that `parse` would take for a number."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        looks_typed = not isinstance(Unquoted(data).guess(), str)
        style = '"' if looks_typed or not data.isprintable() else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)
