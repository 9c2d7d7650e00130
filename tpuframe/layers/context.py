"""What a stack hands to each of its layers."""

from typing import NamedTuple

import jax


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
