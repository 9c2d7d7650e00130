"""A run keeps the rules by which it first found and read its files."""

from typing import Literal

from tpuframe.checkpoint.reader import saved_steps
from tpuframe.checkpoint.run_directory import CONFIG_FILE, is_run_directory
from tpuframe.config.sources import read_values
from tpuframe.config.values import untyped
from tpuframe.storage import to_path


def saved_reader_version(run_dir: str) -> Literal[1, 2] | None:
    """The `data.reader_version` of a run that has a checkpoint to resume from."""
    path = to_path(run_dir)
    if not (is_run_directory(path) and (path / CONFIG_FILE).exists() and saved_steps(path)):
        return None
    saved = untyped(read_values(path / CONFIG_FILE))
    return saved.get("data", {}).get("reader_version", 1)
