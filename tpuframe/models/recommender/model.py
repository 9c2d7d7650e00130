"""Embeddings, their interactions, and an MLP on top.

The interactions are DLRM's pairwise dot products (Naumov et al., 2019), or the cross network of
DCNv2 (Wang et al., 2021).
"""

import itertools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from tpuframe.embedding import ShardedEmbedding
from tpuframe.models.recommender.config import RecommenderConfig


def _linear(
    inputs: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs, use_bias: bool = True
) -> nnx.Linear:
    # A TPU multiplies float32 in bfloat16 unless told otherwise.
    precision = "highest" if dtype == jnp.float32 else None
    return nnx.Linear(
        inputs, outputs, use_bias=use_bias, dtype=dtype, precision=precision, rngs=rngs
    )


class MLP(nnx.Module):
    """Linear layers through `sizes`, with ReLU between them and none after the last."""

    def __init__(self, sizes: Sequence[int], dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List(_linear(*pair, dtype, rngs) for pair in itertools.pairwise(sizes))

    def __call__(self, x: jax.Array) -> jax.Array:
        for index, layer in enumerate(self.layers):
            x = layer(jax.nn.relu(x) if index else x)
        return x.astype(jnp.float32)


class CrossLayer(nnx.Module):
    """`first * (x W + b) + x`. With a rank, W is the product of two thin matrices."""

    def __init__(self, width: int, rank: int | None, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.down = _linear(width, rank, dtype, rngs, use_bias=False) if rank else None
        self.up = _linear(rank or width, width, dtype, rngs)

    def __call__(self, first: jax.Array, x: jax.Array) -> jax.Array:
        return first * self.up(x if self.down is None else self.down(x)) + x


class Standardizer(nnx.Module):
    """Gives each dense value mean 0 and variance 1 in training. A missing one, NaN, becomes 0."""

    def __init__(self, mean: np.ndarray, deviation: np.ndarray) -> None:
        self.mean = nnx.Variable(jnp.asarray(mean, jnp.float32))
        self.spread = nnx.Variable(jnp.asarray(np.where(deviation > 0, deviation, 1), jnp.float32))

    def __call__(self, dense: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(dense), 0, (dense - self.mean[...]) / self.spread[...])


class Recommender(nnx.Module):
    """Maps a batch's activations and dense values to logits, [batch, num_outputs].

    Args:
        config: The layer sizes.
        embedding: The tables, which the trainer looks up and updates apart from the rest.
        num_bags: Bags of ids in an example, over all tables.
        dense_moments: The mean and the deviation of each dense value; there may be none.
        num_outputs: 1 for the binary head, or the number of items.
        dtype: Of the MLPs' arithmetic.
        rngs: Seeds the MLPs.
    """

    def __init__(
        self,
        config: RecommenderConfig,
        embedding: ShardedEmbedding,
        num_bags: int,
        dense_moments: tuple[np.ndarray, np.ndarray],
        num_outputs: int,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.embedding = embedding
        self.dropout_rate = config.dropout_rate
        dim, dense_width = config.embedding_dim, len(dense_moments[0])
        self.bottom = (
            nnx.Sequential(
                Standardizer(*dense_moments),
                MLP([dense_width, *config.bottom_mlp, dim], dtype, rngs),
            )
            if dense_width
            else None
        )
        vectors = num_bags + bool(dense_width)
        depth = config.cross_layers if config.interaction == "cross" else 0
        self.cross = nnx.List(
            CrossLayer(vectors * dim, config.cross_rank, dtype, rngs) for _ in range(depth)
        )
        features = vectors * dim + (0 if depth else vectors * (vectors - 1) // 2)
        self.top = MLP([features, *config.top_mlp, num_outputs], dtype, rngs)

    def __call__(
        self, activations: Mapping[str, jax.Array], dense: jax.Array, key: jax.Array | None = None
    ) -> jax.Array:
        parts = [activations[name] for name in sorted(activations)]
        if self.bottom is not None:
            parts.append(self.bottom(dense)[:, None])
        vectors = jnp.concatenate(parts, axis=1)
        if key is not None and self.dropout_rate:
            kept = jax.random.bernoulli(key, 1 - self.dropout_rate, vectors.shape)
            vectors = jnp.where(kept, vectors / (1 - self.dropout_rate), 0)
        crossed = flat = vectors.reshape(len(vectors), -1)
        if self.cross:
            for layer in self.cross:
                crossed = layer(flat, crossed)
            return self.top(crossed)
        first, second = np.triu_indices(vectors.shape[1], k=1)
        products = jnp.einsum("bid,bjd->bij", vectors, vectors, precision="highest")
        return self.top(jnp.concatenate([flat, products[:, first, second]], axis=1))
