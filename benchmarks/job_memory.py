"""Peak memory of `tpuframe generate --out` over 100,000 records and over a million.

    python benchmarks/job_memory.py [--records N N ...]

The model is tiny and writes two tokens, so that the records are all that could grow.
"""

import argparse
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time

MODEL = (
    "model.d_model=8 model.d_ff=8 model.d_kv=4 model.num_heads=1 "
    "model.num_encoder_layers=1 model.num_decoder_layers=1"
)


def tpuframe(words: str, folder: pathlib.Path) -> float:
    """The command's peak resident memory in MiB."""
    process = subprocess.Popen([sys.executable, "-m", "tpuframe", *words.split()], cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: tpuframe {words}")
    return usage.ru_maxrss / 1024


def write_records(path: pathlib.Path, count: int) -> None:
    with path.open("w") as file:
        for index in range(count):
            record = {"id": index, "input": f"row {index:07}", "target": "a", "note": "x" * 100}
            print(json.dumps(record), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--records", type=int, nargs="+", default=[100_000, 1_000_000])
    counts, peaks = parser.parse_args().records, []
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        write_records(folder / "train.jsonl", 64)
        data = "data.train=train.jsonl data.eval=null data.objective=seq2seq data.target_length=8"
        tpuframe(f"train quickstart run_dir=run train.steps=1 {MODEL} {data}", folder)
        for count in counts:
            write_records(folder / "in.jsonl", count)
            started = time.perf_counter()
            job = f"generate run --input in.jsonl --out {count}.jsonl --max-new-tokens 2"
            peaks.append(tpuframe(f"{job} train.global_batch_size=256", folder))
            with (folder / f"{count}.jsonl").open() as file:
                assert sum(1 for _ in file) == count
            print(f"{count:,} records: {peaks[-1]:.0f} MiB, {time.perf_counter() - started:.0f} s")
    print(f"growth from {counts[0]:,} to {counts[-1]:,}: {peaks[-1] / peaks[0] - 1:+.1%}")


if __name__ == "__main__":
    main()
