"""Four fused softmaxes over the last axis, and their backward passes.

All take float32, bfloat16 or float16, compute in float32 and return the input's dtype. Hidden
entries, and scores of -inf, come out as exactly 0; a row with nothing left is all zeros.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tpuframe.kernels import dispatch
from tpuframe.kernels.dispatch import Implementation
from tpuframe.kernels.recording import recorded
from tpuframe.kernels.softmax import derivatives
from tpuframe.kernels.softmax.pallas import LANES, SUBLANES

_KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
_SPLIT_AXES: dispatch.Dims = ("batch", "heads")


@recorded
def scaled_softmax(
    x: ArrayLike, scale: ArrayLike = 1.0, implementation: Implementation = "auto"
) -> jax.Array:
    """softmax(scale * x), for `x` of shape [..., k]."""
    return _softmax(x, None, scale, implementation, causal=False)


@recorded
def scaled_masked_softmax(
    x: ArrayLike, mask: ArrayLike, scale: ArrayLike = 1.0, implementation: Implementation = "auto"
) -> jax.Array:
    """softmax(scale * x) over the entries where `mask`, which broadcasts to `x`, is zero."""
    if isinstance(mask, float):
        raise ValueError(f"mask is the number {mask}; the arguments are (x, mask, scale)")
    return _softmax(x, _hidden_entries(mask, jnp.shape(x)), scale, implementation, causal=False)


@recorded
def scaled_upper_triang_masked_softmax(
    x: ArrayLike, scale: ArrayLike = 1.0, implementation: Implementation = "auto"
) -> jax.Array:
    """softmax(scale * x) over the keys j <= i of each query i, for square `x` [..., q, q]."""
    _check_square(jnp.shape(x))
    return _softmax(x, None, scale, implementation, causal=True)


@recorded
def scaled_aligned_causal_masked_softmax(
    x: ArrayLike, scale: ArrayLike = 1.0, implementation: Implementation = "auto"
) -> jax.Array:
    """softmax(scale * x) over the keys j <= i + k - q of each query i, for `x` [..., q, k]."""
    _check_matrix(jnp.shape(x))
    return _softmax(x, None, scale, implementation, causal=True)


def scaled_softmax_backward(
    grads: ArrayLike,
    softmax_results: ArrayLike,
    scale: ArrayLike = 1.0,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The gradient of x, scale * y * (grads - sum(grads * y)), where y is `softmax_results`."""
    grads, y = _scores("grads", grads), _scores("softmax_results", softmax_results)
    if grads.shape != y.shape:
        raise ValueError(f"grads {grads.shape} and softmax_results {y.shape} differ in shape")
    use_kernel = _uses_kernel(implementation, y, grads)
    function = functools.partial(derivatives.backward, use_kernel)
    return _apply(function, grads, y, _scalar(scale, y), use_kernel).astype(y.dtype)


def scaled_masked_softmax_backward(
    grads: ArrayLike,
    softmax_results: ArrayLike,
    scale: ArrayLike = 1.0,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The backward pass of `scaled_masked_softmax`. The zeros of the results stand for the mask."""
    return scaled_softmax_backward(grads, softmax_results, scale, implementation)


def scaled_upper_triang_masked_softmax_backward(
    grads: ArrayLike,
    softmax_results: ArrayLike,
    scale: ArrayLike = 1.0,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The backward pass of `scaled_upper_triang_masked_softmax`."""
    _check_square(jnp.shape(softmax_results))
    return scaled_softmax_backward(grads, softmax_results, scale, implementation)


def scaled_aligned_causal_masked_softmax_backward(
    grads: ArrayLike,
    softmax_results: ArrayLike,
    scale: ArrayLike = 1.0,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The backward pass of `scaled_aligned_causal_masked_softmax`."""
    _check_matrix(jnp.shape(softmax_results))
    return scaled_softmax_backward(grads, softmax_results, scale, implementation)


def _softmax(
    x: ArrayLike,
    mask: jax.Array | None,
    scale: ArrayLike,
    implementation: Implementation,
    *,
    causal: bool,
) -> jax.Array:
    x = _scores("x", x)
    use_kernel = _uses_kernel(implementation, x)
    function = functools.partial(derivatives.forward, use_kernel, causal)
    return _apply(function, x, mask, _scalar(scale, x), use_kernel, causal)


def _uses_kernel(implementation: Implementation, *arrays: jax.Array) -> bool:
    dispatch.check_implementation(implementation)
    supported = all(x.dtype in _KERNEL_DTYPES for x in arrays)
    if implementation == "pallas" and not supported:
        raise TypeError(
            "the softmax kernels take float32, bfloat16 or float16, got "
            f"{' and '.join(str(x.dtype) for x in arrays)}; cast, or use implementation='xla'"
        )
    if implementation == "auto":
        return supported and _kernel_is_faster(arrays[0])
    return implementation == "pallas"


def _kernel_is_faster(x: jax.Array) -> bool:
    """Follows benchmarks/kernels.py: XLA wins on rows that fill no register, and on float16."""
    if x.dtype == jnp.float16 or x.ndim < 2 or x.shape[-2] < SUBLANES or x.shape[-1] < LANES:
        return False
    if dispatch.target_chip(x) is None:
        return False
    # Without a mesh to split it over, a kernel cannot be part of a program on several devices.
    has_mesh = not (jax.sharding.get_abstract_mesh().empty and jax.typeof(x).sharding.mesh.empty)
    return has_mesh or jax.device_count() == 1


def _apply(
    function: Callable[..., jax.Array],
    x: jax.Array,
    other: jax.Array | None,
    scale: jax.Array,
    use_kernel: bool,
    causal: bool = False,
) -> jax.Array:
    """`function(x, other, scale)`, where `other` has the rank of `x`."""
    if x.size == 0:
        return x
    if not use_kernel:
        return function(x, other, scale)
    if x.ndim == 1:
        return _apply(function, x[None], None if other is None else other[None], scale, True)[0]
    # A causal kernel needs whole matrices, and any other only whole rows.
    dims = _SPLIT_AXES[: x.ndim - (2 if causal else 1)]
    return dispatch.per_shard(function, (x, other, scale), (dims, dims, ()), dims)


def _scores(name: str, x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must be floating-point, got {x.dtype}; cast it to float32")
    if x.ndim == 0:
        raise ValueError(f"{name} is a scalar; a softmax needs at least one axis")
    return x


def _scalar(scale: ArrayLike, x: jax.Array) -> jax.Array:
    scale = jnp.asarray(scale, jnp.promote_types(x.dtype, jnp.float32))
    if scale.size != 1:
        raise ValueError(
            f"scale must be one number, got shape {scale.shape}; multiply x by it instead"
        )
    return scale.reshape(())


def _hidden_entries(mask: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """`mask` as int8, with the rank and the row length of `shape` but its other axes unexpanded."""
    mask = jnp.asarray(mask) != 0
    padded = (1,) * (len(shape) - mask.ndim) + mask.shape
    if len(padded) > len(shape) or any(m not in (1, n) for m, n in zip(padded, shape, strict=True)):
        raise ValueError(
            f"mask {mask.shape} does not broadcast to x {shape}; "
            "for x [batch, heads, q, k] the usual mask is [batch or 1, 1, q, k]"
        )
    return jnp.broadcast_to(mask.reshape(padded), padded[:-1] + shape[-1:]).astype(jnp.int8)


def _check_matrix(shape: tuple[int, ...]) -> None:
    if len(shape) < 2:
        raise ValueError(f"a causal softmax needs scores of shape [..., q, k], got {shape}")


def _check_square(shape: tuple[int, ...]) -> None:
    _check_matrix(shape)
    if shape[-2] != shape[-1]:
        raise ValueError(
            f"the upper-triangular softmax needs square scores, got {shape[-2]} queries and "
            f"{shape[-1]} keys; use scaled_aligned_causal_masked_softmax for other shapes"
        )
