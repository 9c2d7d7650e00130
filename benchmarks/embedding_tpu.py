"""Compiles a sparse embedding step for TPU slices, with no TPU, and prints what a device needs.

The step looks up 8,192 bags of 20 ids in a table of 128 columns, and applies Adagrad:

    python benchmarks/embedding_tpu.py [CASE ...]
"""

import argparse
import math
import re
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tpuframe.embedding import Adagrad, ShardedEmbedding, SparseBatch, TableConfig
from tpuframe.parallel.offline import offline_devices
from tpuframe.parallel.tpu_config import TPUConfig

DIM, BATCH, BAG = 128, 8192, 20
COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


class Case(NamedTuple):
    chip: str
    topology: str
    table: TableConfig
    backend: str = "xla"


def adagrad_table(rows: int) -> TableConfig:
    return TableConfig("items", rows, DIM, optimizer=Adagrad(0.1))


CASES = {
    "10m": Case("v5e", "2x4", adagrad_table(10_000_000)),
    "1b": Case("v5e", "16x16", adagrad_table(1_000_000_000)),
    "sparsecore": Case("v6e", "2x4", adagrad_table(10_000_000), "sparsecore"),
}


def compile_step(case: Case) -> Any:
    devices = offline_devices(TPUConfig(tpu_version=case.chip, pod_topology=case.topology))
    mesh = Mesh(np.array(devices), ("devices",))
    options = {"backend": case.backend, "experimental_features": True}
    layer = nnx.eval_shape(
        lambda: ShardedEmbedding([case.table], BATCH, mesh, rngs=nnx.Rngs(0), **options)
    )
    ids = np.random.default_rng(0).integers(case.table.vocabulary_size, size=BATCH * BAG)
    batch = layer.enqueue([np.repeat(np.arange(BATCH), BAG)], [ids])
    graph, state = nnx.split(layer)

    def step(state: nnx.State, batch: SparseBatch) -> tuple[nnx.State, jax.Array]:
        layer = nnx.merge(graph, state)
        loss, gradients = jax.value_and_grad(lambda x: (x["items"] ** 2).mean())(layer(batch))
        layer.apply_gradients(batch, gradients)
        return nnx.state(layer), loss

    def abstract(array: Any) -> jax.ShapeDtypeStruct:
        spec = P("devices") if array.ndim else P()
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    return jax.jit(step, donate_argnums=0).lower(*jax.tree.map(abstract, (state, batch))).compile()


def collective_bytes(compiled: Any) -> int:
    """The larger side of every collective: a gather's result, and a reduce-scatter's operand."""
    num_devices = jax.tree.leaves(compiled.input_shardings)[0].num_devices
    total = 0
    for result, kind in COLLECTIVE.findall(compiled.as_text()):
        for bits, shape in re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", result):
            size = int(bits) // 8 * math.prod(int(side) for side in shape.split(",") if side)
            total += size * num_devices if kind == "reduce-scatter" else size
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    for name in parser.parse_args().cases or CASES:
        case = CASES[name]
        compiled = compile_step(case)
        print(
            f"{case.table.vocabulary_size:,} x {DIM}, {case.backend}, compiled for {case.chip} "
            f"{case.topology}: {compiled.memory_analysis().peak_memory_in_bytes / 1e6:,.0f} MB "
            f"a device, {collective_bytes(compiled) / 1e6:.1f} MB of XLA collectives"
        )


if __name__ == "__main__":
    main()
