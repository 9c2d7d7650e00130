"""Describes the public surface. Run from the root of a release, it prints that release's record.

PYTHONPATH=. python path/to/surface.py > surface-COMMIT.json
"""

import argparse
import contextlib
import dataclasses
import dis
import importlib
import inspect
import json
import pathlib
import pkgutil
import re
from unittest import mock

from flax import nnx

from tpuframe import cli
from tpuframe.run import load_config

DOCUMENTED_ELSEWHERE = ["tpuframe.run.train:train"]
PRESETS = ["umt5-small", "t5gemma-2b-2b", "t5gemma-2-270m-270m"]
# Between them, these hold every section of every task, and the keys of every family.
CONFIGS = {
    "quickstart": ["tpu.memory_optimization=custom", "memory={}"],
    "recommender": ["data.sparse_fields=[{fields: user}]"],
    "sequential": ["data.train=events.csv"],
    "examples/spiral.yaml": [],
    **{
        f"finetune {preset}": [f"model.preset={preset}", "data.train=[{path: pairs.csv}]"]
        for preset in PRESETS
    },
}


def _default(value):
    """The same text on every Python, and after a class gains a field."""
    if value is inspect.Parameter.empty:
        return ""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = [
            f"{field.name}={_default(getattr(value, field.name))}"
            for field in dataclasses.fields(value)
            if getattr(value, field.name) != field.default
        ]
        return f"{type(value).__name__}({', '.join(changed)})"
    return getattr(value, "__name__", None) or repr(value)


def parameters(thing):
    """`KIND name=default` for each parameter, or None for what the package does not define."""
    if not callable(thing) or not (getattr(thing, "__module__", "") or "").startswith("tpuframe"):
        return None
    if inspect.isclass(thing) and issubclass(thing, Exception | nnx.Module | nnx.Variable):
        return parameters(thing.__init__)  # Their classes hide it from `signature`.
    if getattr(thing, "_is_protocol", False):
        return None
    found = inspect.signature(thing).parameters.values()
    return [f"{p.kind.name} {p.name}={_default(p.default)}".removesuffix("=") for p in found]


def attributes(cls):
    """What the package's own classes give an instance, in the class body or through `self`."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("tpuframe"):
            names |= {*vars(base), *inspect.get_annotations(base)}
            for method in filter(inspect.isfunction, vars(base).values()):
                code = dis.get_instructions(inspect.unwrap(method))
                names |= {step.argval for step in code if step.opname == "STORE_ATTR"}
    return {name for name in names if name == "__call__" or not name.startswith("_")}


def describe(path):
    """The parameters of `module:name` or `module:Class.attribute`. Raises if it is gone."""
    owner, _, attribute = path.rpartition(".") if "." in path.split(":")[1] else (path, "", "")
    thing = pkgutil.resolve_name(owner)
    if attribute and attribute not in attributes(thing) and not hasattr(thing, attribute):
        raise AttributeError(f"{path} is gone")
    return parameters(getattr(thing, attribute, None) if attribute else thing)


def arguments(command):
    """Each flag and positional argument that a command's --help covers."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        cli.main([*command.split(), "--help"])
    actions = print_help.call_args.args[0]._actions
    positional = [action for action in actions if not action.option_strings]
    return {
        name: {
            "nargs": action.nargs,
            "required": action.required and action.nargs not in ("*", "?"),
            "choices": action.choices and list(action.choices),
        }
        for action in actions
        for name in action.option_strings or [f"argument {positional.index(action) + 1}"]
    }


def keys(values, prefix=""):
    for name, value in values.items():
        yield prefix + name
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                yield from keys(item, f"{prefix}{name}.")


def config_keys(name):
    return sorted(set(keys(load_config(name.split()[0], CONFIGS[name]).to_mapping())))


def _names():
    root = pathlib.Path()
    pages = [root / "README.md", *root.glob("docs/*.md"), *root.glob("examples/*.py")]
    docs = "\n".join(page.read_text() for page in pages)
    documented = {
        "__call__",
        "from_mapping",
        "to_mapping",
        *re.findall(r"(?:[.`]|def )(\w+)", docs),
    }
    paths = list(DOCUMENTED_ELSEWHERE)
    for file in sorted(root.glob("tpuframe/**/*.py")):
        name = ".".join(file.with_suffix("").parts).removesuffix(".__init__")
        if name == "tpuframe.errors":
            paths += [
                f"{name}:{x}" for x in re.findall(r"(?m)^(?:class|def) (\w+)", file.read_text())
            ]
        elif "__all__" in file.read_text():
            paths += [f"{name}:{x}" for x in importlib.import_module(name).__all__]
    for path in paths:
        yield path
        if inspect.isclass(cls := pkgutil.resolve_name(path)):
            yield from (f"{path}.{name}" for name in sorted(attributes(cls) & documented))


if __name__ == "__main__":
    bundled = pathlib.Path("configs")
    record = {
        "names": {path: describe(path) for path in _names()},
        "commands": {command: arguments(command) for command in ["", *cli.COMMANDS]},
        "keys": {name: config_keys(name) for name in CONFIGS},
        "configs": {
            folder.name: sorted(file.stem for file in folder.glob("*.yaml"))
            for folder in (bundled, bundled / "tpu")
        },
    }
    sections = [
        f'"{title}": {{\n' + ",\n".join(f' "{k}": {json.dumps(v)}' for k, v in rows.items()) + "\n}"
        for title, rows in record.items()
    ]
    print("{" + ",\n".join(sections) + "}")
