"""What a layer needs to know: its sizes, and how to compute."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax.typing import DTypeLike

from tpuframe.parallel.memory import Remat

FeedForward = Literal["relu", "gelu", "gated-gelu", "gated-relu", "gated-silu"]


@dataclasses.dataclass(frozen=True)
class Execution:
    """How a model computes. None of this changes its weights, which are always float32."""

    dtype: DTypeLike = jnp.float32
    gradient_dtype: DTypeLike = jnp.float32
    """The type in which devices sum the gradients of weight matrices."""
    remat: Remat = "none"
    scan_layers: bool = False


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    """The first argument of every module that a spec builds."""

    d_model: int
    d_ff: int
    d_kv: int
    num_heads: int
    feed_forward: FeedForward = "gated-gelu"
    dropout_rate: float = 0.0
    norm_epsilon: float = 1e-6
    relative_buckets: int = 32
    relative_max_distance: int = 128
    execution: Execution = dataclasses.field(default_factory=Execution)
    num_kv_heads: int | None = None
    """Fewer than `num_heads` for grouped-query attention."""
    d_memory: int | None = None
    """The width of what cross attention reads, if it is not `d_model`."""

    def __post_init__(self) -> None:
        kv_heads = self.num_kv_heads
        if kv_heads is not None and (kv_heads < 1 or self.num_heads % kv_heads):
            raise ValueError(f"num_kv_heads={kv_heads} must divide num_heads={self.num_heads}.")
