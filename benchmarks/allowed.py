"""A decoding step with a million allowed outputs, beside one with none.

    python benchmarks/allowed.py

Every allowed output has the same length, and the free outputs are cut there, so both sides take
the same steps. The ids of the allowed outputs follow Zipf's law, as the words of names do.
"""

import argparse
import statistics
import time

import numpy as np

from tpuframe import generate, load_pretrained
from tpuframe.data import load_tokenizer
from tpuframe.data.ragged import Ragged
from tpuframe.generation.allowed import AllowedOutputs
from tpuframe.models.t5 import GenerationConfig

BATCH, LENGTH = 32, 16
SENTENCE = (
    "translate English to German: On day {} the committee met again in the old town hall, and "
    "talked for hours about the budget for the new bridge over the river."
)


def random_outputs(count: int, vocab_size: int, eos_id: int) -> Ragged:
    ids = np.arange(3, vocab_size)
    rows = np.random.default_rng(0).choice(ids, (count, LENGTH), p=1 / ids / (1 / ids).sum())
    rows[:, -1] = eos_id
    return Ragged.from_lengths(rows.ravel().astype(np.int32), np.full(count, LENGTH))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--outputs", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model, tokenizer = load_pretrained(args.model), load_tokenizer(args.model)
    inputs = [[*tokenizer.encode(SENTENCE.format(day)), tokenizer.eos_id] for day in range(BATCH)]
    allowed = AllowedOutputs(random_outputs(args.outputs, tokenizer.vocab_size, tokenizer.eos_id))
    for beams in (1, 4):
        config = GenerationConfig(beams=beams, max_new_tokens=LENGTH)
        seconds: dict[AllowedOutputs | None, list[float]] = {None: [], allowed: []}
        for _ in range(1 + args.rounds):
            for only, times in seconds.items():
                started = time.perf_counter()
                outputs = generate(model, inputs, config, batch_size=BATCH, allowed=only)
                times.append(time.perf_counter() - started)
                assert {len(ids) for ids in outputs} == {LENGTH}
        free, constrained = (statistics.median(times[1:]) for times in seconds.values())
        print(
            f"beams={beams}: {free:.2f} s with none, {constrained:.2f} s with {args.outputs:,} "
            f"allowed outputs: {constrained / free:.2f}x (first call {seconds[allowed][0]:.1f} s)"
        )


if __name__ == "__main__":
    main()
