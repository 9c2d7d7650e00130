"""Peak memory of `tpuframe train criteo_dcnv2` on made-up lines in Criteo's form, by their number.

python benchmarks/recommender_memory.py [ROWS ...]
"""

import argparse
import os
import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np

BLOCK_ROWS = 10_000
# Small tables and layers, so that the model's memory does not hide the data's.
SMALL_MODEL = "model.embedding_dim=2 model.top_mlp=[8] model.bottom_mlp=[] model.cross_rank=4"
SHORT_RUN = "train.steps=50 train.global_batch_size=512 optimizer.warmup_steps=5"


def write_clicks(path: pathlib.Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    counts = np.array(["", *map(str, range(-2, 1000))], object)
    ids = np.array(["", *(f"{key:08x}" for key in rng.integers(2**32, size=100_000))], object)
    with path.open("w") as file:
        for start in range(0, rows, BLOCK_ROWS):
            size = min(BLOCK_ROWS, rows - start)
            ranks = rng.zipf(1.2, (size, 39)) - 1
            labels = np.where(rng.random(size) < 0.1 + 0.4 * (ranks[:, 13] % 2), "1", "0")
            cells = [labels[:, None], counts[ranks[:, :13] % 1003], ids[ranks[:, 13:] % len(ids)]]
            file.writelines("\t".join(row) + "\n" for row in np.hstack(cells).tolist())


def train(rows: int) -> tuple[float, float, float]:
    """The run's peak resident memory in MB, and its wall and CPU seconds."""
    with tempfile.TemporaryDirectory() as folder:
        write_clicks(path := pathlib.Path(folder, "train.txt"), rows)
        command = [sys.executable, "-m", "tpuframe", "train", "criteo_dcnv2", f"data.train={path}"]
        overrides = [f"run_dir={folder}/run", *SMALL_MODEL.split(), *SHORT_RUN.split()]
        started = time.monotonic()
        with subprocess.Popen([*command, *overrides]) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"training on {rows:,} rows failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return peak, time.monotonic() - started, usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[200_000, 2_000_000])
    results = {rows: train(rows) for rows in parser.parse_args().rows}
    least = results[min(results)][0]
    print(f"{'rows':>10} {'peak MB':>8} {'growth':>7} {'seconds':>8} {'CPU s':>6}")
    for rows, (peak, wall, cpu) in results.items():
        print(f"{rows:>10,} {peak:>8.0f} {peak / least - 1:>7.1%} {wall:>8.0f} {cpu:>6.0f}")


if __name__ == "__main__":
    main()
