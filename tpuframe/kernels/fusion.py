"""Stops a fusion that helps an accelerator but slows a CPU."""

import jax


def unfused_on_cpu(x: jax.Array) -> jax.Array:
    """Makes a CPU store `x`, and its gradient too.

    XLA would copy the operations that make `x` into everything that reads it, and compile each such
    kernel apart. An accelerator should do just that, to spare its memory.
    """
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)
