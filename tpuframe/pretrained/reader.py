"""Brings the tensors of a Hugging Face folder to their shards, under our names."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import numpy as np

from tpuframe.checkpoint.reader import Arrays, Targets
from tpuframe.errors import UserError
from tpuframe.parallel import pod
from tpuframe.pretrained.tensor import Box, Tensors, as_tensor


class Stored(NamedTuple):
    """What transformers calls one of our weights."""

    name: str
    is_transposed: bool = False
    """PyTorch keeps a matrix as [out, in]."""
    loaded_name: str | None = None
    """Its name in the loaded model, by which PEFT knows it, if loading renames it."""


def read_weights(
    source: str, tensors: Tensors, names: Mapping[str, Stored], targets: Targets
) -> Arrays:
    """Every weight in float32, placed as its target is. A host reads only its part of each."""

    def mismatch(fault: str) -> UserError:
        return UserError(
            f"the weights of {source} do not fit its config.json: {fault}. Fetch the model "
            "again, or correct the config."
        )

    def place(name: str, is_transposed: bool, target: jax.ShapeDtypeStruct) -> jax.Array:
        tensor = as_tensor(tensors[name])
        expected = target.shape[::-1] if is_transposed else target.shape
        if tensor.shape != expected:
            raise mismatch(f"{name} has shape {tensor.shape}, not {expected}")
        box = _local_box(target)
        values = tensor.read(box[::-1]).T if is_transposed else tensor.read(box)
        if not np.isfinite(values).all():
            raise UserError(f"{source}: {name} holds NaN or infinity; use another checkpoint.")

        def shard(index: Box | None) -> np.ndarray:
            parts = zip(_bounds(index, target), box, strict=True)
            within = tuple(slice(a - part.start, b - part.start) for (a, b), part in parts)
            return values[within].astype(np.float32, order="C")

        array = jax.make_array_from_callback(target.shape, target.sharding, shard)
        return array.block_until_ready()  # Or the host would run ahead, holding every copy.

    wanted = {stored.name for stored in names.values()}
    faults = [listed("missing", wanted - tensors.keys()), listed("unused", tensors.keys() - wanted)]
    if any(faults):
        raise mismatch("; ".join(filter(None, faults)))

    def place_all() -> Arrays:
        return {name: place(x.name, x.is_transposed, targets[name]) for name, x in names.items()}

    if all(targets[name].sharding.is_fully_addressable for name in names):
        return place_all()
    return pod.on_each(place_all)  # Only one host may meet a fault in its part.


def _bounds(index: Box | None, target: jax.ShapeDtypeStruct) -> list[tuple[int, int]]:
    return [part.indices(size)[:2] for part, size in zip(index or (), target.shape, strict=True)]


def _local_box(target: jax.ShapeDtypeStruct) -> Box:
    """The least box that holds this host's shards."""
    indices = target.sharding.addressable_devices_indices_map(target.shape).values()
    axes = zip(*(_bounds(index, target) for index in indices), strict=True)
    return tuple(slice(min(a for a, _ in axis), max(b for _, b in axis)) for axis in axes)


def listed(kind: str, names: Collection[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return f"{kind}: {', '.join(sorted(names)[:4])}{more}" if names else ""
