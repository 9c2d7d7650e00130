"""Runs a model over any number of examples, in sharded batches of a few fixed shapes."""

import contextlib
import functools
import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from tpuframe.checkpoint.checksum import checksums
from tpuframe.errors import UserError
from tpuframe.parallel.mesh import AXES
from tpuframe.parallel.sharding import batch_sharding, batch_shards, constrain

logger = logging.getLogger(__name__)

Ids = Sequence[int] | np.ndarray

_BUCKET_STEP = 512
_SECONDS_BETWEEN_REPORTS = 10


def bucket(length: int, shortest: int = 32) -> int:
    """The padded length: a power of two, and past 512 a multiple of that."""
    if length > _BUCKET_STEP:
        return length + -length % _BUCKET_STEP
    return max(shortest, 1 << (length - 1).bit_length())


def mesh_of(weights: Sequence[Any]) -> Mesh | None:
    """The mesh that holds a model's arrays, if it is one with tpuframe's axes."""
    mesh = getattr(getattr(weights[0], "sharding", None), "mesh", None)
    return mesh if mesh is not None and set(AXES) <= set(mesh.axis_names) else None


class Runner:
    """Calls compiled functions of a model where its weights are."""

    def __init__(self, model: Any, compiler_options: Mapping[str, Any] | None = None) -> None:
        graph, state = nnx.split(model)
        self._weights, tree = jax.tree.flatten(state)
        self._structure = _Structure(graph, tree)
        self._options = tuple((compiler_options or {}).items())
        self.mesh = mesh_of(self._weights)
        devices = getattr(getattr(self._weights[0], "sharding", None), "device_set", ())
        self.is_tpu = any(device.platform == "tpu" for device in devices)
        self.is_one_cpu = [device.platform for device in devices] == ["cpu"]
        self.shards = batch_shards(self.mesh) if self.mesh else 1

    def rows(self, examples: int, batch_size: int) -> int:
        """The padded size of a batch."""
        if batch_size < 1:
            raise UserError(f"batch_size must be at least 1, got {batch_size}.")
        rows = min(batch_size, 1 << (examples - 1).bit_length())
        return rows + -rows % self.shards

    def __call__(
        self, function: Callable[..., Any], static: Any, *arguments: Any, donated: Any = None
    ) -> Any:
        """`function(model, static, donated, *arguments)`, without `donated` if there is none.

        NumPy arrays among the arguments are split by rows.
        """
        jitted = _jitted(function, self._options)
        with jax.set_mesh(self.mesh) if self.mesh else contextlib.nullcontext():
            placed = jax.tree.map(self._placed, arguments)
            return jitted(self._structure, static, self._weights, donated, *placed)

    def trace(
        self, function: Callable[..., Any], static: Any, *arguments: Any, donated: Any = None
    ) -> jax.stages.Traced:
        """What a call would compile. Weights and arguments may be sharded `ShapeDtypeStruct`s."""
        jitted: Any = _jitted(function, self._options)
        return jitted.trace(self._structure, static, self._weights, donated, *arguments)

    def _placed(self, x: Any) -> Any:
        if self.mesh is None or not isinstance(x, np.ndarray):
            return x
        return jax.make_array_from_callback(x.shape, batch_sharding(self.mesh), x.__getitem__)


def batches(sizes: Sequence[Any], rows: int) -> Iterator[list[int]]:
    """The examples of each batch, longest first to fail early."""
    order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    reported_at = time.monotonic()
    for first in range(0, len(order), rows):
        if time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
            logger.info("%s of %s examples", f"{first:,}", f"{len(order):,}")
            reported_at = time.monotonic()
        yield order[first : first + rows]


def padded(
    sequences: Sequence[Ids], rows: int, length: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Ids or embeddings, [rows, length, ...], and segment ids. The default length is a bucket."""
    shape = rows, length or bucket(max(map(len, sequences)))
    width = np.shape(sequences[0])[1:]
    values = np.zeros((*shape, *width), np.float32 if width else np.int32)
    segment_ids = np.zeros(shape, np.int32)
    for row, sequence in enumerate(sequences):
        values[row, : len(sequence)] = sequence
        segment_ids[row, : len(sequence)] = 1
    return values, segment_ids


def for_host(tree: Any) -> Any:
    """Inside a compiled function: results that every host can read."""
    return jax.tree.map(lambda x: constrain(x, *[None] * x.ndim), tree)


def fingerprint(model: Any) -> str:
    """Tells one set of weights from another, on any mesh."""
    weights = jax.tree.leaves(nnx.state(model, nnx.Param))
    sums = checksums({str(index): x for index, x in enumerate(weights)})
    return hashlib.sha256(repr(sorted(sums.values())).encode()).hexdigest()[:12]


class _Structure(NamedTuple):
    graph: nnx.GraphDef[Any]
    tree: Any


@functools.cache
def _jitted(
    function: Callable[..., Any], options: tuple[tuple[str, Any], ...]
) -> Callable[..., Any]:
    def program(
        structure: _Structure, static: Any, weights: list[jax.Array], donated: Any, *arguments: Any
    ) -> Any:
        state = nnx.map_state(_for_compute, jax.tree.unflatten(structure.tree, weights))
        arguments = arguments if donated is None else (donated, *arguments)
        model = nnx.merge(structure.graph, state)
        model.eval()
        return function(model, static, *arguments)

    program.__name__ = function.__name__
    return jax.jit(program, static_argnums=(0, 1), donate_argnums=3, compiler_options=dict(options))


def _for_compute(_path: object, variable: nnx.Variable[jax.Array]) -> nnx.Variable[jax.Array]:
    """Rounds a weight once, where a loop would do so for every token."""
    if not hasattr(variable, "compute_dtype"):
        return variable
    rounded = variable[...].astype(variable.compute_dtype)
    return variable.replace(constrain(rounded, *variable.logical_axes))
