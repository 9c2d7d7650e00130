"""Instruction schedules of Pallas calls, from a debug dump of libtpu.

libtpu dumps only if told before it loads, and then dumps every operation. So each distinct call is
compiled again, alone, in a child process, and the result is cached on disk by content.
"""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tpuframe.parallel.chips import Chip
from tpuframe.plan.mosaic import KernelCall

logger = logging.getLogger(__name__)

_CACHE_VERSION = 2
_DUMP_FLAGS = (
    "--xla_jf_dump_llo_text=true "
    "--xla_jf_dump_llo_pass_label_regex=original|final_bundles|final_hlo"
)
# The bundles after a branch that run before it takes effect.
_BRANCH_DELAY = 4
_GRID_COUNTER = "iteration index, stage"
_BUNDLE = re.compile(r"^ *(?:0x[0-9a-f]+|0) +([A-Z]*):[ >]*\{", re.MULTILINE)
_BRANCH = re.compile(r"sbr\.rel \(!?%(p\d+)")
_LOOP = re.compile(
    r"loop: start=(\S+), step=(\S+), limit=(\S+)\n(.*?)%(p\d+) = [^\n]*loop exit test", re.DOTALL
)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A kernel's instruction bundles. The chip issues about one a cycle."""

    bundles: int
    """As scheduled: each branch and each loop's body once."""
    bundles_per_step: int
    """With every branch taken and the kernel's own loops weighted by their trip counts."""
    unbounded_loops: int
    """Loops whose trip count is only known when the kernel runs; each is counted once."""
    summary: str
    """The compiler's own totals."""
    utilization: dict[str, float]
    """The share of each unit's slots that the bundles fill."""


def read_schedules(
    calls: Iterable[KernelCall], chip: Chip, compiler_options: Mapping[str, Any]
) -> dict[KernelCall, Schedule]:
    """The schedule of each call for which one can be had.

    Blocks of an array in VMEM are copied by the kernel's own instructions, so of like calls the
    one with the most there stands for all.
    """
    distinct = dict.fromkeys(sorted(calls, key=lambda call: -call.vmem_bytes))
    keys = {call: _content_key(call, chip, compiler_options) for call in distinct}
    schedules = {call: found for call, key in keys.items() if (found := _load(key))}
    missing = {key: call for call, key in keys.items() if call not in schedules}
    if not missing:
        return schedules

    logger.info("reading the schedules of %d kernels", len(missing))
    with tempfile.TemporaryDirectory(prefix="tpuframe-schedules-") as folder:
        errors = _dump(missing, chip, compiler_options, folder)
        for key, call in missing.items():
            try:
                schedules[call] = _parse_files(Path(folder), key)
            except (OSError, ValueError) as error:
                logger.warning("no schedule for the kernel %s: %s", call.name, errors or error)
            else:
                _store(key, schedules[call])
    return schedules


def parse_schedule(summary: str, bundles: str, original: str, utilization: str) -> Schedule:
    """Reads libtpu's four files on a kernel. A format that has changed raises ValueError."""
    total = re.search(r"total scheduled bundles: +(\d+)", summary)
    labels, texts = (_BUNDLE.split(bundles)[start::2] for start in (1, 2))
    if total is None or int(total[1]) != len(labels):
        raise ValueError("the dump's bundles do not add up to its summary")

    trips = _trip_counts(original)
    runs, loop_starts, unbounded = [1] * len(labels), [], 0
    for index, (label, text) in enumerate(zip(labels, texts, strict=True)):
        if label == "LB":
            loop_starts.append(index)
        branch = _BRANCH.search(text)
        if branch and branch[1] in trips and loop_starts:
            body, trip = slice(loop_starts.pop(), index + 1 + _BRANCH_DELAY), trips[branch[1]]
            runs[body] = [count * (trip or 1) for count in runs[body]]
            unbounded += trip is None
    # The loop over the grid is the one that stays open.
    unbounded += max(0, len(loop_starts) - (_GRID_COUNTER in original))
    totals = "\n".join(re.findall(r"\w[\w ]* scheduled bundles: +\d+", summary))
    return Schedule(len(labels), sum(runs), unbounded, totals, _utilization(utilization))


def _trip_counts(original: str) -> dict[str, int | None]:
    """The trip counts of the kernel's own loops, by the predicate that ends each."""
    trips: dict[str, int | None] = {}
    for *bounds, header, predicate in _LOOP.findall(original):
        if _GRID_COUNTER in header:
            continue
        if all(bound.isdecimal() for bound in bounds):
            start, step, limit = map(int, bounds)
            trips[predicate] = len(range(start, limit, step))
        else:
            trips[predicate] = None
    return trips


def _utilization(table: str) -> dict[str, float]:
    lines = [line for line in table.splitlines() if line.strip() and not line.startswith("==")]
    units, capacities, *rows = (line.replace(",", " ").split() for line in lines)
    used = (sum(map(int, column)) for column in zip(*rows, strict=True))
    return {
        unit: round(slots / (int(capacity) * len(rows)), 3)
        for unit, capacity, slots in zip(units, capacities, used, strict=True)
        if slots and int(capacity)
    }


def _parse_files(folder: Path, key: str) -> Schedule:
    names = ("analysis_final_bundles", "final_bundles", "original", "utilization")
    return parse_schedule(*((folder / f"{key}.{name}.txt").read_text() for name in names))


def _dump(
    calls: Mapping[str, KernelCall], chip: Chip, options: Mapping[str, Any], folder: str
) -> str:
    """Fills `folder` with files named after the keys of `calls`; returns the child's last words."""
    job = {
        "chip": chip.name,
        "calls": {key: dataclasses.asdict(call) | {"windows": None} for key, call in calls.items()},
        "compiler_options": dict(options),
        "dumps": folder,
    }
    flags = f"{os.environ.get('LIBTPU_INIT_ARGS', '')} --xla_jf_dump_to={folder} {_DUMP_FLAGS}"
    child = subprocess.run(
        [sys.executable, "-P", "-m", "tpuframe.plan.schedule_worker"],
        input=json.dumps(job),
        env=os.environ | {"LIBTPU_INIT_ARGS": flags.strip()},
        capture_output=True,
        text=True,
    )
    return child.stderr.strip()[-400:]


def _content_key(call: KernelCall, chip: Chip, options: Mapping[str, Any]) -> str:
    compiler = [package.version for package in importlib.metadata.distributions(name="libtpu")]
    flags = os.environ.get("LIBTPU_INIT_ARGS")
    content = (_CACHE_VERSION, compiler, flags, chip.name, sorted(options.items()), call)
    return hashlib.sha256(repr(content).encode()).hexdigest()


def _cache_path(key: str) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "tpuframe", "schedules", f"{key}.json")


def _load(key: str) -> Schedule | None:
    try:
        return Schedule(**json.loads(_cache_path(key).read_text()))
    except (OSError, ValueError, TypeError):
        return None


def _store(key: str, schedule: Schedule) -> None:
    # Without a writable cache the next plan only takes longer.
    with contextlib.suppress(OSError):
        _cache_path(key).parent.mkdir(parents=True, exist_ok=True)
        _cache_path(key).write_text(json.dumps(dataclasses.asdict(schedule)))
