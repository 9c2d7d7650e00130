"""Notes which kernels a trace calls, and how, so that they can be tried before they train."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np

_P = ParamSpec("_P")
_R = TypeVar("_R")


class KernelCall(NamedTuple):
    function: Callable[..., Any]
    arguments: dict[str, Any]
    """By name, without those left at their defaults. An array is a `ShapeDtypeStruct`."""


_calls: contextvars.ContextVar[list[KernelCall] | None] = contextvars.ContextVar(
    "kernel_calls", default=None
)


def recorded(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Marks a name of `tpuframe.kernels` that takes `implementation`."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if (calls := _calls.get()) is not None:
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            noted = KernelCall(function, {name: _abstract(x) for name, x in given.items()})
            if noted not in calls:
                calls.append(noted)
        return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def recording() -> Iterator[list[KernelCall]]:
    """The distinct calls made inside the block. A trace that `jit` has cached makes none."""
    calls: list[KernelCall] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


def _abstract(x: Any) -> Any:
    return jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array | np.ndarray) else x
