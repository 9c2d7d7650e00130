"""How a sparse embedding step grows with the devices and with the number of tables, on a CPU.

    python benchmarks/embedding_scaling.py traffic [--devices N ...]
    python benchmarks/embedding_scaling.py tables [--rows N] [--examples N]

`traffic` prints a device's collective bytes for 128 examples of 2 ids a device and width 64. Each
collective of the compiled step counts by its larger side, and one in a loop by the rounds that
the step is seen to take. `tables` times 26 like tables beside one of their total size, on 4
devices: creation, tracing with compiling, and a step with its `enqueue`.
"""

import argparse
import functools
import math
import os
import re
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tpuframe.embedding import Adagrad, ShardedEmbedding, SparseBatch, TableConfig, routing

DIM, TABLES = 64, 26
COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\((.*)"
)


def make_layer(tables: list[TableConfig], examples: int, devices: int) -> ShardedEmbedding:
    mesh = Mesh(np.array(jax.devices()[:devices]), ("devices",))
    return ShardedEmbedding(tables, examples * devices, mesh, rngs=nnx.Rngs(0))


def make_step(layer: ShardedEmbedding) -> Any:
    graph = nnx.graphdef(layer)

    def loss(activations: dict[str, jax.Array]) -> jax.Array:
        return sum((x**2).sum() for x in activations.values())

    def step(state: nnx.State, batch: SparseBatch) -> nnx.State:
        layer = nnx.merge(graph, state)
        layer.apply_gradients(batch, jax.grad(loss)(layer(batch)))
        return nnx.state(layer)

    return jax.jit(step, donate_argnums=0)


def collectives(layer: ShardedEmbedding, batch: SparseBatch) -> list[tuple[int, bool]]:
    """The bytes of each, and whether it is in a loop. The ids start split, as on a pod."""
    mesh = layer.step.get_value().sharding.mesh
    batch = jax.device_put(batch, NamedSharding(mesh, P("devices")))
    text = make_step(layer).lower(nnx.state(layer), batch).compile().as_text()
    found = []
    for result, kind, rest in COLLECTIVE.findall(text):
        shapes = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", result)
        size = sum(int(b) // 8 * math.prod(map(int, re.findall(r"\d+", s))) for b, s in shapes)
        found.append((size * (mesh.size if kind == "reduce-scatter" else 1), "/while/" in rest))
    return found


def count_rounds(layer: ShardedEmbedding, batch: SparseBatch) -> int:
    """Runs the lookup, whose rounds are the update's too, and counts its agreements."""
    calls: list[None] = []
    pmin = jax.lax.pmin

    def counted(*arguments: Any) -> jax.Array:
        jax.debug.callback(lambda: calls.append(None))
        return pmin(*arguments)

    jax.clear_caches()
    with mock.patch.object(jax.lax, "pmin", counted):
        jax.block_until_ready(layer(batch))
    jax.effects_barrier()
    jax.clear_caches()
    return len(calls) // layer.step.get_value().sharding.num_devices


def traffic(devices: int, draw: Callable[[int], np.ndarray]) -> int:
    table = TableConfig("t", 1_000_000, DIM, optimizer=Adagrad(0.1), init_stddev=0)
    layer = make_layer([table], 128, devices)
    batch = layer.enqueue([np.arange(256 * devices) // 2], [draw(256 * devices)])
    found = collectives(layer, batch)
    rounds = count_rounds(layer, batch) if any(looped for _, looped in found) else 0
    return sum(size * (rounds if looped else 1) for size, looped in found)


def print_traffic(counts: list[int]) -> None:
    jax.config.update("jax_num_cpu_devices", max(counts))
    random = np.random.default_rng(0)
    uniform = functools.partial(random.integers, 0, 1_000_000)
    # NumPy's own Zipf has no upper end, and its huge draws share their low bits, and so a shard.
    weights = np.arange(1, 1_000_001) ** -1.05
    zipf = functools.partial(random.choice, 1_000_000, p=weights / weights.sum())
    print("devices  uniform MB  Zipf 1.05 MB  without routing MB")
    for devices in counts:
        sizes = [traffic(devices, uniform), traffic(devices, zipf)]
        with mock.patch.object(routing, "moves_fewer_bytes", return_value=False):
            sizes.append(traffic(devices, uniform))
        print(f"{devices:7} {sizes[0] / 1e6:11.2f} {sizes[1] / 1e6:13.2f} {sizes[2] / 1e6:19.2f}")


def time_tables(count: int, rows: int, examples: int) -> dict[str, float]:
    size, features = rows * TABLES // count, TABLES // count
    tables = [TableConfig(f"t{n}", size, DIM, features, Adagrad(0.1)) for n in range(count)]
    ids = np.random.default_rng(0).integers(size, size=(50, count, 4 * examples * features))
    jax.clear_caches()
    began = time.perf_counter()
    layer = jax.block_until_ready(make_layer(tables, examples, 4))
    created = time.perf_counter()
    state = nnx.state(layer)
    step = make_step(layer).lower(state, layer.enqueue(None, ids[0])).compile()
    compiled, times = time.perf_counter(), []
    for batch in ids:
        start = time.perf_counter()
        state = jax.block_until_ready(step(state, layer.enqueue(None, batch)))
        times.append(time.perf_counter() - start)
    return {
        "creation, s": created - began,
        "compile, s": compiled - created,
        "step, ms": 1e3 * statistics.median(times),
        "collectives": len(COLLECTIVE.findall(step.as_text())),
    }


def print_tables(rows: int, examples: int) -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    # The first warms the compiler up.
    _, one, many = (time_tables(count, rows, examples) for count in (1, 1, TABLES))
    print(f"{'':12} {'1 table':>8} {f'{TABLES} tables':>10}  ratio")
    for name in one:
        print(f"{name:12} {one[name]:8.2f} {many[name]:10.2f}  {many[name] / one[name]:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["traffic", "tables"])
    parser.add_argument("--devices", type=int, nargs="+", default=[8, 16, 64, 256])
    parser.add_argument("--rows", type=int, default=40_000, help="of each table")
    parser.add_argument("--examples", type=int, default=128, help="on each device")
    args = parser.parse_args()
    if args.what == "traffic":
        print_traffic(args.devices)
    else:
        print_tables(args.rows, args.examples)


if __name__ == "__main__":
    main()
