"""Measures the input pipeline's speed and memory, for span corruption at 512/114.

    python benchmarks/input_pipeline.py speed  TEXT_FILE [--tokenizer T] [--workers 2 4]
    python benchmarks/input_pipeline.py memory TEXT_FILE [--tokenizer T] [--megabytes 100 1000]

The text file is repeated into a corpus too large to be loaded, in a temporary folder. Tokens are
the input and target positions of the batches that are not padding.
"""

import argparse
import multiprocessing
import re
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from tpuframe.data import DataConfig, TrainingBatches, load_tokenizer
from tpuframe.data.corpus.prepared import prepare

BATCH_SIZE = 128
SPEED_MEGABYTES = 48
# Several windows of every shard, so that rows made ahead of time do not flatter the figure.
WARM_UP_BATCHES = 32
TIMED_BATCHES = 192


def write_corpus(text: str, path: Path, megabytes: int) -> str:
    content = (text.rstrip("\n") + "\n").encode()
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            file.write(content)
    return str(path)


def prepare_corpus(path: str, tokenizer: str) -> str:
    prepare(DataConfig(train=path), load_tokenizer(tokenizer), f"{path}.prepared")
    return f"{path}.prepared"


def open_batches(path: str, tokenizer: str, workers: int = 0) -> TrainingBatches:
    config = DataConfig(train=path, input_length=512, workers=workers)
    return TrainingBatches(config, load_tokenizer(tokenizer), seed=0, global_batch_size=BATCH_SIZE)


def take(batches: TrainingBatches, count: int) -> int:
    tokens = 0
    for _ in range(count):
        batch = next(batches)
        batches.get_state()
        tokens += (batch["input_segment_ids"] > 0).sum() + (batch["decoder_segment_ids"] > 0).sum()
    return int(tokens)


def report_speed(label: str, path: str, tokenizer: str, workers: int) -> None:
    batches = open_batches(path, tokenizer, workers)
    take(batches, WARM_UP_BATCHES)
    cpu, wall = time.process_time(), time.perf_counter()
    millions = take(batches, TIMED_BATCHES) / 1e6
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    batches.close()
    print(f"{label:<26}{workers:>8}{millions / wall:>12.2f}{millions / cpu:>26.2f}", flush=True)


def speed(text: str, folder: Path, args: argparse.Namespace) -> None:
    print(f"{'M tokens':<26}{'workers':>8}{'a second':>12}{'a CPU-second of trainer':>26}")
    forms = {"as given": text, "a sentence a line": re.sub(r"(?<=[.!?]) ", "\n", text)}
    for index, (form, content) in enumerate(forms.items()):
        raw = write_corpus(content, folder / f"{index}.txt", SPEED_MEGABYTES)
        report_speed(f"raw, {form}", raw, args.tokenizer, 0)
        for workers in args.workers if index == 0 else ():
            report_speed(f"raw, {form}", raw, args.tokenizer, workers)
        report_speed(f"prepared, {form}", prepare_corpus(raw, args.tokenizer), args.tokenizer, 0)


def load(path: str, tokenizer: str) -> None:
    # The trainer always has Grain's imports; a corpus of few blocks would otherwise go without.
    import grain  # noqa: F401

    batches = open_batches(path, tokenizer)
    batches.summary()
    take(batches, 2 * WARM_UP_BATCHES)


def own_peak(job: Callable[..., Any], *args: Any) -> float:
    job(*args)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def peak_megabytes(job: Callable[..., Any], *args: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(own_peak, job, *args).result()


def memory(text: str, folder: Path, args: argparse.Namespace) -> None:
    print(f"{'peak MB':<10}{'preparing':>12}{'loading prepared':>18}{'loading raw':>14}")
    for megabytes in args.megabytes:
        raw = write_corpus(text, folder / "corpus.txt", megabytes)
        jobs = ((prepare_corpus, raw), (load, f"{raw}.prepared"), (load, raw))
        peaks = [peak_megabytes(job, path, args.tokenizer) for job, path in jobs]
        print(f"{megabytes:<10}{peaks[0]:>12.0f}{peaks[1]:>18.0f}{peaks[2]:>14.0f}", flush=True)
        shutil.rmtree(f"{raw}.prepared")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["speed", "memory"])
    parser.add_argument("text_file", type=Path, help="UTF-8 text, one document a line")
    parser.add_argument("--tokenizer", default="google-t5/t5-small")
    parser.add_argument("--workers", type=int, nargs="*", default=[1, 2], help="counts to try")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure = speed if args.measure == "speed" else memory
        measure(args.text_file.read_text("utf-8"), Path(folder), args)


if __name__ == "__main__":
    main()
