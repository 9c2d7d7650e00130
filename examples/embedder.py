"""A sentence embedder: a pretrained encoder learns to match the two halves of each document.

python examples/embedder.py --train articles.jsonl --eval held_out.jsonl --run-dir runs/embedder
"""

import argparse
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from tpuframe import (
    Loss,
    TPUConfig,
    TrainConfig,
    Trainer,
    load_pretrained,
    pipeline,
    save_pretrained,
)
from tpuframe.data import Tokenizer, load_tokenizer, read_records

TEMPERATURE = 0.1


class Embedder(nnx.Module):
    def __init__(self, name: str, size: int, rngs: nnx.Rngs) -> None:
        self.backbone = load_pretrained(name).without_decoder()
        self.projection = nnx.Linear(self.backbone.encoder.config.d_model, size, rngs=rngs)

    def __call__(self, ids: jax.Array, mask: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """A unit vector for each row, from the mean of its tokens."""
        states = self.backbone.encode(ids, mask, key)
        vectors = self.projection(states.mean(1, where=mask[..., None] != 0))
        return vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)


class Contrastive:
    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size

    def build(self, rngs: nnx.Rngs) -> Embedder:
        return Embedder(self.name, self.size, rngs)

    def loss(self, model: Embedder, batch: dict, key: jax.Array | None) -> Loss:
        """Each first half picks its second from the whole batch, across all devices."""
        rows, _, length = batch["ids"].shape
        vectors = model(batch["ids"].reshape(-1, length), batch["mask"].reshape(-1, length), key)
        first, second = jnp.unstack(vectors.reshape(rows, 2, -1), axis=1)
        scores, own = first @ second.T / TEMPERATURE, jnp.arange(rows)
        losses = optax.softmax_cross_entropy_with_integer_labels(scores, own)
        return Loss(losses.sum(), rows, {"accuracy": (scores.argmax(-1) == own).sum()})


def halves(path: str, tokenizer: Tokenizer, rows: int, length: int) -> Iterator[dict]:
    """Random batches, [rows, 2, length], of the tokens on each side of a document's middle."""
    documents = [tokenizer.encode(record["text"]) for record in read_records(path, ["text"])]
    documents = [tokens for tokens in documents if len(tokens) >= 2]
    room = length - len(tokenizer.input_start) - len(tokenizer.input_end)
    ids, mask = np.zeros((2, len(documents), 2, length), np.int32)
    for row, tokens in enumerate(documents):
        before, after = np.array_split(tokens, 2)
        for side, half in enumerate([before[-room:], after[:room]]):
            framed = [*tokenizer.input_start, *half, *tokenizer.input_end]
            ids[row, side, : len(framed)], mask[row, side, : len(framed)] = framed, 1
    random = np.random.default_rng(0)
    while True:
        picked = random.choice(len(ids), rows, replace=False)
        yield {"ids": ids[picked], "mask": mask[picked]}


def save(model: Embedder, tokenizer: Tokenizer, folder: str) -> None:
    """The encoder is a stock one, and is exported. The projection is ours, and lies beside it."""
    save_pretrained(model.backbone, tokenizer, folder)
    projection = model.projection
    np.savez(f"{folder}/projection.npz", kernel=projection.kernel[...], bias=projection.bias[...])


def load(folder: str) -> Callable[[list[str]], np.ndarray]:
    """A function from texts to the unit vectors of the model that `save` wrote, [texts, size]."""
    encoder, projection = pipeline(folder), dict(np.load(f"{folder}/projection.npz"))

    def embed(texts: list[str]) -> np.ndarray:
        vectors = encoder.embed(texts) @ projection["kernel"] + projection["bias"]
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    return embed


def main(argv: list[str] | None = None, tpu: TPUConfig | None = None) -> Trainer:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--train", default="builtin:python_docs", help="any file of documents")
    parser.add_argument("--eval", default="builtin:python_docs_eval")
    parser.add_argument("--run-dir", help="where to save, and to resume from")
    parser.add_argument("--out", default=time.strftime("runs/embedder-%Y%m%d-%H%M%S"))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--size", type=int, default=128, help="of an embedding")
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    args = parser.parse_args(argv)

    tokenizer = load_tokenizer(args.model)
    layout = tokenizer, args.batch_size, args.length
    held_out = [batch for _, batch in zip(range(4), halves(args.eval, *layout), strict=False)]
    task, optimizer = Contrastive(args.model, args.size), optax.adam(args.learning_rate)
    trainer = Trainer(task, optimizer, tpu, args.run_dir, train=TrainConfig(steps=args.steps))

    print(f"Held-out accuracy before: {trainer.evaluate(held_out)['accuracy']:.3f}")
    for metrics in trainer.steps(halves(args.train, *layout)):
        if metrics["step"] % 10 == 0:
            print(f"step {metrics['step']}: loss {metrics['loss']:.3f}")
    print(f"Held-out accuracy after: {trainer.evaluate(held_out)['accuracy']:.3f}")
    save(trainer.model, tokenizer, args.out)
    print(f"To embed texts: from examples.embedder import load; load({args.out!r})(texts)")
    return trainer


if __name__ == "__main__":
    main()
