"""The compiler options behind `tpu.xla_optimization_level`."""

from typing import Any

import jax

# XLA would cut each weight's gradient into a ring of small matmuls to overlap its reduction. The
# pieces and their relayout copies cost more than the overlap can save.
_AGGRESSIVE = {"xla_tpu_enable_windowed_einsum_for_reduce_scatter": False}
_EXPERIMENTAL = _AGGRESSIVE | {"xla_tpu_enable_data_parallel_all_reduce_opt": True}


def compiler_options(level: str, platform: str) -> dict[str, Any]:
    """What to pass to `jax.jit` when compiling for `platform`. `standard` is XLA's default."""
    if level in ("none", "basic"):
        effort = 0 if level == "none" else 1
        if platform == "cpu":
            return {"xla_backend_optimization_level": effort}
        return {"optimization_level": _effort_level(f"O{effort}")}
    if platform == "tpu":
        return dict({"aggressive": _AGGRESSIVE, "experimental": _EXPERIMENTAL}.get(level, {}))
    return {}


def _effort_level(name: str) -> Any:
    """Older JAX takes the enum's number, and newer JAX its name."""
    old_enum = getattr(jax._src.config, "EffortLevel", None)
    return name if jax.__version_info__ >= (0, 11) or old_enum is None else old_enum[name].value
