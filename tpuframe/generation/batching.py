"""Runs a model over any number of examples, in sharded batches of a few fixed shapes."""

import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.errors import UserError
from tpuframe.parallel.mesh import AXES
from tpuframe.parallel.sharding import batch_sharding, batch_shards

logger = logging.getLogger(__name__)

Ids = Sequence[int] | np.ndarray

_SHORTEST_BUCKET = 32
_BUCKET_STEP = 512
_SECONDS_BETWEEN_REPORTS = 10


def bucket(length: int) -> int:
    """The padded length: a power of two, and past 512 a multiple of that."""
    if length > _BUCKET_STEP:
        return length + -length % _BUCKET_STEP
    return max(_SHORTEST_BUCKET, 1 << (length - 1).bit_length())


class Runner:
    """Calls a compiled function of a model where its weights are, with batches from the host."""

    def __init__(
        self,
        function: Callable[..., Any],
        static: tuple[Any, ...],
        model: Any,
        compiler_options: Mapping[str, Any] | None,
    ) -> None:
        graph, self._state = nnx.split(model)
        self._static = graph, *static
        mesh = getattr(jax.tree.leaves(self._state)[0].sharding, "mesh", None)
        self._mesh = mesh if mesh is not None and mesh.axis_names == AXES else None
        self._function = _jitted(function, self._mesh, tuple((compiler_options or {}).items()))

    def batches(self, sizes: Sequence[Any], batch_size: int) -> Iterator[tuple[list[int], int]]:
        """The examples of each batch, longest first to fail early, and its padded row count."""
        if batch_size < 1:
            raise UserError(f"batch_size must be at least 1, got {batch_size}.")
        order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
        rows = min(batch_size, 1 << (len(order) - 1).bit_length())
        rows += -rows % (batch_shards(self._mesh) if self._mesh else 1)
        reported_at = time.monotonic()
        for first in range(0, len(order), rows):
            if time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
                logger.info("%s of %s examples", f"{first:,}", f"{len(order):,}")
                reported_at = time.monotonic()
            yield order[first : first + rows], rows

    def __call__(self, batch: Any, *scalars: np.generic) -> np.ndarray:
        if self._mesh is None:
            return np.asarray(self._function(self._static, self._state, batch, *scalars))
        sharding = batch_sharding(self._mesh)
        with jax.set_mesh(self._mesh):
            placed = jax.tree.map(
                lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), batch
            )
            return np.asarray(self._function(self._static, self._state, placed, *scalars))


@functools.cache
def _jitted(
    function: Callable[..., Any], mesh: Mesh | None, options: tuple[tuple[str, Any], ...]
) -> Callable[..., Any]:
    everywhere = None if mesh is None else NamedSharding(mesh, PartitionSpec())
    return jax.jit(
        function, static_argnums=0, out_shardings=everywhere, compiler_options=dict(options)
    )


def padded(sequences: Sequence[Ids], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Ids and segment ids, [rows, bucket]."""
    ids, segment_ids = np.zeros((2, rows, bucket(max(map(len, sequences)))), np.int32)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)] = sequence
        segment_ids[row, : len(sequence)] = 1
    return ids, segment_ids
