"""Fused softmaxes, flash and ring attention, as Pallas kernels with plain-JAX equivalents."""

import lazy_loader

# Lazy, so that the plain-JAX modules of this package load without Pallas.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
