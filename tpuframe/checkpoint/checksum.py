"""Checksums of files, and of sharded arrays: computed on their devices, equal on every mesh."""

import base64
import collections
import math
import os
import pathlib
from collections.abc import Callable, Mapping

import google_crc32c
import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import NamedSharding, PartitionSpec

from tpuframe.storage import cloud, is_remote

# Odd multipliers from MurmurHash3's finaliser. Stored checkpoints depend on them.
_MIX_1, _MIX_2 = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)

_BLOCK_BYTES = 1 << 24
# The most that a device copies to sum like arrays together.
_GROUP_BYTES = 1 << 23


def file_checksums(folder: epath.Path, wanted: Callable[[str], bool]) -> dict[str, list[int]]:
    """The size and CRC32C of each wanted file under `folder`, by its relative name."""
    if is_remote(folder):
        listing = cloud().find(str(folder), detail=True).items()
        found = {os.path.relpath(f"gs://{name}", folder): facts for name, facts in listing}
    else:
        files = filter(pathlib.Path.is_file, pathlib.Path(folder).rglob("*"))
        found = {os.path.relpath(file, folder): {"size": file.stat().st_size} for file in files}
    return {
        name: [int(facts["size"]), _crc(folder / name, facts.get("crc32c"))]
        for name, facts in sorted(found.items())
        if facts.get("type") != "directory" and wanted(name)
    }


def _crc(path: epath.Path, listed: str | None) -> int:
    if listed:  # Cloud Storage keeps one for each object, so nothing is downloaded.
        return int.from_bytes(base64.b64decode(listed))
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            crc = google_crc32c.extend(crc, block)
    return crc


def checksums(arrays: Mapping[str, jax.Array]) -> dict[str, int]:
    """A 32-bit sum for each array. Any one changed element changes it."""
    kinds = collections.defaultdict(list)
    for name, x in arrays.items():
        kinds[x.shape, x.dtype, x.sharding].append(name)
    totals = []
    for (shape, dtype, sharding), names in kinds.items():
        size = math.prod(sharding.shard_shape(shape)) * dtype.itemsize
        calls = math.ceil(len(names) / max(_GROUP_BYTES // max(size, 1), 1))
        count = math.ceil(len(names) / calls)
        for group in (names[i : i + count] for i in range(0, len(names), count)):
            filled = group + group[:1] * (count - len(group))  # So that one program serves all.
            totals.append((group, _checksums([arrays[name] for name in filled])))
    sums: dict[str, int] = {}
    for group, found in totals:
        sums |= dict(zip(group, found.addressable_data(0).tolist(), strict=False))
    return {name: sums[name] for name in arrays}


@jax.jit
def _checksums(alike: list[jax.Array]) -> jax.Array:
    """Like arrays share one pass, one collective and one transfer."""
    sums = jax.vmap(_checksum)(jnp.stack(alike))
    mesh = jax.typeof(alike[0]).sharding.mesh
    if mesh.empty or mesh.explicit_axes:
        return sums
    return jax.lax.with_sharding_constraint(sums, NamedSharding(mesh, PartitionSpec()))


def _checksum(x: jax.Array) -> jax.Array:
    if x.dtype == bool:
        x = x.astype(jnp.uint8)
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag])
    words = jax.lax.bitcast_convert_type(x, f"uint{min(x.dtype.itemsize * 8, 32)}")
    index = jnp.zeros((), jnp.uint32)
    for axis, size in enumerate(words.shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
    # Each operation is one-to-one, and wrapping addition does not care how the array is split.
    mixed = (words.astype(jnp.uint32) + (index + 1) * _MIX_1) * _MIX_2
    mixed = (mixed ^ (mixed >> 15)) * _MIX_1
    return jnp.sum(mixed ^ (mixed >> 13), dtype=jnp.uint32)
