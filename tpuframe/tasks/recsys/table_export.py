"""Copies a table from a checkpoint into a NumPy file, without holding it in memory."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import tensorstore
from etils import epath

from tpuframe.checkpoint.reader import STATE_FOLDER
from tpuframe.embedding.layout import RowLayout
from tpuframe.errors import RunError
from tpuframe.storage import is_remote

BLOCK_BYTES = 16 << 20


def row_blocks(
    checkpoint: epath.Path, name: str, num_rows: int, width: int
) -> Iterator[np.ndarray]:
    """The table under `name` as float32 [some rows, width], in the order of its ids.

    A checkpoint keeps each device's rows together, in compressed chunks, while "mod" sharding deals
    neighbouring ids to all the devices. So the chunks are first unpacked into a temporary file.
    """
    stored = _open(checkpoint / STATE_FOLDER, name)
    layout = RowLayout.of_stored(num_rows, stored.shape)
    row_bytes, shard_rows = 4 * width, layout.rows_per_shard
    # The shards that a block of ids is dealt to. Under "div", the file is already in their order.
    num_parts = layout.num_shards if layout.sharding == "mod" else 1
    part_rows = max(1, BLOCK_BYTES // (row_bytes * num_parts))
    with tempfile.TemporaryFile() as file:
        chunk_rows = stored.chunk_layout.read_chunk.shape[-2]
        for shard in range(layout.num_shards):
            for start in range(0, shard_rows, chunk_rows):
                rows = slice(start, min(start + chunk_rows, shard_rows))
                file.write(np.ascontiguousarray(stored[shard, ..., rows, :width].read().result()))
        for first in range(0, num_rows, part_rows * num_parts):
            count = min(part_rows * num_parts, num_rows - first)
            block = np.empty((count, width), np.float32)
            for part in range(min(num_parts, count)):
                own = block[part::num_parts]
                file.seek((part * shard_rows + first // num_parts) * row_bytes)
                own[:] = np.frombuffer(file.read(own.nbytes), np.float32).reshape(own.shape)
            yield block


def write_blocks(file: IO[bytes], shape: tuple[int, int], blocks: Iterable[np.ndarray]) -> None:
    """Writes what `np.save` would for the float32 blocks, joined."""
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    for block in blocks:
        file.write(block.astype("<f4", copy=False).data)


def _open(folder: epath.Path, name: str) -> Any:
    """Orbax reads only whole arrays, but it stores them with TensorStore, which reads parts."""
    base = f"{folder}/" if is_remote(folder) else {"driver": "file", "path": f"{folder.resolve()}/"}
    is_zarr3 = json.loads((folder / "_METADATA").read_text()).get("use_zarr3")
    spec = {
        "driver": "zarr3" if is_zarr3 else "zarr",
        "kvstore": {"driver": "ocdbt", "base": base, "path": f"{name}/"},
    }
    try:
        return tensorstore.open(spec, read=True).result()
    except ValueError as error:
        raise RunError(f"{folder} cannot be read now: {error}") from error
