"""The decoding loop that `generate` would run, lowered for TPUs that need not be there."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from tpuframe.generation import decode_loop
from tpuframe.generation.batching import Runner, ShapeBuckets
from tpuframe.generation.decoding import GenerationConfig, Generative, SearchValues
from tpuframe.generation.inference import DEFAULT_NEW_TOKENS, check_beams, search_for
from tpuframe.parallel.sharding import LogicalAxes, partition_spec


class DecodeInputs(NamedTuple):
    """What a call of `generate` would be given, with sizes in place of its inputs."""

    model: Generative
    """Its weights are `ShapeDtypeStruct`s, as `place_for_generation` returns it."""
    config: GenerationConfig
    batch_size: int
    input_length: int
    compiler_options: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class LoweredDecode:
    lowered: jax.stages.Lowered
    mesh: Mesh
    shapes: decode_loop.DecodeShapes
    slots: decode_loop.Slots
    """Sharded `ShapeDtypeStruct`s, as is `queue`."""
    queue: decode_loop.Queue


def lower_decode(inputs: DecodeInputs) -> LoweredDecode:
    """The loop for a full batch of the longest inputs."""
    model, config, batch_size, length, compiler_options = inputs
    check_beams(config, model.config.vocab_size, None)
    runner = Runner(model, compiler_options)
    mesh = runner.mesh
    assert mesh is not None
    rows = runner.rows(batch_size, batch_size)
    limit = config.max_new_tokens or DEFAULT_NEW_TOKENS
    search = search_for(model, config, limit)
    memory_length = ShapeBuckets.for_job(runner, search, [length], rows).memory_length(length)
    shapes = decode_loop.DecodeShapes(search, _ids(rows, memory_length), search.length)

    def sharded(x: jax.Array, axes: LogicalAxes) -> jax.ShapeDtypeStruct:
        spec = partition_spec(axes, x.shape, mesh)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    values = decode_loop.RunTimeValues(SearchValues.of(config, 0, limit), np.True_)
    with jax.set_mesh(mesh):
        empty = runner.trace(decode_loop.empty_slots, shapes).out_info
        slots = decode_loop.with_logical_axes(sharded, empty)
        counters: Any = _ids(rows), _ids(runner.shards)
        indices, taken = decode_loop.with_logical_axes(sharded, counters)
        queue = decode_loop.Queue(slots.inputs, indices, taken)
        arguments: Any = queue, values, {}
        traced = runner.trace(decode_loop.decode, shapes, *arguments, donated=slots)
        return LoweredDecode(traced.lower(lowering_platforms=("tpu",)), mesh, shapes, slots, queue)


def _ids(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)
