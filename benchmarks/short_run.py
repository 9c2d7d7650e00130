"""Times a short fine-tuning on the CPU as a whole process, beside transformers, in one run.

    python benchmarks/short_run.py PAIRS.jsonl [--peer-python PYTHON_WITH_TORCH]

Each side starts, reads the pairs and the model, takes 100 steps of 16 examples in float32 with the
model's dropout, saves its weights and its optimizer, and exits. tpuframe runs the bundled
`finetune` with no compiled program in any cache. transformers runs a plain loop, which pads each
batch to its longest example and uses fused AdamW. The two take turns.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

BATCH_SIZE, LONGEST = 16, 128


def fine_tune_in_transformers(args: argparse.Namespace) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.train().parameters(), 3e-4, weight_decay=0.0, fused=True)
    with open(args.pairs, encoding="utf-8") as file:
        pairs = list(map(json.loads, file))
    shuffle, unused = random.Random(0), []
    for _ in range(args.steps):
        while len(unused) < BATCH_SIZE:
            unused += shuffle.sample(pairs, len(pairs))
        chosen, unused = unused[:BATCH_SIZE], unused[BATCH_SIZE:]
        batch = tokenizer(
            [pair["input"] for pair in chosen],
            text_target=[pair["target"] for pair in chosen],
            padding=True,
            truncation=True,
            max_length=LONGEST,
            return_tensors="pt",
        )
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("run")
    tokenizer.save_pretrained("run")
    torch.save(optimizer.state_dict(), "run/optimizer.pt")


def timed(command: list[str]) -> tuple[float, float, str]:
    """Runs a command in an empty folder. Returns its seconds, its CPU seconds and its log."""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    with tempfile.TemporaryDirectory() as folder:
        began, used = time.monotonic(), sum(os.times()[2:4])
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        return time.monotonic() - began, sum(os.times()[2:4]) - used, done.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pairs", type=os.path.abspath, help="a .jsonl of `input` and `target`")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-python", type=os.path.abspath, default=sys.executable)
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        fine_tune_in_transformers(args)
        return

    ours = [sys.executable, "-m", "tpuframe", "train", "finetune", "run_dir=run"]
    ours += [f"model.pretrained={args.model}", f"data.train={args.pairs}"]
    ours += [f"train.steps={args.steps}", f"train.global_batch_size={BATCH_SIZE}"]
    ours += ["tpu.mixed_precision=false"]
    theirs = [args.peer_python, os.path.abspath(__file__), args.pairs, "--peer"]
    theirs += [f"--model={args.model}", f"--steps={args.steps}"]
    commands = {"tpuframe": ours, "transformers": theirs}
    times: dict[str, list[float]] = {side: [] for side in commands}
    for _ in range(args.rounds):
        for side, command in commands.items():
            seconds, used, log = timed(command)
            times[side].append(seconds)
            account = "".join(x for x in log.splitlines() if x.startswith("first step"))
            print(f"{side}: {seconds:.1f} s ({used:.1f} of CPU). {account}", flush=True)
    own, peer = map(statistics.median, times.values())
    print(f"median: tpuframe {own:.1f} s, transformers {peer:.1f} s, {peer / own:.2f}x")


if __name__ == "__main__":
    main()
