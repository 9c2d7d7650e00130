"""The time and memory to open a large event log, beside pyarrow's to read it and sort it.

python benchmarks/event_log.py [--events 20000000] [--rounds 1] [FORM ...]

Opening is all that `tpuframe train sequential` does before it builds the model: it reads, numbers
and sorts the events, finds duplicates and ties, packs the rows and sums the log up. pyarrow reads
the file and sorts its table by user and time. Each runs in a process of its own.
"""

import argparse
import multiprocessing
import pathlib
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet

# With "numbers", ids and times are whole numbers. With "text", they are names and ISO dates.
FORMS = ("numbers.csv", "numbers.parquet", "text.csv", "text.parquet")


def write_log(path: pathlib.Path, count: int) -> None:
    """A user has 20 events on average, items have a long tail, and the rows are in no order."""
    rng = np.random.default_rng(0)
    columns = {
        "user": pyarrow.array(rng.integers(count // 20, size=count)),
        "item": pyarrow.array((rng.random(count) ** 3 * count / 100).astype(np.int64)),
        "time": pyarrow.array(1_700_000_000 + rng.integers(365 * 86400, size=count)),
    }
    if path.stem == "text":
        for name in ("user", "item"):
            digits = columns[name].cast(pyarrow.string())
            columns[name] = pyarrow.compute.binary_join_element_wise(name, digits, "-")
        columns["time"] = columns["time"].cast(pyarrow.timestamp("s"))
    if path.suffix == ".csv":
        options = pyarrow.csv.WriteOptions(quoting_style="none")
        pyarrow.csv.write_csv(pyarrow.table(columns), path, options)
    else:
        pyarrow.parquet.write_table(pyarrow.table(columns), path)


def with_pyarrow(path: pathlib.Path) -> tuple[float, ...]:
    read = pyarrow.csv.read_csv if path.suffix == ".csv" else pyarrow.parquet.read_table
    return measured(lambda: read(path).sort_by([("user", "ascending"), ("time", "ascending")]))


def with_tpuframe(path: pathlib.Path) -> tuple[float, ...]:
    from tpuframe import create_mesh
    from tpuframe.run import load_config

    keys = f"data.train={path}", f"run_dir={path.parent / 'run'}", "optimizer.decay_steps=1000"
    config = load_config("sequential", keys)
    context = config.context(create_mesh(), 32)
    return measured(lambda: config.job(context))


def measured(work: Callable[[], object]) -> tuple[float, ...]:
    """Wall seconds, CPU seconds, and the bytes by which the peak of memory rose."""

    def now() -> np.ndarray:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return np.array([time.monotonic(), time.process_time(), peak * _RSS_UNIT])

    before = now()
    work()
    return tuple(now() - before)


_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", default=FORMS[:1], help=f"of {', '.join(FORMS)}")
    parser.add_argument("--events", type=int, default=20_000_000)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    print(f"{'':16}{'seconds':>24}{'CPU seconds':>24}{'bytes an event':>16}")
    print(f"{'':16}" + f"{'ours':>8}{'pyarrow':>8}{'ratio':>8}" * 2 + f"{'ours':>8}{'pyarrow':>8}")
    for form in args.forms:
        with tempfile.TemporaryDirectory() as folder:
            in_a_new_process(write_log, path := pathlib.Path(folder, form), args.events)
            sides = with_tpuframe, with_pyarrow
            rounds = [[in_a_new_process(x, path) for x in sides] for _ in range(args.rounds)]
        ours, theirs = np.median(rounds, axis=0)
        times = "".join(
            f"{a:8.1f}{b:8.1f}{a / b:8.2f}" for a, b in zip(ours[:2], theirs, strict=False)
        )
        print(
            f"{form:16}{times}{ours[2] / args.events:8.0f}{theirs[2] / args.events:8.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
