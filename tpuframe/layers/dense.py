"""A matrix multiplication with float32 weights and a chosen type for their gradient."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from tpuframe.kernels.attention import matmul_precision
from tpuframe.kernels.fusion import unfused_on_cpu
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
        y = matmul(x, self.kernel[...], self.execution)
        if jax.sharding.get_abstract_mesh().size == 1 and not weights_first.is_on.get():
            # The kernel's gradient needs y's transposed, which a CPU would compute a second time.
            y = unfused_on_cpu(y)
        return checkpoint_name(y, "dense")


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
    return _product(x, kernel, axes, _Types(out_dtype, kernel.dtype, execution.gradient_dtype))


def _contract(equation: str, a: jax.Array, b: jax.Array, out_dtype: DTypeLike) -> jax.Array:
    precision = matmul_precision(a.dtype)
    return jnp.einsum(
        equation, a, b.astype(a.dtype), precision=precision, preferred_element_type=out_dtype
    )


class _Types(NamedTuple):
    result: DTypeLike
    kernel: DTypeLike
    gradient: DTypeLike
    """The type in which the devices sum the kernel's gradient."""


# The compiler sums a weight's gradient over devices in the type that its matmul produces, which
# autodiff would tie to the compute type.
@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _product(x: jax.Array, kernel: jax.Array, axes: str, types: _Types) -> jax.Array:
    return _forward(x, kernel, axes, types)[0]


def _forward(
    x: jax.Array, kernel: jax.Array, axes: str, types: _Types
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    # If the backward pass rounded the kernel again, the fsdp axis would gather it again too.
    rounded = kernel.astype(x.dtype)
    return _contract(f"...i,{axes}->...o", x, rounded, types.result), (x, rounded)


def _backward(
    axes: str, types: _Types, saved: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, rounded = saved
    dy = dy.astype(x.dtype)
    dx = _contract(f"...o,{axes}->...i", dy, rounded, x.dtype)
    return dx, _contract(f"...i,...o->{axes}", x, dy, types.gradient).astype(types.kernel)


_product.defvjp(_forward, _backward)
