"""The config that held from each step of a run."""

import logging
from typing import Any

from etils import epath

from tpuframe.checkpoint.run_directory import CONFIG_FILE, HISTORY_FOLDER
from tpuframe.config import Section, yaml_text
from tpuframe.config.sources import flattened, read_values
from tpuframe.errors import UserError
from tpuframe.storage import names_in, write_atomically
from tpuframe.tasks.config import RunConfig

logger = logging.getLogger(__name__)

# Sections that set how long a run goes on and where, but not what a step computes.
_ROUTINE = ("train.", "tpu.", "mesh.", "memory", "eval.", "generate.")


def held_config(run_dir: epath.Path, step: int, like: RunConfig) -> RunConfig | None:
    """The config with which the run took `step`, if it took it and the record can be read."""
    first = max((first for first in _first_steps(run_dir) if first <= step), default=None)
    file = run_dir / CONFIG_FILE if first is None else _file(run_dir, first)
    if not (step and file.exists()):
        return None
    try:
        return type(like).from_mapping(read_values(file))
    except UserError as error:
        logger.debug("%s is no config of this task: %s", file, error)
        return None


def changes(before: RunConfig | None, now: RunConfig) -> dict[str, str]:
    """A sentence for each key that differs."""
    if before is None:
        return {}
    old, new = (dict(flattened(config.to_mapping())) for config in (before, now))
    return {
        key: f"{key} was {_shown(old.get(key))}, and is now {_shown(new.get(key))}"
        for key in old | new
        if key != "run_dir" and old.get(key) != new.get(key)
        if key not in old or _was_written(before, key)
    }


def record(run_dir: epath.Path, step: int, config: RunConfig) -> None:
    """Writes the config of the steps after `step`, and names what it changes."""
    folder, latest = run_dir / HISTORY_FOLDER, run_dir / CONFIG_FILE
    before, text = held_config(run_dir, step, config), yaml_text.dump(config.to_mapping())
    folder.mkdir(exist_ok=True)
    firsts = _first_steps(run_dir)
    if step and not firsts and latest.exists():  # A run from before the history was kept.
        write_atomically(_file(run_dir, 1), latest.read_bytes())
    for first in firsts:
        if first > step:  # Those steps are about to be taken again.
            _file(run_dir, first).unlink()
    if before is None or before.to_mapping() != config.to_mapping():
        write_atomically(_file(run_dir, step + 1), text)
    write_atomically(latest, text)
    if changed := changes(before, config):
        level = logging.INFO if all(k.startswith(_ROUTINE) for k in changed) else logging.WARNING
        lines = "".join(f"\n  {line}" for line in changed.values())
        message = "from step %d the config differs, as %s records:%s"
        logger.log(level, message, step + 1, _file(run_dir, step + 1), lines)


def _was_written(section: Any, key: str) -> bool:
    """A key that is newer than the run has a default there, which says nothing of the run."""
    name, _, rest = key.partition(".")
    if not isinstance(section, Section):
        return True
    return name in section.given_keys and (not rest or _was_written(getattr(section, name), rest))


def _file(run_dir: epath.Path, first_step: int) -> epath.Path:
    return run_dir / HISTORY_FOLDER / f"{first_step}.yaml"


def _first_steps(run_dir: epath.Path) -> list[int]:
    names = (name.partition(".") for name in names_in(run_dir / HISTORY_FOLDER))
    return [int(stem) for stem, _, suffix in names if stem.isdecimal() and suffix == "yaml"]


def _shown(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else value
