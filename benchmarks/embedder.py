"""Trains an embedder beside sentence-transformers, on STS Benchmark and SciFact, in one run.

    python benchmarks/embedder.py STSB_FOLDER SCIFACT_FOLDER [--peer-python PYTHON] [--time-only]

Both start from one model's encoder with mean pooling, and train in float32 with its dropout, on
the same pairs in each step, with in-batch negatives and AdamW. sentence-transformers uses its
MultipleNegativesRankingLoss, pads each batch to its longest text, and has its tokenising left out
of its time. Steps alternate, so that both meet the same noise. A step that compiles is not counted.

STSB_FOLDER has train.csv and test.csv, whose rows are two sentences and a score from 0 to 5.
SCIFACT_FOLDER has corpus.jsonl (id, title, text), and train.jsonl and test.jsonl (query, relevant).
"""

import argparse
import csv
import itertools
import json
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

BATCH_SIZE, LEARNING_RATE, TEMPERATURE = 32, 5e-4, 0.05
LEAST_POSITIVE_SCORE = 4.0
TIMED_STEPS = 10

Encode = Callable[[list[str]], np.ndarray]


class DataSet(NamedTuple):
    name: str
    pairs: list[tuple[str, str]]
    metric: str
    evaluate: Callable[[Encode], float]


def stsb(folder: pathlib.Path) -> DataSet:
    def rows(split: str) -> list[list[str]]:
        with (folder / f"{split}.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.reader(file))

    def spearman(encode: Encode) -> float:
        from scipy.stats import spearmanr

        first, second, scores = map(list, zip(*rows("test"), strict=True))
        return spearmanr((encode(first) * encode(second)).sum(1), np.float64(scores)).statistic

    pairs = [(a, b) for a, b, score in rows("train") if float(score) >= LEAST_POSITIVE_SCORE]
    return DataSet("stsb", pairs, "Spearman", spearman)


def scifact(folder: pathlib.Path) -> DataSet:
    def records(name: str) -> list[dict[str, Any]]:
        with (folder / f"{name}.jsonl").open(encoding="utf-8") as file:
            return list(map(json.loads, file))

    corpus = {x["id"]: f"{x['title']} {x['text']}" for x in records("corpus")}

    def ndcg(encode: Encode) -> float:
        claims, ids = records("test"), np.array(list(corpus))
        scores = encode([x["query"] for x in claims]) @ encode(list(corpus.values())).T
        gains = 1 / np.log2(np.arange(2, 12))
        each = [
            gains
            @ np.isin(ids[np.argsort(-row)[:10]], x["relevant"])
            / gains[: len(x["relevant"])].sum()
            for x, row in zip(claims, scores, strict=True)
        ]
        return float(np.mean(each))

    pairs = [(x["query"], corpus[key]) for x in records("train") for key in x["relevant"]]
    return DataSet("scifact", pairs, "nDCG@10", ndcg)


def serve_sentence_transformers(args: argparse.Namespace) -> None:
    """Answers each line: a step with its seconds, and texts with their vectors."""
    answers, sys.stdout = sys.stdout, sys.stderr  # The libraries print as they are imported.
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    torch.manual_seed(args.seed)
    model = SentenceTransformer(args.model, device="cpu")
    model.max_seq_length = args.length
    loss = MultipleNegativesRankingLoss(model, scale=1 / TEMPERATURE)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    for kind, texts in map(json.loads, sys.stdin):
        if kind == "encode":
            print(json.dumps(model.encode(texts).tolist()), file=answers, flush=True)
            continue
        features = [model.train().preprocess(side) for side in texts]
        began = time.perf_counter()
        loss(features, None).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(time.perf_counter() - began, file=answers, flush=True)


class Ours:
    """The bundled `embedder` config, one step at a time."""

    def __init__(self, args: argparse.Namespace, data: DataSet, file: pathlib.Path) -> None:
        import jax

        from tpuframe import Trainer
        from tpuframe.objectives.contrastive import encoder_inputs
        from tpuframe.run import load_config
        from tpuframe.tasks.text.embedder import Embedder
        from tpuframe.training.optimizer import make_optimizer

        file.write_text(
            "".join(json.dumps({"input": a, "target": b}) + "\n" for a, b in data.pairs)
        )
        steps = args.epochs * len(data.pairs) // BATCH_SIZE
        overrides = [f"model.pretrained={args.model}", f"data.train={file}", f"seed={args.seed}"]
        overrides += [f"train.global_batch_size={BATCH_SIZE}", "tpu.mixed_precision=false"]
        overrides += [
            f"data.input_length={args.length}",
            f"optimizer.learning_rate={LEARNING_RATE}",
        ]
        config = load_config("embedder", overrides)
        config, mesh, _ = config.placed_on(jax.devices())
        job, tokenizer = config.job(config.context(mesh, BATCH_SIZE)), config.open_tokenizer()
        self.batches = list(itertools.islice(job.batches, TIMED_STEPS if args.time_only else steps))
        self._trainer = Trainer(job.task, make_optimizer(config.optimizer), config.tpu, mesh=mesh)
        self._embedder = Embedder(config.data, tokenizer, BATCH_SIZE)
        texts = [text for pair in data.pairs for text in pair]
        inputs = encoder_inputs(tokenizer, tokenizer.encode_many(texts), args.length)
        self._text_of = dict(zip((tuple(ids) for ids in inputs), texts, strict=True))

    def texts_in(self, batch: dict[str, np.ndarray]) -> list[list[str]]:
        """The batch's queries, and its positives."""
        is_token = batch["input_segment_ids"] != 0
        found = [
            self._text_of[tuple(batch["input_ids"][is_token & (batch["places"] == place)])]
            for place in range(2 * BATCH_SIZE)
        ]
        return [found[0::2], found[1::2]]

    def seconds_of_steps(self) -> Iterator[float]:
        import jax

        began = time.perf_counter()
        for metrics in self._trainer.steps(self.batches):
            jax.block_until_ready(metrics)
            yield time.perf_counter() - began
            began = time.perf_counter()

    def encode(self, texts: list[str]) -> np.ndarray:
        return self._embedder.queries(self._trainer.model, texts)


def compare(args: argparse.Namespace, data: DataSet, ours: Ours, ask: Callable[..., Any]) -> None:
    compiled, rounds = set(), []
    for seconds, batch in zip(ours.seconds_of_steps(), ours.batches, strict=True):
        theirs = ask("step", ours.texts_in(batch))
        if batch["input_ids"].shape in compiled:
            rounds.append((seconds, theirs))
        compiled.add(batch["input_ids"].shape)
    own, theirs = np.median(rounds, axis=0)
    print(
        f"{data.name}, median of {len(rounds)} steps: tpuframe {own:.2f} s, "
        f"sentence-transformers {theirs:.2f} s, {theirs / own:.2f}x; shapes {sorted(compiled)}",
        flush=True,
    )
    if args.time_only:
        return

    def score(encode: Encode) -> float:
        def unit_vectors(texts: list[str]) -> np.ndarray:
            vectors = encode(texts)
            return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

        return data.evaluate(unit_vectors)

    own, theirs = score(ours.encode), score(lambda texts: np.array(ask("encode", texts)))
    scores = f"tpuframe {own:.4f}, sentence-transformers {theirs:.4f}"
    print(f"{data.name}, {data.metric} after {len(ours.batches)} steps: {scores}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stsb", type=pathlib.Path)
    parser.add_argument("scifact", type=pathlib.Path)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a text")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=("stsb", "scifact"))
    parser.add_argument("--time-only", action="store_true", help=f"take {TIMED_STEPS} steps")
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve_sentence_transformers(args)
        return

    command = [args.peer_python, *sys.argv, "--serve"]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    for data in (stsb(args.stsb), scifact(args.scifact)):
        if args.only not in (None, data.name):
            continue
        with subprocess.Popen(command, **pipes) as peer, tempfile.TemporaryDirectory() as folder:

            def ask(*request: Any, peer: Any = peer) -> Any:
                print(json.dumps(request), file=peer.stdin, flush=True)
                return json.loads(peer.stdout.readline())

            compare(args, data, Ours(args, data, pathlib.Path(folder, "pairs.jsonl")), ask)


if __name__ == "__main__":
    main()
