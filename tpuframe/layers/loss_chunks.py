"""Computes a loss for a few tokens at a time, so that the logits of a whole batch never exist.

A plain loop over chunks would gather the head's weights and sum their gradient over the devices
once for each chunk. Here the weights are gathered before the loop, each device adds up the gradient
of its own tokens, and the devices' sums meet once, after the loop.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from tpuframe.parallel.memory import loss_chunk_count
from tpuframe.parallel.sharding import (
    TokenShards,
    constrain,
    is_standard_mesh,
    length_shards,
    partition_spec,
    whole_lengths,
)

Arrays = list[jax.Array]
Result = TypeVar("Result")


def chunks_for(setting: int, logits_shape: Sequence[int]) -> int:
    """The chunks that `memory.loss_chunks` asks for, for [batch, length, vocabulary] logits."""
    mesh = jax.sharding.get_abstract_mesh()
    spec = partition_spec(("batch", None, "vocab"), logits_shape, mesh)
    devices = math.prod(mesh.shape[axis] for axis in jax.tree.leaves(tuple(spec)))
    return loss_chunk_count(setting, 4 * math.prod(logits_shape) / devices / length_shards(mesh))


def map_tokens(
    function: Callable[..., Result],
    chunks: int,
    *arrays: jax.Array,
    models: Sequence[nnx.Module] = (),
    gradient_dtype: DTypeLike = jnp.float32,
) -> Result:
    """`function(*arrays)`, computed for one of `chunks` shares of each device's tokens at a time.

    The backward pass computes each chunk again, so nothing of the size of the logits is kept.

    Args:
        function: Takes [batch, length, ...] arrays and returns [batch, length, ...] floats, such
            as each token's loss or log-probability. It must treat each token on its own, because
            it gets them in another arrangement, and padded with zeros. It may read any other
            array, such as the head of a model, and gradients reach those too.
        chunks: With 1, `function` is simply called.
        arrays: [batch, length, ...] each, such as the decoder's output and the target ids.
        models: The models whose weights `function` reads. These weights are gathered in the type
            that they are used in, and stay split along the vocabulary.
        gradient_dtype: The type in which the devices sum the gradients of what `function` reads.
    """
    rows, length = arrays[0].shape[:2]
    by_device = TokenShards.of((rows, length)) if _is_on_mesh() else TokenShards(rows, length, 1, 1)
    shards, tokens = by_device.shards, by_device.tokens
    size = -(-tokens // chunks)
    if size == tokens:
        return function(*arrays)
    chunks = -(-tokens // size)

    def split(x: jax.Array) -> jax.Array:
        """[batch, length, ...] to [chunks, shards, 1, size, ...]. No token changes device."""
        rest = x.shape[2:]
        padding = [(0, 0), (0, chunks * size - tokens)] + [(0, 0)] * len(rest)
        x = jnp.pad(by_device.split(x), padding)
        x = x.reshape(shards, chunks, 1, size, *rest).swapaxes(0, 1)
        return constrain(x, None, by_device.logical_axes, *[None] * (x.ndim - 2))

    def join(x: jax.Array) -> jax.Array:
        rest = x.shape[4:]
        x = x.swapaxes(0, 1).reshape(shards, chunks * size, *rest)
        return by_device.join(x[:, :tokens])

    pieces = [split(x) for x in arrays]
    one_chunk = [jax.ShapeDtypeStruct(x.shape[2:], x.dtype) for x in pieces]
    # Tracing lists the arrays that the function reads, as the constants of its program.
    with whole_lengths():
        traced, results = jax.make_jaxpr(function, return_shape=True)(*one_chunk)
    variables = {id(v.get_value()): v for model in models for v in _parameters(model)}
    uses = [_WeightUse.of(x, variables.get(id(x))) for x in traced.consts]

    def on_chunk(weights: Arrays, chunk: Arrays) -> Arrays:
        return jax.core.eval_jaxpr(traced.jaxpr, weights, *chunk)

    loop = _Loop(on_chunk, uses, by_device, gradient_dtype)
    found = _run(loop, list(traced.consts), pieces)
    return jax.tree.unflatten(jax.tree.structure(results), [join(x) for x in found])


def _parameters(model: nnx.Module) -> list[nnx.Param[jax.Array]]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)]


def _is_on_mesh() -> bool:
    return is_standard_mesh(jax.sharding.get_abstract_mesh())


class _WeightUse(NamedTuple):
    """How the loop holds an array that every chunk reads."""

    dtype: DTypeLike
    compute_dtype: DTypeLike
    stored_axes: Sequence[str | None] | None
    axes: Sequence[str | None]
    """The logical axes along which it stays split in the loop."""

    @classmethod
    def of(cls, weight: jax.Array, variable: nnx.Param[jax.Array] | None) -> "_WeightUse":
        stored = getattr(variable, "logical_axes", None)
        axes = [name if name == "vocab" else None for name in stored or [None] * weight.ndim]
        return cls(weight.dtype, getattr(variable, "compute_dtype", weight.dtype), stored, axes)

    def gathered(self, weight: jax.Array) -> jax.Array:
        rounded = jnp.asarray(weight, self.compute_dtype)
        if self.stored_axes:  # Without this, the compiler may gather first and round afterwards.
            rounded = constrain(rounded, *self.stored_axes)
        return constrain(rounded, *self.axes)


class _Loop(NamedTuple):
    on_chunk: Callable[[Arrays, Arrays], Arrays]
    """From the weights and one shard's chunk of each array to the results."""
    uses: list[_WeightUse]
    by_device: TokenShards
    gradient_dtype: DTypeLike

    def on_each_shard(self, function: Callable[..., Any], gathered: Arrays) -> Callable[..., Any]:
        """Maps `function(weights, ...)` over the first axis of its other arguments."""
        # The compiler cancels this widening against the matmul's own rounding.
        weights = [x.astype(use.dtype) for x, use in zip(gathered, self.uses, strict=True)]
        axes = self.by_device.mesh_axes or None
        return jax.vmap(functools.partial(function, weights), spmd_axis_name=axes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(loop: _Loop, weights: Arrays, pieces: Arrays) -> Arrays:
    return _forward(loop, weights, pieces)[0]


def _forward(loop: _Loop, weights: Arrays, pieces: Arrays) -> tuple[Arrays, tuple[Arrays, Arrays]]:
    gathered = [use.gathered(x) for x, use in zip(weights, loop.uses, strict=True)]
    results = jax.lax.map(lambda chunk: loop.on_each_shard(loop.on_chunk, gathered)(chunk), pieces)
    return results, (gathered, pieces)


def _backward(loop: _Loop, saved: tuple[Arrays, Arrays], cotangents: Arrays) -> tuple[Any, Any]:
    gathered, pieces = saved
    shards, shard_axes = loop.by_device.shards, loop.by_device.logical_axes

    def floats(arrays: Arrays) -> list[jax.Array | None]:
        """Ids and masks have no gradient."""
        return [x if jnp.issubdtype(x.dtype, jnp.floating) else None for x in arrays]

    def gradients(weights: Arrays, chunk: Arrays, cotangents: Arrays) -> tuple[Any, Any]:
        of_weights, of_chunk = jax.vjp(loop.on_chunk, weights, chunk)[1](cotangents)
        return floats(of_weights), floats(of_chunk)

    def add(total: jax.Array, part: jax.Array, use: _WeightUse) -> jax.Array:
        return constrain(total + part, shard_axes, *use.axes)

    def step(sums: Any, inputs: tuple[Arrays, Arrays]) -> tuple[Any, Any]:
        of_weights, of_chunk = loop.on_each_shard(gradients, gathered)(*inputs)
        return jax.tree.map(add, sums, of_weights, uses), of_chunk

    def sum_over_shards(sums: jax.Array, use: _WeightUse) -> jax.Array:
        sums = constrain(sums, shard_axes, *use.axes).astype(loop.gradient_dtype)
        return jax.lax.reduce_sum(sums, (0,)).astype(use.dtype)

    trained = floats(gathered)
    uses = [None if x is None else use for x, use in zip(trained, loop.uses, strict=True)]
    zeros = jax.tree.map(lambda x: jnp.zeros((shards, *x.shape), jnp.float32), trained)
    sums, of_pieces = jax.lax.scan(step, zeros, (pieces, cotangents))
    return jax.tree.map(sum_over_shards, sums, uses), of_pieces


_run.defvjp(_forward, _backward)
