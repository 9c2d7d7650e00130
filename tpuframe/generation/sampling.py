"""Samples several outputs for each input inside a compiled program, as training needs them.

Unlike `generate`, this stays on the training mesh and takes one batch of a fixed shape. The outputs
of an input are decoded side by side, over one encoding of it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.generation.decoding import Cache, stop_ids
from tpuframe.layers import weights_first
from tpuframe.layers.kv_cache import as_cursor
from tpuframe.parallel.sharding import constrain, unsplit

_BLOCKS = 128


class Outputs(NamedTuple):
    """Outputs in the form that teacher forcing takes. Each is int32[rows, outputs, length]."""

    ids: jax.Array
    decoder_input_ids: jax.Array
    """The start id, and then `ids` less the last."""
    segment_ids: jax.Array
    """0 in the padding."""


class _Loop(NamedTuple):
    position: jax.Array
    last_ids: jax.Array
    """int32[rows, outputs]"""
    is_active: jax.Array
    """bool[rows, outputs]"""
    outputs: Outputs
    cache: Cache


def sample_outputs(
    model: Any,
    input_ids: jax.Array,
    segment_ids: jax.Array,
    key: jax.Array,
    *,
    count: int,
    length: int,
    temperature: float = 1.0,
) -> Outputs:
    """`count` outputs for each row of `input_ids`, which holds one input.

    Each ends with its EOS, or else at `length`. They depend on `key`, and not on the mesh.
    """
    rows, special = len(input_ids), model.config.token_ids
    encoded = model.encode(input_ids, segment_ids)

    def extend(loop: _Loop) -> _Loop:
        with weights_first.using(decoder, kernels) as step_model:
            cursor = as_cursor(loop.position, rows)
            logits, cache = step_model.decode_next(loop.last_ids, memory, loop.cache, cursor)
        ids = _draw(logits / temperature, jax.random.fold_in(key, loop.position))
        is_written = loop.is_active[..., None] & (jnp.arange(length) == loop.position)
        column = Outputs(ids, loop.last_ids, jnp.ones_like(ids))
        outputs = jax.tree.map(
            lambda new, old: constrain(jnp.where(is_written, new[..., None], old), *by_rows),
            column,
            loop.outputs,
        )
        stops = (ids[..., None] == jnp.array(stop_ids(model))).any(-1)
        return _Loop(loop.position + 1, ids, loop.is_active & ~stops, outputs, cache)

    by_rows = "batch", None, None
    padding = jnp.full((rows, count, length), special.pad, jnp.int32)
    decoder = _gathered(model)
    with unsplit("embed", "length"):
        kernels = _kernels_for_a_cpu(decoder, rows * count)
        memory, cache = decoder.prefill(encoded, segment_ids, count, length)
        start = _Loop(
            position=jnp.zeros((), jnp.int32),
            last_ids=jnp.full((rows, count), special.start, jnp.int32),
            is_active=jnp.ones((rows, count), bool),
            outputs=Outputs(padding, padding, jnp.zeros_like(padding)),
            cache=cache,
        )
        end = jax.lax.while_loop(lambda x: x.is_active.any() & (x.position < length), extend, start)
    return end.outputs


def _gathered(model: Any) -> Any:
    """A copy in the compute type that only the tensor axis splits.

    A layer would otherwise gather its weights for every token. The compiler drops the copies that
    decoding does not read, such as the encoder's.
    """

    def gather(_path: object, variable: nnx.Variable[jax.Array]) -> nnx.Variable[jax.Array]:
        weight = variable[...].astype(getattr(variable, "compute_dtype", variable.dtype))
        axes = getattr(variable, "logical_axes", None) or ()
        if axes:  # Without this, the compiler may gather first and round afterwards.
            weight = constrain(weight, *axes)
        with unsplit("embed", "fsdp"):
            return variable.replace(constrain(weight, *(list(axes) or [None] * weight.ndim)))

    graph, weights, *rest = nnx.split(model, nnx.Param, ...)
    return nnx.merge(graph, nnx.map_state(gather, weights), *rest)


def _kernels_for_a_cpu(model: Any, hypotheses: int) -> weights_first.Kernels:
    mesh = jax.sharding.get_abstract_mesh()
    is_one_cpu = mesh.size == 1 and getattr(mesh.abstract_device, "device_kind", "") == "cpu"
    if not (is_one_cpu and hypotheses in weights_first.USEFUL_ROWS):
        return {}
    return jax.lax.optimization_barrier(weights_first.transposed_kernels(model))


def _draw(logits: jax.Array, key: jax.Array) -> jax.Array:
    """An id from the softmax of [..., vocabulary] logits.

    It draws a block of ids and then an id in that block, which takes far fewer random numbers than
    one for each id.
    """
    rows, vocab_size = logits.shape[:-1], logits.shape[-1]
    padding = [(0, 0)] * len(rows) + [(0, -vocab_size % _BLOCKS)]
    blocks = jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(*rows, _BLOCKS, -1)
    block_key, id_key = jax.random.split(key)
    block = jax.random.categorical(block_key, jax.nn.logsumexp(blocks, axis=-1))
    is_chosen = jnp.arange(_BLOCKS) == block[..., None]
    in_block = jnp.where(is_chosen[..., None], blocks, 0).sum(-2)  # A TPU is slow to gather.
    return block * blocks.shape[-1] + jax.random.categorical(id_key, in_block)
