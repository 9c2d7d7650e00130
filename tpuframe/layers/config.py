"""What a layer is given: its sizes and way of computing when built, and a context when called."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from tpuframe.kernels.attention import TokenOrigins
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
    remat_above_tokens: int = 0
    """A stack that gets at most this many tokens, with those of its memory, does no remat."""
    dropout_per_token: bool = False
    """Gives each token of a numbered example its own dropout mask, in place of one for them all."""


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


class AttentionContext(NamedTuple):
    """What all layers of a stack attend with. Segment 0 is padding."""

    segment_ids: jax.Array | None = None
    """int32[batch, length]: tokens attend only to those of the same segment."""
    relative_bias: jax.Array | None = None
    """The learned table, [buckets, heads]."""
    memory: jax.Array | None = None
    """What cross attention reads: the encoder's output, [batch, memory length, width]."""
    memory_segment_ids: jax.Array | None = None
    positions: jax.Array | None = None
    """Each token's place in its segment, [batch or 1, length]."""
    example_ids: jax.Array | None = None
    """[batch, segments]: numbers that give each segment a dropout mask of its own."""
    origins: TokenOrigins | None = None
    """`example_ids` spelled out for each token, which a stack does once for all of its layers."""
    memory_origins: TokenOrigins | None = None
    """The same for each token of the memory."""
