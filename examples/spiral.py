"""A model of your own under `tpuframe train`: an MLP that tells the arms of a spiral apart.

From the checkout:
    tpuframe train examples/spiral.yaml
    python examples/spiral.py runs/spiral 0.5 -1.0
"""

import argparse
import dataclasses
from typing import Self

import jax
import numpy as np
import optax
from flax import nnx

from tpuframe import Job, JobContext, Loss, load_weights

ARMS = 3


@dataclasses.dataclass(frozen=True)
class SpiralTask:
    width: int

    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        return nnx.Sequential(
            nnx.Linear(2, self.width, rngs=rngs),
            nnx.relu,
            nnx.Linear(self.width, self.width, rngs=rngs),
            nnx.relu,
            nnx.Linear(self.width, ARMS, rngs=rngs),
        )

    def loss(self, model: nnx.Sequential, batch: dict, key: jax.Array | None) -> Loss:
        logits = model(batch["point"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["arm"])
        correct = logits.argmax(-1) == batch["arm"]
        return Loss(total=losses.sum(), weight=len(losses), metrics={"accuracy": correct.sum()})


class SpiralBatches:
    """This host's rows of each global batch. The state methods make a resume exact and instant."""

    def __init__(self, context: JobContext, stream: int) -> None:
        self.context, self.stream, self.index = context, stream, 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, np.ndarray]:
        context = self.context
        random = np.random.default_rng([context.seed, self.stream, self.index])
        self.index += 1
        arm = random.integers(ARMS, size=context.global_batch_size)
        radius = random.uniform(0.2, 2.0, arm.shape)
        angle = 2 * radius + 2 * np.pi * arm / ARMS + random.normal(0, 0.2, arm.shape)
        point = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
        first = context.process_index * context.local_batch_size
        mine = slice(first, first + context.local_batch_size)
        return {"point": point[mine].astype(np.float32), "arm": arm[mine]}

    def get_state(self) -> int:
        return self.index

    def set_state(self, state: int) -> None:
        self.index = state

    def merge_states(self, states: list[int]) -> int:
        """All hosts stand at one index, so a run can resume on any number of them."""
        return states[0]


def make_job(context: JobContext) -> Job:
    held_out = [next(SpiralBatches(context, stream)) for stream in range(1, 5)]
    return Job(
        task=SpiralTask(context.args["width"]),
        batches=SpiralBatches(context, stream=0),
        evaluate=lambda trainer: trainer.evaluate(held_out),
    )


def classify(run_dir: str, points: np.ndarray) -> np.ndarray:
    """The arm of each of the points, [points, 2], according to a trained run."""
    width = len(load_weights(run_dir)["layers.0.bias"])
    model = load_weights(run_dir, nnx.eval_shape(lambda: SpiralTask(width).build(nnx.Rngs(0))))
    return np.asarray(model(points).argmax(-1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Prints the arm on which a point lies.")
    parser.add_argument("run_dir")
    parser.add_argument("x", type=float)
    parser.add_argument("y", type=float)
    args = parser.parse_args()
    print(classify(args.run_dir, np.array([[args.x, args.y]], np.float32))[0])
