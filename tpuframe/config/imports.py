"""Python objects that a config names as `package.module:name`."""

import importlib
import os
import re
import sys
from typing import Any

from tpuframe.errors import ConfigError, suggestion


def is_import_path(text: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", text))


def import_named(key: str, path: str) -> Any:
    """The object at `path`, which is the value of the config's `key`."""
    module_name, _, name = path.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # A console script does not look there by itself.
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        message = f"no module {module_name!r}; install it, or run from the folder that holds it."
        if module_name.endswith(".py"):
            message = f"no module {module_name!r}; name it without .py."
        raise ConfigError([(key, message)]) from None
    if not hasattr(module, name):
        raise ConfigError([(key, f"{module_name} has no {name!r}.{suggestion(name, dir(module))}")])
    return getattr(module, name)
