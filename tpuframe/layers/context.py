"""What a stack hands to each of its layers."""

from typing import NamedTuple

import jax

from tpuframe.kernels.attention import TokenOrigins


class AttentionContext(NamedTuple):
    """What all layers of a stack attend with. Segment 0 is padding."""

    segment_ids: jax.Array | None = None
    relative_bias: jax.Array | None = None
    """The learned table, [buckets, heads]."""
    memory: jax.Array | None = None
    """What cross attention reads: the encoder's output."""
    memory_segment_ids: jax.Array | None = None
    positions: jax.Array | None = None
    """Each token's place in its segment, [batch or 1, length]."""
    example_ids: jax.Array | None = None
    """[batch, segments]: numbers that give each segment a dropout mask of its own."""
    origins: TokenOrigins | None = None
    """`example_ids` spelled out for each token, which a stack does once for all of its layers."""
    memory_origins: TokenOrigins | None = None
    """The same for each token of the memory."""
