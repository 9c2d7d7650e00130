"""Times a steady step of the bundled `finetune` config on the CPU beside transformers, in one run.

    python benchmarks/fine_tuning.py PAIRS.jsonl [--peer-python PYTHON_WITH_TORCH]

Both fine-tune the same model in float32, with its dropout, on the same 16 examples a step.
transformers pads each batch to its longest example and uses fused AdamW. Steps alternate, so that
both meet the same noise. They are the last of a run of 1,000, which by then uses all its shapes. A
step in a new shape compiles, and is reported apart.
"""

import argparse
import collections
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

BATCH_SIZE = 16
SURVEYED_STEPS = 1000
SIDES = (("input_ids", "input_segment_ids"), ("target_ids", "decoder_segment_ids"))


def serve_transformers(name: str) -> None:
    """Takes a step for each line of examples, and answers with its seconds."""
    import torch
    import transformers
    from torch.nn.utils.rnn import pad_sequence

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, weight_decay=0.0, fused=True)
    for line in sys.stdin:
        inputs, labels = (
            pad_sequence(list(map(torch.tensor, side)), batch_first=True, padding_value=padding)
            for side, padding in zip(json.loads(line), (0, -100), strict=True)
        )
        began = time.perf_counter()
        model(inputs, inputs != 0, labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(time.perf_counter() - began, flush=True)


def examples_in(batch: dict[str, np.ndarray]) -> list[list[list[int]]]:
    return [
        [
            ids[segments == number].tolist()
            for ids, segments in zip(batch[key], batch[segment_key], strict=True)
            for number in range(1, segments.max() + 1)
        ]
        for key, segment_key in SIDES
    ]


def shape_of(batch: dict[str, np.ndarray]) -> str:
    return "{} x {}/{}".format(*batch["input_ids"].shape, batch["target_ids"].shape[1])


def tpuframe_run(args: argparse.Namespace) -> tuple[list[Any], Iterator[float]]:
    """The batches of the run, the last one first, and the seconds of a step on each."""
    import jax

    from tpuframe import Trainer
    from tpuframe.run import load_config
    from tpuframe.training.optimizer import make_optimizer

    overrides = [f"model.pretrained={args.model}", f"data.train={args.pairs}"]
    overrides += [f"train.global_batch_size={BATCH_SIZE}", "tpu.mixed_precision=false"]
    overrides += [f"train.steps={SURVEYED_STEPS}"]
    config, mesh, _ = load_config("finetune", overrides).placed_on(jax.devices())
    job = config.job(config.context(mesh, BATCH_SIZE))
    batches = list(itertools.islice(job.batches, SURVEYED_STEPS))[::-1]
    trainer = Trainer(job.task, make_optimizer(config.optimizer), config.tpu, mesh=mesh)

    def seconds() -> Iterator[float]:
        began = time.perf_counter()
        for metrics in trainer.steps(batches):
            jax.block_until_ready(metrics)
            yield time.perf_counter() - began
            began = time.perf_counter()

    return batches, seconds()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pairs", help="records with an input and a target")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--steps", type=int, default=12, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve_transformers(args.model)
        return

    command = [args.peer_python, __file__, args.pairs, f"--model={args.model}", "--serve"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        assert peer.stdin is not None and peer.stdout is not None
        batches, steps = tpuframe_run(args)
        segments = [batch[key] for batch in batches for _, key in SIDES]
        fill = sum(map(np.count_nonzero, segments)) / sum(x.size for x in segments)
        shapes = dict(collections.Counter(map(shape_of, batches)))
        print(f"{len(batches):,} steps fill {fill:.1%} of their positions, in the shapes {shapes}")

        compiled, pairs = set(), []
        for batch, ours in zip(batches, steps, strict=False):
            print(json.dumps(examples_in(batch)), file=peer.stdin, flush=True)
            theirs = float(peer.stdout.readline())
            if shape_of(batch) in compiled:
                pairs.append((ours, theirs))
            else:
                compiled.add(shape_of(batch))
                print(f"the first step of {shape_of(batch)} took {ours:.1f} s", flush=True)
            if len(pairs) == args.rounds * args.steps:
                break
    ours, theirs = np.median(np.reshape(pairs, (args.rounds, -1, 2)).mean(1), axis=0)
    times = f"tpuframe {ours:.2f} s, transformers {theirs:.2f} s"
    print(f"a step, as the median of {args.rounds} rounds: {times}, {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
