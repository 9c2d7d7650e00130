"""Trains the bundled `reranker` config on TREC-QA, and reports its MAP on the test questions.

    python benchmarks/reranker.py TRECQA_FOLDER RUN_DIR [KEY=VALUE ...]

The folder has train.csv and test.csv, with the columns qtext, label and atext. Only questions that
have both right and wrong sentences count, as is usual. The same command resumes a stopped run.
"""

import argparse
import csv
import json
import pathlib
import time

import numpy as np

from tpuframe import cli, load_pretrained
from tpuframe.data import DataConfig, load_tokenizer
from tpuframe.tasks.text.reranker import Reranker

SETTINGS = (
    "model.pretrained=google/flan-t5-small",
    "data.negative_field=negatives",
    "data.input_length=128",
    "train.epochs=1",
    "tpu.mixed_precision=false",
)


def questions_in(file: pathlib.Path) -> list[dict]:
    found: dict[str, dict] = {}
    with file.open(newline="", encoding="utf-8") as rows:
        for row in csv.DictReader(rows):
            empty = {"input": row["qtext"], "target": [], "negatives": []}
            side = "target" if row["label"] == "1" else "negatives"
            found.setdefault(row["qtext"], empty)[side].append(row["atext"])
    return [x for x in found.values() if x["target"] and x["negatives"]]


def mean_average_precision(run_dir: pathlib.Path, questions: list[dict]) -> float:
    """The wrong sentences are listed first, so that a tie counts against the model."""
    pairs = [(x["input"], text) for x in questions for text in x["negatives"] + x["target"]]
    reranker = Reranker(DataConfig(), load_tokenizer(run_dir), batch_size=32)
    scores = iter(reranker.scores(load_pretrained(run_dir), *zip(*pairs, strict=True)))
    precisions = []
    for x in questions:
        own = np.fromiter(scores, float, len(x["negatives"]) + len(x["target"]))
        ranks = 1 + np.flatnonzero(np.argsort(-own, kind="stable") >= len(x["negatives"]))
        precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
    return float(np.mean(precisions))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("run_dir", type=pathlib.Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()

    file = args.run_dir.with_suffix(".jsonl")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(x) + "\n" for x in questions_in(args.folder / "train.csv")))
    began = time.perf_counter()
    words = [*SETTINGS, f"data.train={file}", f"run_dir={args.run_dir}", *args.overrides]
    if status := cli.main(["train", "reranker", *words]):
        raise SystemExit(status)
    minutes, test = (time.perf_counter() - began) / 60, questions_in(args.folder / "test.csv")
    found = mean_average_precision(args.run_dir, test)
    print(f"trained in {minutes:.1f} minutes; MAP {found:.4f} over {len(test)} test questions")


if __name__ == "__main__":
    main()
