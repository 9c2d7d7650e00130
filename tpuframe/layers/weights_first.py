"""A faster matmul for a few rows on a CPU, as in a step of generation.

XLA repacks a matmul's right operand at every call, which for a few rows takes as long as the
arithmetic. The left operand it reads in place, so the weights go there, stored as [out, in].
With more rows they stay on the right, where that layout is also the faster one to repack.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

Kernels = Mapping[str, jax.Array]

USEFUL_ROWS = range(8, 257)
_FEW_ROWS = 64

# `Dense` reads this while a step is traced, so that no layer has to pass a flag down to it.
is_on = contextvars.ContextVar("weights_first", default=False)


def transposed_kernels(model: nnx.Module) -> Kernels:
    """Copies of the float32 [in, out] matrices outside the encoder."""
    return {
        str(path): variable[...].T
        for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Param))
        if getattr(variable, "compute_dtype", None) == "float32"
        and variable.ndim == 2
        and variable.logical_axes[0] != "vocab"
        and path[0] != "encoder"
    }


@contextlib.contextmanager
def using(model: Any, kernels: Kernels) -> Iterator[Any]:
    """A copy of the model whose linear layers use `kernels`, by way of `matmul`.

    Each weight is set to its kernel's transpose, which `Dense` transposes back. Enter this inside
    the compiled loop, where the compiler cancels the two.
    """
    model = nnx.clone(model)
    for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        if str(path) in kernels:
            variable.set_value(kernels[str(path)].T)
    token = is_on.set(bool(kernels))
    try:
        yield model
    finally:
        is_on.reset(token)


def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel.T`. The barrier keeps the compiler from swapping the operands back."""
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) > _FEW_ROWS:
        return jnp.inner(x, kernel)
    product = jax.lax.optimization_barrier(jnp.inner(kernel, rows))
    return product.T.reshape(*x.shape[:-1], -1)
