"""Small array and pytree helpers. All work under `jax.jit`."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tpuframe import kernels

__all__ = ["average_metrics", "fused_softmax", "global_norm", "transpose"]


def average_metrics(
    metrics: Iterable[Any], weights: Sequence[ArrayLike] | ArrayLike | None = None
) -> Any:
    """The mean of each leaf over a list of like pytrees, as one such pytree of float32 scalars.

    `weights` has a number for each pytree, such as its token count. One of weight 0 is left out,
    even if it holds NaN.
    """
    metrics = list(metrics)
    if not metrics:
        raise ValueError("average_metrics needs at least one set of metrics")
    shares = _shares(np.ones(len(metrics)) if weights is None else weights, len(metrics))

    def average(*leaves: ArrayLike) -> jax.Array:
        means = jnp.stack([_widened(leaf) for leaf in leaves]).reshape(len(leaves), -1).mean(1)
        return jnp.sum(jnp.where(shares == 0, 0.0, means) * shares) / shares.sum()

    return jax.tree.map(average, *metrics)


def fused_softmax(x: ArrayLike, axis: int | tuple[int, ...] = -1) -> jax.Array:
    """The softmax along `axis`, computed in float32. A slice that is all -inf gives zeros."""
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        x = _widened(x)
    axes = np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)
    last = tuple(range(x.ndim - len(axes), x.ndim))
    moved = jnp.moveaxis(x, axes, last)
    rows = jax.lax.collapse(moved, x.ndim - len(axes))
    return jnp.moveaxis(kernels.scaled_softmax(rows).reshape(moved.shape), last, axes)


def global_norm(tree: Any) -> jax.Array:
    """The L2 norm of all the leaves of `tree` together, accumulated in float32."""
    leaves = (_widened(leaf) for leaf in jax.tree.leaves(tree))
    return jnp.sqrt(sum((jnp.sum((x * x.conj()).real) for x in leaves), jnp.float32(0)))


def transpose(array: ArrayLike, dim0: int, dim1: int) -> jax.Array:
    """`array` with two axes swapped. A negative axis counts from the end."""
    array = jnp.asarray(array)
    dim0, dim1 = (np.lib.array_utils.normalize_axis_index(dim, array.ndim) for dim in (dim0, dim1))
    return jnp.swapaxes(array, dim0, dim1)


def _widened(x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    narrow = x.dtype.itemsize < 4 or not jnp.issubdtype(x.dtype, jnp.inexact)
    return x.astype(jnp.float32) if narrow else x


def _shares(weights: Any, count: int) -> jax.Array:
    # Concrete weights are checked even when the caller is being traced.
    with jax.ensure_compile_time_eval():
        shares = _widened(weights)
        if shares.shape != (count,):
            raise ValueError(f"weights must hold {count} numbers, one a set, got {shares.shape}")
        if not isinstance(shares, jax.core.Tracer) and not (shares.min() >= 0 < shares.sum()):
            raise ValueError(f"weights must be non-negative and not all zero, got {shares}")
    return shares
