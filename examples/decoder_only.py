"""A language model over bytes, with RoPE and grouped queries, that trains and then writes.

python examples/decoder_only.py --text book.txt --prompt "It was" --run-dir runs/book

Run it again with another prompt, and it writes with the saved model.
"""

import argparse
from collections.abc import Iterator

import jax
import numpy as np
import optax
from flax import nnx

from tpuframe import Loss, TPUConfig, TrainConfig, Trainer, generate
from tpuframe.data import load_tokenizer, read_records
from tpuframe.layers import LayerConfig, RoPE, TransformerBlockSubmodules, layer_spec
from tpuframe.models.decoder_only import DecoderOnly
from tpuframe.models.t5 import GenerationConfig

TOKENIZER = load_tokenizer("bytes")


class LanguageModelling:
    def __init__(self, width: int, layers: int) -> None:
        self.shape = LayerConfig(width, 4 * width, d_kv=width // 4, num_heads=4, num_kv_heads=2)
        layer = layer_spec("auto", causal=True, rope=RoPE(), scale=self.shape.d_kv**-0.5)
        self.stack = TransformerBlockSubmodules([layer] * layers, shared_bias=False)

    def build(self, rngs: nnx.Rngs) -> DecoderOnly:
        size, eos = TOKENIZER.vocab_size, TOKENIZER.eos_id
        return DecoderOnly(self.shape, self.stack, vocab_size=size, eos_id=eos, rngs=rngs)

    def loss(self, model: DecoderOnly, ids: jax.Array, key: jax.Array | None) -> Loss:
        logits = model(ids[:, :-1], dropout_key=key)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:])
        return Loss(losses.sum(), losses.size)


def windows(path: str, rows: int, length: int) -> Iterator[np.ndarray]:
    """Random cuts of the documents, laid end to end with an EOS after each."""
    documents = (TOKENIZER.encode(record["text"]) for record in read_records(path, ["text"]))
    ids = np.concatenate([np.append(ids, TOKENIZER.eos_id) for ids in documents])
    cuts = np.lib.stride_tricks.sliding_window_view(ids, length + 1)
    random = np.random.default_rng(0)
    while True:
        yield cuts[random.integers(len(cuts), size=rows)]


def main(argv: list[str] | None = None, tpu: TPUConfig | None = None) -> str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", default="builtin:python_docs", help="any file of documents")
    parser.add_argument("--prompt", default="The ")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 is greedy")
    parser.add_argument("--run-dir", help="where to save, and to resume from")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=0.01)
    args = parser.parse_args(argv)

    task = LanguageModelling(args.width, args.layers)
    optimizer = optax.adam(optax.cosine_decay_schedule(args.learning_rate, args.steps))
    trainer = Trainer(task, optimizer, tpu, args.run_dir, train=TrainConfig(steps=args.steps))
    for metrics in trainer.steps(windows(args.text, args.batch_size, args.length)):
        if metrics["step"] % 50 == 0:
            print(f"step {metrics['step']}: loss {metrics['loss']:.3f}")

    settings = GenerationConfig(max_new_tokens=args.length, temperature=args.temperature)
    (new,) = generate(trainer.model, [TOKENIZER.encode(args.prompt)], settings)
    return args.prompt + TOKENIZER.decode(new)


if __name__ == "__main__":
    print(main())
