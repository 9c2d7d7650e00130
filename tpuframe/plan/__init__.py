"""Compiles programs for a TPU that is not there, and estimates what they cost."""

from tpuframe.plan.cost import Estimate, estimate
from tpuframe.plan.profile import profile

__all__ = ["Estimate", "estimate", "profile"]
