"""Runs a model over any number of examples, in sharded batches of a few fixed shapes."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from tpuframe.checkpoint.checksum import checksums
from tpuframe.errors import UserError
from tpuframe.generation.search import Search
from tpuframe.parallel.mesh import AXES
from tpuframe.parallel.sharding import (
    batch_sharding,
    batch_shards,
    constrain,
    is_standard_mesh,
    length_shards,
    partition_spec,
    without_context,
)

logger = logging.getLogger(__name__)

Ids = Sequence[int] | np.ndarray
Tree = TypeVar("Tree")

FIRST_BUCKET = 32
_BUCKET_STEP = 512
_SHORTEST = 16
_SHORTEST_ON_A_TPU = 128
# A cache with no more than this many tokens for an input is too small to be worth resizing.
_SMALL_CACHE = 32
# With more batches than this, less padding repays compiling for more lengths.
_BATCHES_OF_A_LONG_JOB = 8
_SECONDS_BETWEEN_REPORTS = 10


def bucket(length: int, shortest: int = FIRST_BUCKET) -> int:
    """The padded length: `shortest`, or else a power of two, and past 512 a multiple of that."""
    if length <= shortest:
        return shortest
    if length > _BUCKET_STEP:
        return length + -length % _BUCKET_STEP
    return 1 << (length - 1).bit_length()


def mesh_of(weights: Sequence[Any]) -> Mesh | None:
    """The mesh that holds a model's arrays, if it is one with tpuframe's axes."""
    mesh = getattr(getattr(weights[0], "sharding", None), "mesh", None)
    return mesh if mesh is not None and set(AXES) <= set(mesh.axis_names) else None


class Runner:
    """Compiles functions of a model, and calls them on the devices that hold its weights."""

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
        self.length_shards = length_shards(self.mesh) if self.mesh else 1

    def rows(self, examples: int, batch_size: int) -> int:
        """The rows of a batch: fewer if there are few examples, and a multiple of the shards."""
        if batch_size < 1:
            raise UserError(f"batch_size must be at least 1, got {batch_size}.")
        rows = min(batch_size, 1 << (examples - 1).bit_length())
        return rows + -rows % self.shards

    def __call__(
        self, function: Callable[..., Any], static: Hashable, *arguments: Any, donated: Any = None
    ) -> Any:
        """`function(model, static, donated, *arguments)`, without `donated` if there is none.

        Each new value of `static` is compiled anew. The result may reuse the memory of `donated`.
        NumPy arrays among the arguments are sharded by rows.
        """
        jitted = _jitted(function, self._options)
        with jax.set_mesh(self.mesh) if self.mesh else contextlib.nullcontext():
            placed = jax.tree.map(self._placed, arguments)
            return jitted(self._structure, static, self._weights, donated, *placed)

    def trace(
        self, function: Callable[..., Any], static: Hashable, *arguments: Any, donated: Any = None
    ) -> jax.stages.Traced:
        """What a call would compile. Weights and arguments may be sharded `ShapeDtypeStruct`s."""
        jitted: Any = _jitted(function, self._options)
        return jitted.trace(self._structure, static, self._weights, donated, *arguments)

    def _placed(self, x: Any) -> Any:
        if self.mesh is None or not isinstance(x, np.ndarray):
            return x
        return jax.make_array_from_callback(x.shape, batch_sharding(self.mesh), x.__getitem__)


@dataclasses.dataclass(frozen=True)
class ShapeBuckets:
    """Chooses the lengths that one call of `generate` pads its inputs and its KV cache to.

    Every step reads all of the padding, but every new length compiles the loop again. That takes
    seconds on a CPU and far longer for a TPU, so a CPU pads tightly and a TPU keeps to a few sizes.
    """

    search: Search
    longest_input: int
    is_long_job: bool
    is_tpu: bool
    is_one_cpu: bool = False
    shortest: int = _SHORTEST
    """All inputs up to this length share one shape."""
    length_shards: int = 1
    """The devices that an input is split over, which must get equal parts."""

    @classmethod
    def for_job(
        cls,
        runner: Runner,
        search: Search,
        lengths: Sequence[int],
        rows: int,
        shortest: int | None = None,
    ) -> Self:
        is_long_job = len(lengths) > _BATCHES_OF_A_LONG_JOB * rows
        shortest = shortest if shortest and not is_long_job else _SHORTEST
        devices = runner.is_tpu, runner.is_one_cpu
        return cls(search, max(lengths), is_long_job, *devices, shortest, runner.length_shards)

    def encoder_length(self, longest: int) -> int:
        """The length at which a batch is encoded, given its longest input."""
        length = self._bucket(longest)
        if self.is_tpu or not self.is_long_job or self.length_shards > 1:
            return length
        step = length // (8 if self.is_one_cpu else 4)
        return longest + -longest % step

    def memory_length(self, longest: int) -> int:
        """The length of the encoder outputs in the loop's slots, given the longest input there."""
        return min(self._bucket(longest), self.encoder_length(self.longest_input))

    def _bucket(self, longest: int) -> int:
        lengths = longest, self.shortest, self.longest_input
        shards = self.length_shards
        return shards * self._shard_length(*(-(-length // shards) for length in lengths))

    def _shard_length(self, longest: int, shortest: int, longest_input: int) -> int:
        if not self.is_tpu:
            return bucket(longest, shortest)
        for_any_input = bucket(longest_input, max(_SHORTEST_ON_A_TPU, bucket(shortest)))
        length = _SHORTEST_ON_A_TPU
        while length < longest:
            length *= 4
        return min(length, for_any_input) if self.is_long_job else for_any_input

    def cache_length(self, longest_output: int, memory_length: int) -> int:
        """The cache's length, with room for one more token of the longest recent output."""
        full_length = self.search.length
        is_small = full_length * self.search.beams <= _SMALL_CACHE
        if self.is_tpu or not self.is_long_job or is_small:
            return full_length
        # The shortest cache is only for outputs that are unlikely to outgrow it: resizing is slow.
        is_short = max(memory_length, 2 * longest_output) <= _SHORTEST
        return min(bucket(longest_output + 1, _SHORTEST if is_short else FIRST_BUCKET), full_length)


def batches(sizes: Sequence[Any], rows: int) -> Iterator[list[int]]:
    """The indices of each batch's examples. The longest go first, to run out of memory early."""
    order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    reported_at = time.monotonic()
    for first in range(0, len(order), rows):
        if time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
            logger.info("%s of %s examples", f"{first:,}", f"{len(order):,}")
            reported_at = time.monotonic()
        yield order[first : first + rows]


def padded(
    sequences: Sequence[Ids], rows: int, length: int | None = None, *, shortest: int = FIRST_BUCKET
) -> tuple[np.ndarray, np.ndarray]:
    """Ids or embeddings, [rows, length, ...], and segment ids. The default length is a bucket."""
    shape = rows, length or bucket(max(map(len, sequences)), shortest)
    width = np.shape(sequences[0])[1:]
    values = np.zeros((*shape, *width), np.float32 if width else np.int32)
    segment_ids = np.zeros(shape, np.int32)
    for row, sequence in enumerate(sequences):
        values[row, : len(sequence)] = sequence
        segment_ids[row, : len(sequence)] = 1
    return values, segment_ids


def for_host(tree: Tree) -> Tree:
    """Inside a compiled function: replicates results, so that every host can read them."""
    return jax.tree.map(lambda x: constrain(x, *[None] * x.ndim), tree)


def fingerprint(model: Any) -> str:
    """A short checksum of the weights, which does not depend on the mesh."""
    weights = jax.tree.leaves(nnx.state(model, nnx.Param))
    sums = checksums({str(index): x for index, x in enumerate(weights)})
    return hashlib.sha256(repr(sorted(sums.values())).encode()).hexdigest()[:12]


class _Structure(NamedTuple):
    """What turns a flat list of weights back into the model."""

    graph: nnx.GraphDef[Any]
    tree: jax.tree_util.PyTreeDef


@functools.cache
def _jitted(
    function: Callable[..., Any], options: tuple[tuple[str, Any], ...]
) -> Callable[..., Any]:
    def program(
        structure: _Structure,
        static: Hashable,
        weights: list[jax.Array],
        donated: Any,
        *arguments: Any,
    ) -> Any:
        state = nnx.map_state(_for_compute, jax.tree.unflatten(structure.tree, weights))
        arguments = arguments if donated is None else (donated, *arguments)
        model = nnx.merge(structure.graph, state)
        model.eval()
        return function(model, static, *arguments)

    program.__name__ = function.__name__
    return jax.jit(program, static_argnums=(0, 1), donate_argnums=3, compiler_options=dict(options))


def _for_compute(_path: object, variable: nnx.Variable[jax.Array]) -> nnx.Variable[jax.Array]:
    """Casts a weight to its compute type once. A layer would do so again for every token."""
    if not hasattr(variable, "compute_dtype"):
        return variable
    rounded = variable[...].astype(variable.compute_dtype)
    mesh = jax.sharding.get_abstract_mesh()
    if is_standard_mesh(mesh) and mesh.size > 1:
        spec = without_context(partition_spec(variable.logical_axes, rounded.shape, mesh))
        rounded = jax.lax.with_sharding_constraint(rounded, spec)
    return variable.replace(rounded)
