"""A matrix multiplication with float32 weights and a chosen type for their gradient."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from tpuframe.kernels.attention import matmul_precision
from tpuframe.layers import weights_first
from tpuframe.layers.config import Execution, LayerConfig


class Dense(nnx.Module):
    """`x @ kernel`, with no bias."""

    def __init__(
        self,
        config: LayerConfig,
        in_features: int,
        out_features: int,
        *,
        logical_axes: tuple[str | None, str | None],
        kernel_init: nnx.Initializer,
        rngs: nnx.Rngs,
    ) -> None:
        self.execution = config.execution
        values = kernel_init(rngs.params(), (in_features, out_features), jnp.float32)
        self.kernel = weight_matrix(values, logical_axes, config.execution)

    def __call__(self, x: jax.Array) -> jax.Array:
        return checkpoint_name(matmul(x, self.kernel[...], self.execution), "dense")


def weight_matrix(
    values: jax.Array, logical_axes: tuple[str | None, str | None], execution: Execution
) -> nnx.Param[jax.Array]:
    """`compute_dtype` tells the trainer that it may send the matrix between devices rounded."""
    compute_dtype = jnp.dtype(execution.dtype).name
    return nnx.Param(values, logical_axes=logical_axes, compute_dtype=compute_dtype)


def matmul(
    x: jax.Array,
    kernel: jax.Array,
    execution: Execution,
    out_dtype: DTypeLike | None = None,
    transposed: bool = False,
) -> jax.Array:
    """`x @ kernel`, or `x @ kernel.T`, in the compute type."""
    x = x.astype(execution.dtype)
    if weights_first.is_on.get():
        return weights_first.matmul(x, kernel if transposed else kernel.T)
    axes, out_dtype = "oi" if transposed else "io", jnp.dtype(out_dtype or execution.dtype)
    if x.dtype == out_dtype == jnp.dtype(execution.gradient_dtype):
        return _contract(f"...i,{axes}->...o", x, kernel, out_dtype)
    return _product(x, kernel, axes, out_dtype, execution.gradient_dtype)


def _contract(equation: str, a: jax.Array, b: jax.Array, out_dtype: DTypeLike) -> jax.Array:
    precision = matmul_precision(a.dtype)
    return jnp.einsum(
        equation, a, b.astype(a.dtype), precision=precision, preferred_element_type=out_dtype
    )


# The compiler sums a weight's gradient over devices in the type that its matmul produces, which
# autodiff would tie to the compute type.
@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _product(
    x: jax.Array, kernel: jax.Array, axes: str, out_dtype: DTypeLike, _gradient_dtype: DTypeLike
) -> jax.Array:
    return _contract(f"...i,{axes}->...o", x, kernel, out_dtype)


def _forward(
    x: jax.Array, kernel: jax.Array, axes: str, out_dtype: DTypeLike, _gradient_dtype: DTypeLike
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _contract(f"...i,{axes}->...o", x, kernel, out_dtype), (x, kernel)


def _backward(
    axes: str,
    _out_dtype: DTypeLike,
    gradient_dtype: DTypeLike,
    saved: tuple[jax.Array, jax.Array],
    dy: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    dy = dy.astype(x.dtype)
    dx = _contract(f"...o,{axes}->...i", dy, kernel, x.dtype)
    return dx, _contract(f"...i,...o->{axes}", x, dy, gradient_dtype).astype(kernel.dtype)


_product.defvjp(_forward, _backward)
