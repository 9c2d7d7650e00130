"""Reads and writes YAML without its surprises: no silent duplicates, guessed types or bombs."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ruamel import yaml

from tpuframe.charsets import detect_charset
from tpuframe.config.values import Unquoted
from tpuframe.errors import ConfigError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000

_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep; flatten it"
_WORD_TAGS = ("str", "int", "float", "bool", "null", "timestamp", "value", "merge")


def decode(data: bytes, source: str) -> str:
    """The text of a config saved as UTF-8, UTF-16 or Windows-1252."""
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{source}: a config may hold at most {MAX_BYTES // 1024} KiB.")
    if (charset := detect_charset(data)) is None:
        raise ConfigError(f"{source}: this is not a text file; save the config as UTF-8.")
    return re.sub("\r\n?", "\n", data.decode(charset).removeprefix("\ufeff"))


def parse(text: str, source: str) -> Any:
    """Dicts, lists, text and None. Bare words come back `Unquoted`."""
    text, reader = _tabs_to_spaces(text, source), yaml.YAML(typ="safe", pure=True)
    reader.Composer, reader.Constructor = _Composer, _Constructor
    try:
        return reader.load(text)
    except yaml.error.MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise ConfigError(f"{source}, line {line}: {cause}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{source}, line {line}: remove the control character.") from None
    except (ValueError, OverflowError, AssertionError) as error:
        raise ConfigError(f"{source}: an escape or a directive is not valid ({error}).") from None


def dump(values: Any) -> str:
    writer, text = yaml.YAML(typ="safe", pure=True), io.StringIO()
    writer.Representer, writer.default_flow_style, writer.width = _Representer, False, MAX_BYTES
    writer.representer.sort_base_mapping_type_on_output = False
    writer.version = (1, 1)  # `'off'` and `1.0e-05` mean the same to readers of 1.1 and of 1.2.
    writer.dump(values, text)
    return text.getvalue().removeprefix("%YAML 1.1\n---").lstrip()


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


def _refuse(problem: str, at: Any) -> None:
    raise yaml.error.MarkedYAMLError(problem=problem, problem_mark=at.start_mark)


def _check(node: Any, depth: int, count: Iterator[int]) -> None:
    """ruamel.yaml has no limit on aliases, and lets duplicate keys pass beside a `<<`."""
    if depth > MAX_DEPTH:
        _refuse(_TOO_DEEP, node)
    if next(count) > MAX_VALUES:
        _refuse(f"more than {MAX_VALUES:,} values once aliases are expanded", node)
    if node.tag.removeprefix("tag:yaml.org,2002:") not in ("seq", "map", *_WORD_TAGS):
        _refuse(f"the tag {node.tag} is not supported; remove it", node)
    lines: dict[str, int] = {}
    for key, value in node.value if node.id == "mapping" else ():
        if key.id != "scalar":
            _refuse("a key must be a plain word", key)
        if node.flow_style and not key.style and value.value == "":
            key.value = key.value.removesuffix(":")  # ruamel.yaml leaves it on in `{eval:}`.
        if key.value in lines:
            _refuse(f"duplicate key {key.value!r}, first on line {lines[key.value]}; keep one", key)
        lines[key.value], key.style = key.start_mark.line + 1, '"'  # A key is always text.
    for child in () if node.id == "scalar" else node.value:
        _check(child[1] if node.id == "mapping" else child, depth + 1, count)


class _Composer(yaml.composer.Composer):
    """Stops at the depth limit while reading, as deep nesting is slow to scan."""

    level = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.level += 1
        if self.level > MAX_DEPTH:
            _refuse(_TOO_DEEP, self.parser.peek_event())
        node = super().compose_node(parent, index)
        self.level -= 1
        return node


class _Constructor(yaml.SafeConstructor):
    """Leaves the type of a bare word to its field."""

    def construct_document(self, node: Any) -> Any:
        _check(node, 1, itertools.count(1))
        return super().construct_document(node)

    def word(self, node: Any) -> str | None:
        text = self.construct_scalar(node)
        if getattr(node, "style", None):  # JSON writes characters beyond U+FFFF as two escapes.
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
        return None if node.tag.endswith(":null") else Unquoted(text)


class _Representer(yaml.SafeRepresenter):
    """Quotes text that `parse` would take for a number."""

    def text(self, data: str) -> Any:
        is_plain = isinstance(Unquoted(data).guess(), str) and data.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if is_plain else '"')


_Representer.add_representer(str, _Representer.text)
for _tag in _WORD_TAGS:
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.word)
