"""The compiler options behind `tpu.xla_optimization_level`."""

from typing import Any


def compiler_options(level: str, platform: str) -> dict[str, Any]:
    """What to pass to `jax.jit` when compiling for `platform`."""
    options: dict[str, Any] = {}
    if platform == "cpu" and level in ("none", "basic"):
        options["xla_backend_optimization_level"] = 0 if level == "none" else 1
    return options
