"""The outputs that constrained generation allows, as a trie that lives on the devices.

Nodes are numbered level by level, so the children of a node are consecutive, in the order of their
ids. A step reads one short slice for each hypothesis, however many outputs there are, and needs no
scatter and no search.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from tpuframe.data.ragged import Ragged

_WORD_BITS = 32
# A node with more children than this has a stored mask. Any other's is built from their ids.
_MOST_LISTED = 32


class Trie(NamedTuple):
    """Node 0 is the root. A mask has a bit for each id of the vocabulary, 32 to a word."""

    nodes: jax.Array
    """int32[nodes, 3]: the first child, the number of children, and the row of `masks`."""
    ids: jax.Array
    """int32[nodes + 32]: the id that leads to each node from its parent, and then padding."""
    masks: jax.Array
    """uint32[1 + nodes with many children, words]. Row 0 is empty, for all the other nodes."""

    @classmethod
    def of(cls, outputs: Ragged, vocab_size: int) -> Self:
        """Builds the trie in NumPy, one level at a time."""
        values, starts, lengths = outputs.values, outputs.starts, outputs.lengths
        reached, count = np.zeros(len(outputs), np.int64), 1
        edges = []  # For each level, its nodes as `parent * vocab_size + id`.
        for depth in range(lengths.max()):
            goes_on = lengths > depth
            lengths, starts, reached = lengths[goes_on], starts[goes_on], reached[goes_on]
            steps = reached * vocab_size + values[starts + depth]
            level, places = np.unique(steps, return_inverse=True)
            reached, count = count + places, count + len(level)
            edges.append(level)
        parents, ids = np.divmod(np.concatenate(edges), vocab_size)

        children = np.bincount(parents, minlength=count)
        has_many = children > _MOST_LISTED
        mask_rows = has_many.cumsum() * has_many
        masks = np.zeros((1 + has_many.sum(), -(-vocab_size // _WORD_BITS)), np.uint32)
        words, bits = np.divmod(ids[has_many[parents]], _WORD_BITS)
        rows = mask_rows[parents[has_many[parents]]]
        np.bitwise_or.at(masks, (rows, words), (1 << bits).astype(np.uint32))
        nodes = np.stack([1 + children.cumsum() - children, children, mask_rows], axis=1)
        padded_ids = np.pad(ids, (1, _MOST_LISTED))
        return cls(nodes.astype(np.int32), padded_ids.astype(np.int32), masks)  # type: ignore[arg-type]

    def mask(self, node: jax.Array) -> jax.Array:
        """uint32[words]: the ids that may follow `node`."""
        first, count, mask_row = self.nodes[node]
        listed = jax.lax.dynamic_slice_in_dim(self.ids, first, _MOST_LISTED)
        bits = jnp.where(jnp.arange(_MOST_LISTED) < count, _bit(listed), 0)
        is_its_word = listed[:, None] // _WORD_BITS == jnp.arange(self.masks.shape[1])
        return self.masks[mask_row] | jnp.where(is_its_word, bits[:, None], 0).sum(axis=0)

    def child(self, node: jax.Array, mask: jax.Array, chosen: jax.Array) -> jax.Array:
        """The node that the id `chosen` leads to. The allowed ids below it give its place."""
        words, own_word = jnp.arange(len(mask)), chosen // _WORD_BITS
        below = jnp.where(words == own_word, mask & (_bit(chosen) - 1), mask * (words < own_word))
        return self.nodes[node, 0] + jax.lax.population_count(below).sum().astype(jnp.int32)


def masked(scores: jax.Array, mask: jax.Array) -> jax.Array:
    """`scores`, float32[vocabulary], with minus infinity for the ids that `mask` does not have."""
    is_allowed = (mask[:, None] & _bit(jnp.arange(_WORD_BITS))).ravel() != 0
    return jnp.where(is_allowed[: len(scores)], scores, -jnp.inf)


def _bit(ids: jax.Array) -> jax.Array:
    """Each id's bit within its word."""
    return jnp.uint32(1) << (ids % _WORD_BITS).astype(jnp.uint32)
