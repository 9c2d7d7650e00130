"""Fused softmaxes and flash attention, as Pallas kernels with plain-JAX equivalents."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpuframe.kernels.flash import flash_attention
    from tpuframe.kernels.softmax import (
        scaled_aligned_causal_masked_softmax,
        scaled_aligned_causal_masked_softmax_backward,
        scaled_masked_softmax,
        scaled_masked_softmax_backward,
        scaled_softmax,
        scaled_softmax_backward,
        scaled_upper_triang_masked_softmax,
        scaled_upper_triang_masked_softmax_backward,
    )

__all__ = [
    "flash_attention",
    "scaled_aligned_causal_masked_softmax",
    "scaled_aligned_causal_masked_softmax_backward",
    "scaled_masked_softmax",
    "scaled_masked_softmax_backward",
    "scaled_softmax",
    "scaled_softmax_backward",
    "scaled_upper_triang_masked_softmax",
    "scaled_upper_triang_masked_softmax_backward",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that the plain-JAX modules of this package load without Pallas.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "flash" if name == "flash_attention" else "softmax"
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
