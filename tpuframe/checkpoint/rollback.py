"""Takes a run back to an earlier checkpoint, and finds the one from before a divergence."""

import contextlib
import itertools
import logging
import math
import shlex
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from tpuframe.checkpoint import reader
from tpuframe.checkpoint.claim import claim
from tpuframe.checkpoint.metrics_log import METRICS_FILE, read_metrics
from tpuframe.checkpoint.run_directory import (
    CONFIG_FILE,
    HISTORY_FOLDER,
    MARKER_FILE,
    is_run_directory,
)
from tpuframe.checkpoint.writer import FROZEN_FOLDER
from tpuframe.errors import UserError
from tpuframe.storage import copy_files, names_in

logger = logging.getLogger(__name__)

ROLLED_BACK_FOLDER = "rolled_back"
# With these beside them, the later checkpoints are a run directory of their own.
_COPIED = (
    *(MARKER_FILE, CONFIG_FILE, HISTORY_FOLDER, METRICS_FILE),
    *(FROZEN_FOLDER, "tokenizer", "catalogue", "samples"),
)
_SMOOTHED_LINES = 5


def roll_back(run_dir: epath.Path, step: int) -> epath.Path | None:
    """Moves the checkpoints after `step` to a new folder, which it returns. None if there are none.

    If it is interrupted, no checkpoint is lost, and a second call moves the rest.
    """
    if not is_run_directory(run_dir):
        raise UserError(f"{run_dir} is no run directory: it has no {MARKER_FILE}.")
    with contextlib.ExitStack() as held:
        held.callback(claim(run_dir).release)
        reader.steps_to_try(run_dir, step)  # Raises if there is no such checkpoint.
        manifest = reader.checked_manifest(run_dir, step)
        saved = reader.saved_steps(run_dir)
        if saved[-1] == step:
            return None
        taken = names_in(run_dir / ROLLED_BACK_FOLDER)
        number = next(n for n in itertools.count(1) if str(n) not in taken)
        aside = run_dir / ROLLED_BACK_FOLDER / str(number)
        for name in filter(names_in(run_dir).__contains__, _COPIED):
            copy_files(run_dir / name, aside / name)
        for later in reversed(saved[saved.index(step) + 1 :]):
            reader.move_checkpoint(run_dir, later, aside / "checkpoints" / str(later))
    if (best := manifest["best"]) and best["step"] not in saved:
        message = "the best checkpoint up to step %d was that of step %d, which has been pruned"
        logger.warning(message, step, best["step"])
    return aside


def advice_after_divergence(run_dir: epath.Path) -> str:
    """Names the checkpoint to go back to. Empty if the run has none."""
    saved = reader.saved_steps(run_dir)
    if not saved:
        return ""
    sound = last_sound_step(read_metrics(run_dir))
    # A step's loss is that of the weights before its update, so it vouches for earlier checkpoints.
    earlier = [step for step in saved if step < sound]
    command = shlex.join(["tpuframe", "rollback", str(run_dir), str((earlier or saved[:1])[-1])])
    seen = f"The logged loss was last normal at step {sound}" if sound else "No loss was normal"
    if earlier and earlier[-1] == saved[-1]:
        return f"{seen}, so the same command may resume from the checkpoint of step {saved[-1]}."
    if earlier:
        return (
            f"{seen}, and the same command would resume from step {saved[-1]}, which may be ruined "
            f"already. First go back to step {earlier[-1]}: {command}"
        )
    oldest = f", or try the oldest: {command}" if len(saved) > 1 else "."
    return f"{seen}, so every kept checkpoint may be ruined. Start again in a new run_dir{oldest}"


def last_sound_step(lines: Sequence[Mapping[str, Any]]) -> int:
    """The last logged step whose loss is finite and at most twice the lowest so far; else 0."""
    logged = [(line["step"], line["loss"]) for line in lines if line.get("loss") is not None]
    losses = [loss for _, loss in logged]
    sound, lowest = 0, math.inf
    for end, (step, loss) in enumerate(logged, start=1):
        # A median, so that one easy batch does not set the standard.
        lowest = min(lowest, statistics.median(losses[max(end - _SMOOTHED_LINES, 0) : end]))
        if loss <= lowest + abs(lowest):
            sound = step
    return sound
