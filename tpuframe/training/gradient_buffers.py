"""Lets a step on a CPU write its gradients over those of the step before.

An accelerator's runtime keeps its memory. A CPU's asks the operating system for a step's temporary
memory every time, and the page faults take a tenth of the step. Gradients are most of that memory,
so the step returns them, and they are donated to the next one.
"""

import jax
import jax.numpy as jnp

from tpuframe.training.weights import Arrays

# glibc reuses a freed block of up to this size by itself.
_REUSED_BY_MALLOC = 32 << 20


class GradientBuffers:
    """Holds the last gradients between steps. It stays empty where that would gain nothing."""

    def __init__(self, weights: dict[str, jax.ShapeDtypeStruct], is_one_cpu: bool) -> None:
        size = sum(x.size * x.dtype.itemsize for x in weights.values())
        self.shapes = weights if is_one_cpu and size > _REUSED_BY_MALLOC else {}
        self.shardings = {name: x.sharding for name, x in self.shapes.items()}
        self._held: Arrays = {}

    def take(self) -> Arrays:
        """Arrays to donate to a step. Their values mean nothing."""
        held, self._held = self._held, {}
        return held or {
            name: jnp.zeros(x.shape, x.dtype, device=x.sharding) for name, x in self.shapes.items()
        }

    def keep(self, gradients: Arrays) -> None:
        self._held = gradients

    def free(self) -> None:
        """Makes room for an evaluation or a checkpoint."""
        self._held = {}
