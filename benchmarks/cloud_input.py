"""Times a host's batches from gs:// beside the same from a local disk, with default settings.

    python -m benchmarks.cloud_input TEXT_FILE [--tokenizer T] [--delay 0.04]

Cloud Storage is the tests' emulator, in a process of its own on this machine, and it delays every
request. A batch is 64 rows of span corruption at 512/114, one host's share of 256.
"""

import argparse
import multiprocessing
import os
import tempfile
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.input_pipeline import prepare_corpus, write_corpus
from tests.pods.emulator import BUCKET, Emulator
from tpuframe.data import DataConfig, TrainingBatches, load_tokenizer

MEGABYTES = 48
HOSTS, HOST_ROWS = 4, 64
WARM_UP_BATCHES = 32
# Many windows of every shard, so that rows made ahead of time do not flatter the figure.
TIMED_BATCHES = 96
ROUNDS = 3


def serve(folder: Path, delay: float, parent: Connection) -> None:
    emulator = Emulator(delay=delay)
    for path in filter(Path.is_file, folder.rglob("*")):
        emulator.put(str(path.relative_to(folder)), path.read_bytes())
    parent.send(emulator.environment)
    threading.Event().wait()


def milliseconds_a_batch(path: str, tokenizer: str) -> float:
    config, rows = DataConfig(train=path, input_length=512), HOSTS * HOST_ROWS
    batches = TrainingBatches(
        config, load_tokenizer(tokenizer), seed=0, global_batch_size=rows, process_count=HOSTS
    )
    for _ in range(WARM_UP_BATCHES):
        next(batches)
    began = time.perf_counter()
    for _ in range(TIMED_BATCHES):
        next(batches)
    seconds = time.perf_counter() - began
    batches.close()
    return 1000 * seconds / TIMED_BATCHES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text_file", type=Path, help="UTF-8 text, one document a line")
    parser.add_argument("--tokenizer", default="google-t5/t5-small")
    parser.add_argument("--delay", type=float, default=0.04, help="seconds added to each request")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        raw = write_corpus(args.text_file.read_text("utf-8"), Path(name) / "raw.txt", MEGABYTES)
        corpora = {"raw text": raw, "prepared": prepare_corpus(raw, args.tokenizer)}
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(Path(name), args.delay, theirs), daemon=True).start()
        os.environ.update(ours.recv())
        for label, path in corpora.items():
            places = path, f"gs://{BUCKET}/{Path(path).name}"
            times = [
                [milliseconds_a_batch(x, args.tokenizer) for x in places] for _ in range(ROUNDS)
            ]
            local, cloud = (sorted(column)[ROUNDS // 2] for column in zip(*times, strict=True))
            rate = f"{local / cloud:.0%} of the local rate"
            print(f"{label}: {cloud:.1f} ms a batch from gs://, {local:.1f} ms from disk, {rate}")


if __name__ == "__main__":
    main()
