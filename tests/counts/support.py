"""Holds a program's TPU counts to those in the JSON file beside its test module.

To accept new counts, run `RECORD_COUNTS=1 python -m pytest tests/counts` and commit the files.
"""

import json
import os
from pathlib import Path

RECORD = "RECORD_COUNTS=1 python -m pytest tests/counts"

# Versions of JAX spell the same arithmetic a little differently. All other figures are exact.
_ALLOWED_GROWTH = {"operations": 0.05, "bytes written": 0.05}


def figures(counts):
    """What is held of a `Counts`. Less of each is better, and a figure that is absent is 0."""
    stored = (op for op in counts.operations if op.kind not in ("broadcast", "iota", "reshape"))
    written = [(op.runs, sum(array.bytes for array in op.instruction.results)) for op in stored]
    found = {
        **{f"{dtype} matmul FLOPs": n for dtype, n in counts.flops.items()},
        **{f"{kind} bytes": n for kind, n in counts.collective_bytes_by_kind.items()},
        **{f"{kind}s": n for kind, n in counts.collectives_by_kind.items()},
        "gathers": counts.gathers,
        "scatters": counts.scatters,
        "sorts": counts.sorts,
        "cumulative scans": counts.cumulative_scans,
        "Pallas calls": counts.opcodes.get("tpu_custom_call", 0),
        "bytes of the largest array": max(array.bytes for array in counts.largest_arrays(1)),
        "operations": sum(runs for runs, _ in written),
        "bytes written": sum(runs * size for runs, size in written),
    }
    return {name: n for name, n in found.items() if n}


def growth(recorded, current):
    """A line for each figure that has grown."""
    return [
        f"{name} grew from {recorded.get(name, 0):,} to {n:,}"
        for name, n in current.items()
        if n > recorded.get(name, 0) * (1 + _ALLOWED_GROWTH.get(name, 0))
    ]


def check_counts(test_file, program, counts):
    """Fails if the program has more of anything than is recorded for it beside `test_file`."""
    __tracebackhide__ = True
    path, current = Path(test_file).with_suffix(".json"), figures(counts)
    programs = json.loads(path.read_text()) if path.exists() else {}
    if os.environ.get("RECORD_COUNTS") == "1":
        path.write_text(json.dumps(programs | {program: current}, indent=2, sort_keys=True) + "\n")
    elif program not in programs:
        raise AssertionError(f"{path.name} has no counts for {program!r}; run `{RECORD}`.")
    elif lines := growth(programs[program], current):
        advice = f"If that is worth its cost, run `{RECORD}` and say why in the commit."
        raise AssertionError("\n  ".join([f"Counted for a TPU, in {program!r}:", *lines, advice]))
