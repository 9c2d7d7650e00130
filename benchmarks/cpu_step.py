"""Times a t5-small AdamW step on the CPU beside transformers with PyTorch, in one run.

Needs torch and transformers next to tpuframe. Both sides start from random weights and take the
same batch of 8 rows at 128/32 with no dropout. Rounds alternate, so that both meet the same noise.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers

from tpuframe import TPUConfig, Trainer
from tpuframe.layers import Execution
from tpuframe.models.t5 import T5Config
from tpuframe.tasks.text.task import TextTask

ROWS, INPUT_LENGTH, TARGET_LENGTH = 8, 128, 32
LEARNING_RATE = 1e-4

Step = Callable[[], float]


def tpuframe_step(inputs: np.ndarray, targets: np.ndarray, mixed_precision: bool) -> Step:
    batch = {
        "input_ids": inputs,
        "input_segment_ids": np.ones_like(inputs),
        "decoder_input_ids": np.pad(targets[:, :-1], [(0, 0), (1, 0)]),
        "decoder_segment_ids": np.ones_like(targets),
        "target_ids": targets,
    }
    execution = Execution(dtype=jnp.bfloat16 if mixed_precision else jnp.float32)
    task = TextTask(T5Config.preset("t5-small", dropout_rate=0), execution=execution)
    tpu = TPUConfig(mixed_precision=mixed_precision, memory_optimization="speed")
    trainer = Trainer(task, optax.adamw(LEARNING_RATE), tpu)
    steps = trainer.steps(itertools.repeat(batch))

    def step() -> float:
        loss = next(steps)["loss"]
        jax.block_until_ready(trainer.model)
        return float(loss)

    return step


def pytorch_step(inputs: np.ndarray, targets: np.ndarray, mixed_precision: bool) -> Step:
    config = transformers.T5Config(dropout_rate=0.0, decoder_start_token_id=0, use_cache=False)
    model = transformers.T5ForConditionalGeneration(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    input_ids, labels = torch.tensor(inputs).long(), torch.tensor(targets).long()

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed_precision):
            loss = model(input_ids, torch.ones_like(input_ids), labels=labels).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def seconds(step: Step) -> float:
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def best_matmul_rate() -> float:
    """Float32 FLOP/s in the fastest of several large matmuls, from either library."""
    size = 2048
    ours, theirs = jnp.ones((size, size)), torch.ones(size, size)
    products = [lambda: float((ours @ ours)[0, 0]), lambda: float((theirs @ theirs)[0, 0])]
    return 2 * size**3 / min(seconds(product) for product in 10 * products)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    args = parser.parse_args()
    random = np.random.default_rng(0)
    ids = [random.integers(2, 32000, (ROWS, n), np.int32) for n in (INPUT_LENGTH, TARGET_LENGTH)]
    for dtype in args.dtypes:
        sides = [make(*ids, dtype == "bfloat16") for make in (tpuframe_step, pytorch_step)]
        rounds = [[seconds(step) for step in sides] for _ in range(1 + args.rounds)]
        ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))  # The first compiles.
        print(f"{dtype}: tpuframe {ours:.2f} s, PyTorch {theirs:.2f} s, {theirs / ours:.2f}x")
    flops = ROWS * T5Config.preset("t5-small").training_flops(INPUT_LENGTH, TARGET_LENGTH)
    rate = best_matmul_rate()
    print(f"float32 matmuls alone: {flops / rate:.2f} s at the best rate, {rate / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
