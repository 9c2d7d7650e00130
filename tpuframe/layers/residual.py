"""How the `tensor` axis splits the length of the residual stream, [batch, length, d_model].

An attention or an MLP gathers its input over that axis and scatters its result. Both ends of each
exchange are pinned, in both passes, so that it stays outside the matmuls. Inside them, the compiler
would gather weights twice, or gather whole rows over `context`.
"""

from collections.abc import Callable

import jax

from tpuframe.parallel.mesh_config import shard_count
from tpuframe.parallel.sharding import constrain, has_whole_lengths

Function = Callable[[jax.Array], jax.Array]


def is_split(x: jax.Array) -> bool:
    sizes = jax.sharding.get_abstract_mesh().shape
    shards = shard_count(sizes, "residual_length")
    has_length = x.ndim == 3 and not has_whole_lengths()
    return has_length and shards > shard_count(sizes, "length") and x.shape[1] % shards == 0


def pinned(x: jax.Array) -> jax.Array:
    """The stream as it lies between a layer's parts."""
    return constrain(x, "batch", "residual_length" if is_split(x) else "length", None)


def scattered(x: jax.Array) -> jax.Array:
    """A part's result, on its way into the stream."""
    return pinned(constrain(x, "batch", "length", None)) if is_split(x) else x


def gathered(x: jax.Array) -> jax.Array:
    """A part's input, gathered once. Each projection reads it through `for_projection`."""
    return _with_gradient(x, lambda x: constrain(pinned(x), "batch", "length", None), pinned)


def for_projection(x: jax.Array) -> jax.Array:
    """The same values. Their gradient is scattered as soon as the projection has made it."""
    return _with_gradient(x, lambda x: x, scattered)


def _with_gradient(x: jax.Array, forward: Function, backward: Function) -> jax.Array:
    if not is_split(x):
        return x
    moved = jax.custom_vjp(forward)
    moved.defvjp(lambda x: (forward(x), None), lambda _, gradient: (backward(gradient),))
    return moved(x)
