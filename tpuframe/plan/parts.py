"""Which part of the model an HLO instruction belongs to, from `jax.named_scope`s."""

import collections
import re

from tpuframe.plan.hlo import Computation, Instruction, Module

PARTS = (
    "embedding",
    "attention_projection",
    "attention_core",
    "mlp",
    "norm",
    "logits_and_loss",
    "optimizer",
)
OTHER = "other"
_MAX_HOPS = 4


def part_of(module: Module, computation: Computation, instruction: Instruction) -> str:
    """A copy that the compiler added has no scope, and is charged to the operation it feeds."""
    for _ in range(_MAX_HOPS):
        if part := _own_part(module, instruction):
            return part
        users = computation.users[instruction.name]
        if not users:
            break
        instruction = users[0]
    return OTHER


def _own_part(module: Module, instruction: Instruction) -> str | None:
    """A fusion's cost follows its matmul, if it has one, whatever else is fused to it."""
    fused = [inner for _, inner in module.fused(instruction)]
    matmuls = [inner for inner in fused if inner.opcode == "convolution"]
    for candidates in (matmuls, [instruction], fused):
        scopes = collections.Counter(filter(None, map(innermost_scope, candidates)))
        if scopes:
            return scopes.most_common(1)[0][0]
    return None


def innermost_scope(instruction: Instruction) -> str | None:
    words = re.split(r"[/();]", instruction.op_name)
    return next((word for word in reversed(words) if word in PARTS), None)
