"""Times the bundled `dpo` config on the CPU beside a plain transformers loop, in one run.

    python benchmarks/dpo_step.py PREFERENCES.jsonl [--peer-python PYTHON_WITH_TORCH]

Both train the same model in float32, without dropout, on the same 16 pairs a step, and both run a
frozen copy as the reference. transformers takes the chosen and the rejected outputs as one batch,
padded to its longest example, and uses fused AdamW. Steps alternate, so that both meet the same
noise. They are the last of a run of 1,000, which by then uses all its shapes. A step in a new shape
compiles, and is reported apart.
"""

import argparse
import copy
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

BATCH_SIZE, BETA, LEARNING_RATE, RUN_LENGTH = 16, 0.1, 5e-5, 1000
SEQUENCES = ("input", "chosen", "rejected")


def serve_transformers(name: str, encodes_once: bool) -> None:
    """Takes a step for each line of examples, and answers with its seconds and its loss."""
    import torch
    import transformers
    from torch.nn.functional import cross_entropy, logsigmoid
    from torch.nn.utils.rnn import pad_sequence

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).eval()
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.0, fused=True)

    def margins(model: Any, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        mask = inputs != 0
        if encodes_once:
            given = {"encoder_outputs": (model.encoder(inputs, mask)[0].repeat(2, 1, 1),)}
        else:
            given = {"input_ids": inputs.repeat(2, 1)}
        shifted = model.prepare_decoder_input_ids_from_labels(labels)
        logits = model(
            **given, attention_mask=mask.repeat(2, 1), decoder_input_ids=shifted, use_cache=False
        ).logits
        losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        chosen, rejected = (-losses.view_as(labels).sum(1)).chunk(2)
        return chosen - rejected

    for line in sys.stdin:
        inputs, chosen, rejected = (list(map(torch.tensor, side)) for side in json.loads(line))
        inputs = pad_sequence(inputs, batch_first=True)
        labels = pad_sequence(chosen + rejected, batch_first=True, padding_value=-100)
        began = time.perf_counter()
        gain = margins(model, inputs, labels) - margins(reference, inputs, labels)
        loss = -logsigmoid(BETA * gain).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(time.perf_counter() - began, loss.item(), flush=True)


def examples_in(batch: dict[str, np.ndarray]) -> list[list[list[int]]]:
    return [
        [
            ids[segments == number].tolist()
            for ids, segments in zip(batch[f"{x}_ids"], batch[f"{x}_segment_ids"], strict=True)
            for number in range(1, segments.max() + 1)
        ]
        for x in SEQUENCES
    ]


def shape_of(batch: dict[str, np.ndarray]) -> str:
    lengths = "/".join(str(batch[f"{name}_ids"].shape[1]) for name in SEQUENCES)
    return f"{len(batch['input_ids'])} x {lengths}"


def tpuframe_run(args: argparse.Namespace) -> tuple[list[Any], Iterator[tuple[float, float]]]:
    """The batches of the run, and the seconds and the loss of each of its steps."""
    import jax

    from tpuframe import Trainer
    from tpuframe.run import load_config
    from tpuframe.training.optimizer import make_optimizer

    overrides = [f"model.pretrained={args.model}", f"data.train={args.pairs}"]
    overrides += [f"data.prefix={json.dumps(args.prefix)}", f"dpo.beta={BETA}"]
    overrides += [f"optimizer.learning_rate={LEARNING_RATE}", "optimizer.clip_norm=1"]
    overrides += [f"train.global_batch_size={BATCH_SIZE}", "tpu.mixed_precision=false"]
    overrides += [f"train.steps={RUN_LENGTH}"]
    config, mesh, _ = load_config("dpo", overrides).placed_on(jax.devices())
    job = config.job(config.context(mesh, BATCH_SIZE))
    batches = list(itertools.islice(job.batches, RUN_LENGTH - args.steps, RUN_LENGTH))
    trainer = Trainer(job.task, make_optimizer(config.optimizer), config.tpu, mesh=mesh)

    def steps() -> Iterator[tuple[float, float]]:
        began = time.perf_counter()
        for metrics in trainer.steps(batches):
            jax.block_until_ready(metrics)
            yield time.perf_counter() - began, float(metrics["loss"])
            began = time.perf_counter()

    return batches, steps()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pairs", help="records with an input, a chosen and a rejected output")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--prefix", default="translate English to German: ")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument(
        "--peer-encodes-once", action="store_true", help="as tpuframe does; a plain loop does not"
    )
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve_transformers(args.model, args.peer_encodes_once)
        return

    command = [args.peer_python, __file__, *sys.argv[1:], "--serve"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        assert peer.stdin is not None and peer.stdout is not None
        compiled, rounds = set(), []
        for batch, (ours, our_loss) in zip(*tpuframe_run(args), strict=True):
            print(json.dumps(examples_in(batch)), file=peer.stdin, flush=True)
            theirs, their_loss = map(float, peer.stdout.readline().split())
            shape = shape_of(batch)
            note = "" if shape in compiled else ", with its compile"
            rounds += [(ours, theirs)] * (shape in compiled)
            compiled.add(shape)
            print(
                f"{shape}: tpuframe {ours:.2f} s{note}, transformers {theirs:.2f} s; "
                f"losses {our_loss:.4f} and {their_loss:.4f}",
                flush=True,
            )
    ours, theirs = np.transpose(rounds)
    times = f"tpuframe {np.median(ours):.2f} s, transformers {np.median(theirs):.2f} s"
    print(f"median of {len(rounds)} steps: {times}; median ratio {np.median(theirs / ours):.2f}x")


if __name__ == "__main__":
    main()
