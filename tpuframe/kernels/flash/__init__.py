"""Flash attention for T5, in Pallas."""

from tpuframe.kernels.flash.api import flash_attention

__all__ = ["flash_attention"]
