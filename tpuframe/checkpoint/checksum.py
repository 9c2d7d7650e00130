"""Checksums of files, and of sharded arrays: computed on their devices, equal on every mesh."""

import base64
import os
import pathlib
from collections.abc import Callable, Mapping

import google_crc32c
import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from tpuframe.storage import cloud, is_remote

# Odd multipliers from MurmurHash3's finaliser. Stored checkpoints depend on them.
_MIX_1, _MIX_2 = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)

_BLOCK_BYTES = 1 << 24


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
    sums = {name: _checksum(array) for name, array in arrays.items()}
    return {name: int(total.addressable_data(0)) for name, total in sums.items()}


@jax.jit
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
