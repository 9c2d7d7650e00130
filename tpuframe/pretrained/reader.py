"""Brings the tensors of a Hugging Face folder to their shards, under our names."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import numpy as np

from tpuframe.checkpoint.reader import Arrays, Targets
from tpuframe.errors import UserError
from tpuframe.pretrained.tensors import Tensors


class Stored(NamedTuple):
    """What transformers calls one of our weights."""

    name: str
    is_transposed: bool = False
    """PyTorch keeps a matrix as [out, in]."""


def read_weights(
    source: str, tensors: Tensors, names: Mapping[str, Stored], targets: Targets
) -> Arrays:
    """Every weight in float32, placed as its target is. The host holds one at a time."""

    def mismatch(fault: str) -> UserError:
        return UserError(
            f"the weights of {source} do not fit its config.json: {fault}. Fetch the model "
            "again, or correct the config."
        )

    def place(name: str, is_transposed: bool, target: jax.ShapeDtypeStruct) -> jax.Array:
        tensor = tensors[name]()
        expected = target.shape[::-1] if is_transposed else target.shape
        if tensor.shape != expected:
            raise mismatch(f"{name} has shape {tensor.shape}, not {expected}")
        if not np.isfinite(tensor).all():
            raise UserError(f"{source}: {name} holds NaN or infinity; use another checkpoint.")
        values = tensor.T if is_transposed else tensor
        array = jax.make_array_from_callback(
            target.shape, target.sharding, lambda index: values[index].astype(np.float32, order="C")
        )
        return array.block_until_ready()  # Or the host would run ahead, holding every copy.

    wanted = {stored.name for stored in names.values()}
    faults = [listed("missing", wanted - tensors.keys()), listed("unused", tensors.keys() - wanted)]
    if any(faults):
        raise mismatch("; ".join(filter(None, faults)))
    return {name: place(*stored, targets[name]) for name, stored in names.items()}


def listed(kind: str, names: Collection[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return f"{kind}: {', '.join(sorted(names)[:4])}{more}" if names else ""
