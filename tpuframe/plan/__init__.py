"""Compiles programs for a TPU that is not there, and estimates what they cost."""

from tpuframe.parallel.offline import offline_devices
from tpuframe.plan.cost import Estimate, estimate
from tpuframe.plan.profile import profile

__all__ = ["Estimate", "estimate", "offline_devices", "profile"]
