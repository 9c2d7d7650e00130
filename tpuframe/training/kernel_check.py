"""Compares each Pallas kernel that a step calls with plain XLA, forward and backward."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpuframe import kernels
from tpuframe.errors import UserError
from tpuframe.kernels.recording import KernelCall
from tpuframe.parallel.sharding import batch_sharding, batch_shards

logger = logging.getLogger(__name__)

REMEDY = (
    "Set model.spec=local to train without the kernels (in a model of your own, "
    "implementation='xla'), and report this with the output of `tpuframe doctor`."
)

# The norm of the difference over the norm of the float32 result, by the bytes of an element.
_TOLERANCES = {2: 3e-2, 4: 1e-3}
# XLA holds a row's scores several times over, beside the run's state.
_MOST_SCORES = 2**26
_SCORE_SPREAD = 1.5
_BATCHED = ("q", "k", "v", "q_segment_ids", "kv_segment_ids", "x")
# The last dimensions of attention's arguments: h is heads, l a length and . any other.
_DIMENSIONS = {
    **dict.fromkeys(("q", "k", "v"), "lh."),
    **dict.fromkeys(("q_segment_ids", "kv_segment_ids"), "l"),
    "relative_bias": "h",
    "mask": "hll",
}


def check_kernels(calls: Sequence[KernelCall], mesh: Mesh) -> None:
    """On a TPU, raises unless the calls recorded from a step agree with XLA. All hosts call it."""
    started = time.monotonic()
    if _is_on_tpu(mesh) and (errors := compare_all(calls, mesh)):
        figures = len(errors), max(errors), time.monotonic() - started
        logger.info("%d kernel call(s) agree with XLA to %.1e (checked in %.0f s)", *figures)


def compare_all(calls: Sequence[KernelCall], mesh: Mesh) -> list[float]:
    return [compare(c, mesh) for c in list(calls) if c.arguments.get("implementation") != "xla"]


def compare(call: KernelCall, mesh: Mesh) -> float:
    """The largest relative error of the call's results and gradients, with a row on each device."""
    arguments = _within_memory(call.arguments)
    first = next(iter(arguments.values()))
    try:
        with jax.set_mesh(mesh):
            errors = _errors(call._replace(arguments=arguments), mesh)
    except Exception as error:  # Pallas, Mosaic and XLA each have errors of their own.
        cause = f"{type(error).__name__}: {str(error).strip()[:1000]}"
        raise UserError(f"{describe(call)} does not compile or run: {cause}\n{REMEDY}") from error
    tolerance = _TOLERANCES[first.dtype.itemsize]
    if wrong := [f"{name} by {x:.2g}" for name, x in errors.items() if not x <= tolerance]:
        raise UserError(
            f"{describe(call)} disagrees with XLA on {mesh.devices.flat[0].device_kind}: "
            f"{', '.join(wrong)} of its size, where {tolerance:g} is allowed. {REMEDY}"
        )
    return max(errors.values())


def describe(call: KernelCall) -> str:
    words = [
        f"{name}={x.dtype}{list(x.shape)}" if _is_array(x) else f"{name}={x}"
        for name, x in call.arguments.items()
        if name not in ("implementation", "dropout_key") and (_is_array(x) or x)
    ]
    return f"the kernel {call.function.__name__}({', '.join(words)})"


def _is_on_tpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "tpu"


def _errors(call: KernelCall, mesh: Mesh) -> dict[str, float]:
    shapes = {name: x for name, x in call.arguments.items() if _is_array(x)}
    options = {name: x for name, x in call.arguments.items() if name not in shapes}
    shapes.pop("dropout_key", None)
    values = {name: _example(name, x, options) for name, x in shapes.items()}
    if (
        "q" in values and "mask" in values
    ):  # Attention's says what is seen, a softmax's what is not.
        values["mask"] = np.logical_not(values["mask"]).astype(values["mask"].dtype)
    floats = [n for n, x in shapes.items() if x.ndim and n != "mask" and _is_float(x)]
    sharding, rows = batch_sharding(mesh), batch_shards(mesh)
    kernel = getattr(kernels, call.function.__name__)
    # The ring is compared with attention that has none, so that its transfers are checked too.
    is_ring = call.function.__name__ == "ring_attention"
    reference = _without_ring if is_ring else call.function

    def on_each_device(name: str, x: jax.Array) -> jax.Array:
        if name not in _BATCHED or x.ndim < 2:
            return x
        return jax.lax.with_sharding_constraint(jnp.repeat(x, rows, axis=0), sharding)

    def errors_of(values: dict[str, jax.Array]) -> dict[str, jax.Array]:
        fixed = options | {name: on_each_device(name, x) for name, x in values.items()}
        if fixed.get("dropout_rate"):
            fixed["dropout_key"] = jax.random.key(0)
        inputs = {name: fixed[name] for name in floats}
        exact = {name: x.astype(jnp.float32) for name, x in inputs.items()}
        got, pull_back = jax.vjp(lambda x: kernel(**fixed | x), inputs)
        with jax.default_matmul_precision("highest"):
            in_xla = fixed | {"implementation": "xla"}
            wanted, pull_back_exactly = jax.vjp(lambda x: reference(**in_xla | x), exact)
            cotangent = jax.tree.map(_noise_like, got)
            (gradients,) = pull_back_exactly(jax.tree.map(jnp.float32, cotangent))
        results = jax.tree.leaves(jax.tree.map(_relative_error, got, wanted))
        by_input = jax.tree.map(_relative_error, pull_back(cotangent)[0], gradients)
        named = {f"the gradient of {name}": error for name, error in by_input.items()}
        return {"the output": jnp.stack(results).max(), **named}

    errors = jax.jit(errors_of, out_shardings=jax.P())(values)
    return {name: float(errors[name]) for name in sorted(errors, reverse=True)}


def _without_ring(axis_name: str | None = None, **arguments: Any) -> Any:
    return kernels.flash_attention(**arguments)


def _within_memory(arguments: dict[str, Any]) -> dict[str, Any]:
    """Long attention loses heads, a group at a time, and then length."""
    if "q" not in arguments:
        return arguments
    (_, q_length, heads, _), (_, k_length, groups, _) = arguments["q"].shape, arguments["k"].shape
    scores = q_length * k_length * heads // groups
    kept = min(groups, max(1, _MOST_SCORES // scores))
    stride = math.ceil(math.sqrt(scores / _MOST_SCORES))

    def smaller(name: str, x: Any) -> Any:
        if not _is_array(x):
            return x
        shape = list(x.shape)
        for axis, kind in zip(range(x.ndim)[::-1], _DIMENSIONS.get(name, "")[::-1], strict=False):
            times, over = {"h": (kept, groups), "l": (1, stride), ".": (1, 1)}[kind]
            shape[axis] = -(-shape[axis] * times // over)
        return x.update(shape=tuple(shape))

    return {name: smaller(name, x) for name, x in arguments.items()}


def _example(name: str, like: jax.ShapeDtypeStruct, options: dict[str, Any]) -> np.ndarray:
    """One row of an argument, the same on every host."""
    rng = np.random.default_rng(list(name.encode()))
    is_batched = like.ndim > 1 if name in _BATCHED else name == "mask" and like.ndim == 4
    shape = (1, *like.shape[1:]) if is_batched else like.shape
    if name.endswith("segment_ids"):  # Two segments of unequal length, and then padding.
        places = np.arange(shape[1])[None] / shape[1]
        return np.select([places < 0.3, places < 0.95], [1, 2]).astype(like.dtype)
    if name == "mask":
        return (rng.random(shape) < 0.2).astype(like.dtype)
    if not shape:
        return np.ones((), like.dtype)
    spread = _SCORE_SPREAD / (options.get("scale") or 1) if name in ("q", "x") else 1
    spread /= math.sqrt(shape[-1]) if name == "q" else 1
    return (spread * rng.standard_normal(shape, np.float32)).astype(like.dtype)


def _noise_like(x: jax.Array) -> jax.Array:
    """A hash, as it compiles far quicker than random numbers. It is exact however XLA fuses it."""
    bits = jnp.ones(x.shape, jnp.uint32)
    for axis in range(x.ndim):
        bits = (bits + jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis)) * np.uint32(2654435761)
        bits ^= bits >> 15
    return ((bits >> 24).astype(jnp.float32) / 128 - 1).astype(x.dtype)


def _relative_error(got: jax.Array, wanted: jax.Array) -> jax.Array:
    # A query that sees no key has a logsumexp of minus infinity, on both sides.
    difference = jnp.where(got == wanted, 0, got.astype(jnp.float32) - wanted)
    size = jnp.mean(jnp.where(jnp.abs(wanted) < 1e30, wanted, 0) ** 2)
    return jnp.sqrt(jnp.mean(difference**2) / jnp.maximum(size, 1e-8))


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.ShapeDtypeStruct)


def _is_float(x: jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)
