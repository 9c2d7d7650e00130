"""The compiler options behind `tpu.xla_optimization_level`."""

from typing import Any

# XLA would cut each weight's gradient into a ring of small matmuls to overlap its reduction. The
# pieces and their relayout copies cost more than the overlap can save.
_AGGRESSIVE = {"xla_tpu_enable_windowed_einsum_for_reduce_scatter": False}
_EXPERIMENTAL = _AGGRESSIVE | {"xla_tpu_enable_data_parallel_all_reduce_opt": True}
# XLA would use half of each AVX-512 register. A CPU with narrower ones is not affected.
_AGGRESSIVE_ON_A_CPU = {"xla_cpu_prefer_vector_width": 512}
# XLA's O0 and O1 by number, since JAX 0.10 does not take their names.
_EFFORT_LEVELS = (9, 19)


def compiler_options(level: str, platform: str) -> dict[str, Any]:
    """What to pass to `jax.jit` when compiling for `platform`. `standard` is XLA's default."""
    if level in ("none", "basic"):
        effort = 0 if level == "none" else 1
        if platform == "cpu":
            return {"xla_backend_optimization_level": effort}
        return {"optimization_level": _EFFORT_LEVELS[effort]}
    if platform == "tpu":
        return dict({"aggressive": _AGGRESSIVE, "experimental": _EXPERIMENTAL}.get(level, {}))
    return dict(_AGGRESSIVE_ON_A_CPU) if platform == "cpu" and level != "standard" else {}
