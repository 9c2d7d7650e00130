"""The forward and backward passes on either implementation, with their derivative rules.

A gradient needs the saved output alone, unless the scale is differentiated too.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from tpuframe.kernels.softmax import definition, pallas


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _xla_backward(grads: jax.Array, y: jax.Array, scale: jax.Array) -> jax.Array:
    return definition.backward(_widened(grads), _widened(y), scale).astype(y.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def backward(use_kernel: bool, grads: jax.Array, y: jax.Array, scale: jax.Array) -> jax.Array:
    return (pallas.backward if use_kernel else _xla_backward)(grads, y, scale)


@backward.defjvp
def _backward_jvp(use_kernel: bool, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return backward(use_kernel, *primals), jax.jvp(_xla_backward, primals, tangents)[1]


def forward(
    use_kernel: bool, causal: bool, x: jax.Array, mask: jax.Array | None, scale: jax.Array
) -> jax.Array:
    if use_kernel:
        return _kernel_forward(causal, x, mask, scale)
    return _forward(False, causal, x, mask, scale)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _forward(
    use_kernel: bool, causal: bool, x: jax.Array, mask: jax.Array | None, scale: jax.Array
) -> jax.Array:
    if use_kernel:
        return pallas.forward(x, mask, scale, causal)
    hidden = None if mask is None else mask != 0
    if causal:
        queries, keys = x.shape[-2:]
        hidden = definition.causally_hidden((queries, keys), keys - queries)
    scores = definition.visible_scores(_widened(x), hidden, scale)
    return definition.probabilities(scores, scale).astype(x.dtype)


@jax.checkpoint
def _tangent(y: jax.Array, direction: jax.Array, length: jax.Array) -> jax.Array:
    """How `y` moves when the scaled scores move by `length * direction`."""
    # The Jacobian is symmetric. The outer `where` shields its transpose from hidden cotangents.
    return jnp.where(y == 0, 0.0, definition.backward(_widened(direction), _widened(y), length))


def _forward_jvp(
    use_kernel: bool, causal: bool, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    (x, _, scale), (x_dot, _, scale_dot) = primals, tangents
    y = _forward(use_kernel, causal, *primals)
    y_dot = jnp.zeros_like(_widened(y))
    if not isinstance(x_dot, SymbolicZero):
        y_dot = _tangent(y, x_dot, scale)
    if not isinstance(scale_dot, SymbolicZero):
        y_dot += _tangent(y, x, scale_dot)
    return y, y_dot.astype(y.dtype)


_forward.defjvp(_forward_jvp, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _kernel_forward(
    causal: bool, x: jax.Array, mask: jax.Array | None, scale: jax.Array
) -> jax.Array:
    return _forward(True, causal, x, mask, scale)


def _save_output(causal: bool, x: Any, mask: Any, scale: Any) -> tuple[jax.Array, Any]:
    y = _forward(True, causal, x.value, None if mask is None else mask.value, scale.value)
    return y, (y, scale.value, x.value if scale.perturbed else None)


def _kernel_backward(_: bool, saved: Any, grads: jax.Array) -> tuple[jax.Array, None, Any]:
    y, scale, x = saved
    scale_grad = None
    if x is not None:
        _, transposed = jax.vjp(functools.partial(_tangent, y, x), scale)
        (scale_grad,) = transposed(_widened(grads))
    return backward(True, grads, y, scale), None, scale_grad


_kernel_forward.defvjp(_save_output, _kernel_backward, symbolic_zeros=True)
