"""Estimated cycles and HBM bytes of each Pallas kernel beside XLA's, for the same work.

Nothing runs on a TPU: each program is compiled for one device and costed as `tpuframe plan` costs
a step. The table is Markdown, as docs/kernels.md shows it.

    python benchmarks/kernel_costs.py [--chip v5e] [--only softmax]
"""

import argparse
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpuframe import TPUConfig, kernels
from tpuframe.parallel.chips import CHIPS, format_topology
from tpuframe.parallel.offline import offline_devices
from tpuframe.plan import estimate

SCALE = 0.125
HEADS, HEAD_SIZE = 12, 64
SOFTMAX_SHAPES = ((16, HEADS, 114, 114), (16, HEADS, 512, 512), (1, 1, 16_384, 16_384))
# Batch, length and causality of the self-attentions of T5 base in the planner's cases.
ATTENTION_SHAPES = ((16, 114, True), (16, 512, False), (4, 2048, False))

Case = tuple[str, str, Callable[..., Any], list[jax.ShapeDtypeStruct]]
"""A name, a description of the shape, a function that takes `implementation`, and its operands."""


def softmax_cases() -> Iterator[Case]:
    for shape in SOFTMAX_SHAPES:
        x = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
        mask = jax.ShapeDtypeStruct((shape[0], 1, *shape[2:]), jnp.bool)
        for function, operands in (
            (kernels.scaled_softmax, [x]),
            (kernels.scaled_masked_softmax, [x, mask]),
            (kernels.scaled_upper_triang_masked_softmax, [x]),
            (kernels.scaled_aligned_causal_masked_softmax, [x]),
            (kernels.scaled_softmax_backward, [x, x]),
        ):
            scaled = functools.partial(function, scale=SCALE)
            yield function.__name__, format_topology(shape), scaled, operands


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, table: jax.Array, ids: jax.Array, **options: Any
) -> jax.Array:
    return kernels.flash_attention(q, k, v, table, q_segment_ids=ids, kv_segment_ids=ids, **options)


def attention_and_gradients(*operands: jax.Array, **options: Any) -> Any:
    *inputs, ids, cotangent = operands
    out, pullback = jax.vjp(lambda *xs: attention(*xs, ids, **options), *inputs)
    return out, pullback(cotangent)


def attention_cases() -> Iterator[Case]:
    table = jax.ShapeDtypeStruct((32, HEADS), jnp.float32)
    for batch, length, causal in ATTENTION_SHAPES:
        x = jax.ShapeDtypeStruct((batch, length, HEADS, HEAD_SIZE), jnp.bfloat16)
        operands = [x, x, x, table, jax.ShapeDtypeStruct((batch, length), jnp.int32)]
        shape = format_topology(x.shape) + ", causal" * causal
        yield "flash_attention", shape, functools.partial(attention, causal=causal), operands
        both = functools.partial(attention_and_gradients, causal=causal)
        yield "flash_attention and gradients", shape, both, [*operands, x]


def cost(case: Case, implementation: str, tpu: TPUConfig) -> tuple[float, float]:
    """Cycles, and bytes to and from HBM; infinite if the program does not fit."""
    _, _, function, operands = case
    assert tpu.chip is not None
    mesh = jax.sharding.Mesh(np.array(offline_devices(tpu)[:1]), ("data",))
    sharding = jax.NamedSharding(mesh, jax.P())
    program = jax.jit(functools.partial(function, implementation=implementation))
    with jax.set_mesh(mesh):
        lowered = program.lower(*(x.update(sharding=sharding) for x in operands))
    try:
        found = estimate(lowered.compile(), tpu.chip)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return math.inf, math.inf
    moved = sum(operation.runs * operation.hbm_bytes for operation in found.operations)
    return found.cycles["total"], moved + found.background_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chip", choices=CHIPS, default="v5e")
    parser.add_argument("--only", default="", help="keep the rows whose name or shape has this")
    args = parser.parse_args()
    tpu = TPUConfig(tpu_version=args.chip)

    print(
        "| Operation | Shape | Pallas, k cycles | XLA, k cycles | Pallas, MB | XLA, MB | Faster |"
    )
    print("|---|---|--:|--:|--:|--:|---|")
    for case in (*softmax_cases(), *attention_cases()):
        if args.only not in " ".join(case[:2]):
            continue
        (ours, our_bytes), (xla, xla_bytes) = (cost(case, name, tpu) for name in ("pallas", "xla"))
        figures = (ours / 1e3, xla / 1e3, our_bytes / 1e6, xla_bytes / 1e6)
        cells = ["does not fit" if math.isinf(x) else f"{x:,.0f}" for x in figures]
        winner = f"Pallas {xla / ours:.1f}x" if ours < xla else f"XLA {ours / xla:.1f}x"
        print("|", " | ".join([*case[:2], *cells, winner.removesuffix(" infx")]), "|", flush=True)


if __name__ == "__main__":
    main()
