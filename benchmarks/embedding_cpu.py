"""Times a sparse embedding step on one CPU core beside PyTorch's sparse EmbeddingBag.

A step is: take NumPy ids, look up and sum the bags, and apply Adagrad to the touched rows. For
tpuframe that includes `enqueue`, with its input checks. Both run eagerly, take turns on the same
batches, and must end with the same table. Needs torch:

    python benchmarks/embedding_cpu.py [--rows N] [--steps N]
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

os.environ["JAX_PLATFORMS"] = "cpu"
if hasattr(os, "sched_setaffinity"):  # before the libraries size their thread pools
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import jax
import numpy as np
import torch
from flax import nnx

from tpuframe.embedding import Adagrad, ShardedEmbedding, TableConfig

DIM, BATCH, BAG = 64, 4096, 20
RATE, ACCUMULATOR = 0.1, 0.1
WARM_UP_STEPS = 3

Step = Callable[[np.ndarray, np.ndarray], object]


def draw_ids(rng: np.random.Generator, rows: int, exponent: float) -> np.ndarray:
    """Zipf ranks, spread over the table so that popular rows are not neighbours."""
    return rng.zipf(exponent, BATCH * BAG) % rows * 7919 % rows


def tpuframe_step(rows: int) -> tuple[Step, ShardedEmbedding]:
    table = TableConfig("items", rows, DIM, optimizer=Adagrad(RATE, ACCUMULATOR))
    layer = ShardedEmbedding([table], batch_size=BATCH, rngs=nnx.Rngs(0))
    samples = np.repeat(np.arange(BATCH), BAG)

    def step(ids: np.ndarray, gradients: np.ndarray) -> object:
        batch = layer.enqueue([samples], [ids], None)
        activations = layer(batch)
        layer.apply_gradients(batch, {"items": gradients[:, None]})
        return jax.block_until_ready((activations, layer.tables["items"].get_value()))

    return step, layer


def torch_step(table: np.ndarray) -> tuple[Step, torch.nn.EmbeddingBag]:
    bag = torch.nn.EmbeddingBag.from_pretrained(
        torch.from_numpy(table), freeze=False, mode="sum", sparse=True
    )
    optimizer = torch.optim.Adagrad(
        bag.parameters(), lr=RATE, initial_accumulator_value=ACCUMULATOR, eps=0
    )
    offsets = torch.arange(BATCH) * BAG

    def step(ids: np.ndarray, gradients: np.ndarray) -> object:
        optimizer.zero_grad()
        bag(torch.from_numpy(ids), offsets).backward(torch.from_numpy(gradients))
        return optimizer.step()

    return step, bag


def median_milliseconds(
    contenders: dict[str, tuple[Step, int]], steps: int, exponent: float
) -> dict[str, float]:
    """CPU time, which equals wall time on one idle core and is steadier on a busy one."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for seed in range(WARM_UP_STEPS + steps):
        for name, (step, rows) in contenders.items():
            rng = np.random.default_rng(seed)
            inputs = draw_ids(rng, rows, exponent), rng.standard_normal((BATCH, DIM), np.float32)
            start = time.process_time()
            step(*inputs)
            times[name].append(1e3 * (time.process_time() - start))
    return {name: statistics.median(taken[WARM_UP_STEPS:]) for name, taken in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--zipf", type=float, nargs="+", default=[1.05, 1.2], help="exponents")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()

    ours, layer = tpuframe_step(args.rows)
    theirs, bag = torch_step(layer.get_tables()["items"])
    contenders = {
        "tpuframe": (ours, args.rows),
        "torch": (theirs, args.rows),
        "larger": (tpuframe_step(10 * args.rows)[0], 10 * args.rows),
    }
    print(f"{args.rows:,} x {DIM}, {BATCH:,} bags of {BAG} ids, Adagrad, one core")
    print(f"jax {jax.__version__}, torch {torch.__version__}; median CPU time of a step")
    for exponent in args.zipf:
        ms = median_milliseconds(contenders, args.steps, exponent)
        print(
            f"Zipf {exponent}: tpuframe {ms['tpuframe']:.1f} ms, PyTorch {ms['torch']:.1f} ms "
            f"({ms['tpuframe'] / ms['torch']:.2f}x); ten times the rows {ms['larger']:.1f} ms "
            f"({ms['larger'] / ms['tpuframe']:.2f}x)"
        )
    np.testing.assert_allclose(layer.get_tables()["items"], bag.weight.detach(), atol=1e-4)
    print("The two tables agree to 1e-4.")


if __name__ == "__main__":
    main()
