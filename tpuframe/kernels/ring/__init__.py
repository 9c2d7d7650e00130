"""Ring attention: flash attention over rows that are split between devices along their length."""

from tpuframe.kernels.ring.api import ring_attention

__all__ = ["ring_attention"]
