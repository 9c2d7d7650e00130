"""Generates and scores any number of examples, in sharded batches of a few fixed shapes."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.errors import ConfigError, UserError
from tpuframe.models.t5.decoding import EOS_ID, START_ID, GenerationConfig, decode
from tpuframe.models.t5.model import T5
from tpuframe.models.t5.task import T5Task
from tpuframe.parallel.mesh import AXES
from tpuframe.parallel.sharding import batch_shards, constrain
from tpuframe.training.feed import batch_sharding

logger = logging.getLogger(__name__)

Ids = Sequence[int] | np.ndarray

DEFAULT_NEW_TOKENS = 128
_SHORTEST_BUCKET = 32
_BUCKET_STEP = 512
_SECONDS_BETWEEN_REPORTS = 10


def generate(
    model: T5,
    inputs: Sequence[Ids],
    config: GenerationConfig | None = None,
    *,
    batch_size: int = 32,
    seed: int = 0,
    compiler_options: Mapping[str, Any] | None = None,
) -> list[list[int]]:
    """The new ids for each input, with their EOS if they reach one. An input ends in EOS too.

    Batches are split over the model's mesh; on a pod, every host passes all inputs and gets all
    outputs. A sampled output depends on the seed and the input's index, not on the batching.
    """
    config = config or GenerationConfig()
    _check_ids(inputs, model.config.vocab_size)
    if config.beams > model.config.vocab_size:
        message = f"{config.beams} is more than the {model.config.vocab_size} ids to choose from."
        raise ConfigError([("generate.beams", message)])
    limit = config.max_new_tokens or DEFAULT_NEW_TOKENS
    static = dataclasses.replace(config, max_new_tokens=None), bucket(limit)
    runner = _Runner(decode_batch, static, model, compiler_options)
    outputs: list[list[int]] = [[] for _ in inputs]
    for indices, rows in runner.batches([len(ids) for ids in inputs], batch_size):
        ids, segment_ids = _padded([inputs[i] for i in indices], rows)
        numbers = np.pad(indices, (0, rows - len(indices))).astype(np.uint32)
        found = runner((ids, segment_ids, numbers), np.uint32(seed), np.int32(limit))
        for index, row in zip(indices, found[:, :limit].tolist(), strict=False):
            outputs[index] = row[: row.index(EOS_ID) + 1] if EOS_ID in row else row
    return outputs


def cross_entropy(
    task: T5Task,
    model: T5,
    pairs: Sequence[tuple[Ids, Ids]],
    batch_size: int,
    compiler_options: Mapping[str, Any] | None = None,
) -> float:
    """The loss summed over every token of the targets of (input, target) pairs."""
    runner = _Runner(_score_batch, (task,), model, compiler_options)
    sizes = [(bucket(len(inputs)), len(targets)) for inputs, targets in pairs]
    total = 0.0
    for indices, rows in runner.batches(sizes, batch_size):
        input_ids, input_segment_ids = _padded([pairs[i][0] for i in indices], rows)
        target_ids, decoder_segment_ids = _padded([pairs[i][1] for i in indices], rows)
        shifted = np.insert(target_ids[:, :-1], 0, START_ID, axis=1)
        batch = {
            "input_ids": input_ids,
            "input_segment_ids": input_segment_ids,
            "decoder_input_ids": shifted * decoder_segment_ids,
            "decoder_segment_ids": decoder_segment_ids,
            "target_ids": target_ids,
        }
        total += float(runner(batch))
    return total


def bucket(length: int) -> int:
    """The padded length: a power of two, and past 512 a multiple of that."""
    if length > _BUCKET_STEP:
        return length + -length % _BUCKET_STEP
    return max(_SHORTEST_BUCKET, 1 << (length - 1).bit_length())


def decode_batch(
    static: tuple[nnx.GraphDef[T5], GenerationConfig, int],
    state: nnx.State,
    batch: tuple[jax.Array, jax.Array, jax.Array],
    seed: jax.Array,
    limit: jax.Array,
) -> jax.Array:
    """The program that `generate` compiles. A batch holds ids, segment ids and row numbers."""
    graph, config, length = static
    input_ids, segment_ids, numbers = batch
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), numbers)
    model = nnx.merge(graph, nnx.map_state(_for_compute, state))
    return decode(model, input_ids, segment_ids, keys, limit, config, length)


def _score_batch(
    static: tuple[nnx.GraphDef[T5], T5Task], state: nnx.State, batch: Mapping[str, jax.Array]
) -> Any:
    graph, task = static
    return task.loss(nnx.merge(graph, state), batch, None).metrics["loss"]


def _for_compute(_path: object, variable: nnx.Variable[jax.Array]) -> nnx.Variable[jax.Array]:
    """Rounds and gathers a weight once, where the loop would do so for every token."""
    if not hasattr(variable, "compute_dtype"):
        return variable
    rounded = variable[...].astype(variable.compute_dtype)
    return variable.replace(constrain(rounded, *variable.logical_axes))


class _Runner:
    """Calls a compiled function of a model where its weights are, with batches from the host."""

    def __init__(
        self,
        function: Callable[..., Any],
        static: tuple[Any, ...],
        model: T5,
        compiler_options: Mapping[str, Any] | None,
    ) -> None:
        graph, self._state = nnx.split(model)
        self._static = graph, *static
        mesh = getattr(model.embedding.table[...].sharding, "mesh", None)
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


def _padded(sequences: Sequence[Ids], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Ids and segment ids, [rows, bucket]."""
    ids, segment_ids = np.zeros((2, rows, bucket(max(map(len, sequences)))), np.int32)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)] = sequence
        segment_ids[row, : len(sequence)] = 1
    return ids, segment_ids


def _check_ids(inputs: Sequence[Ids], vocab_size: int) -> None:
    for index, ids in enumerate(map(np.asarray, inputs)):
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
            raise UserError(f"inputs[{index}] must be a list of one or more token ids.")
        if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
            raise UserError(f"inputs[{index}] has id {outside[0]}; the model has {vocab_size} ids.")
