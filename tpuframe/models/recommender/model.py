"""DLRM (Naumov et al., 2019): embeddings, their pairwise dot products, and an MLP on top."""

import itertools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from tpuframe.embedding import ShardedEmbedding
from tpuframe.models.recommender.config import RecommenderConfig


class MLP(nnx.Module):
    """Linear layers through `sizes`, with ReLU between them and none after the last."""

    def __init__(self, sizes: Sequence[int], dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        # A TPU multiplies float32 in bfloat16 unless told otherwise.
        precision = "highest" if dtype == jnp.float32 else None
        self.layers = nnx.List(
            nnx.Linear(inputs, outputs, dtype=dtype, precision=precision, rngs=rngs)
            for inputs, outputs in itertools.pairwise(sizes)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        for index, layer in enumerate(self.layers):
            x = layer(jax.nn.relu(x) if index else x)
        return x.astype(jnp.float32)


class Standardizer(nnx.Module):
    """Gives each dense value mean 0 and variance 1 over the training examples."""

    def __init__(self, dense: np.ndarray) -> None:
        spread = dense.std(axis=0, dtype=np.float64)
        self.mean = nnx.Variable(jnp.asarray(dense.mean(axis=0, dtype=np.float64), jnp.float32))
        self.spread = nnx.Variable(jnp.asarray(np.where(spread > 0, spread, 1), jnp.float32))

    def __call__(self, dense: jax.Array) -> jax.Array:
        return (dense - self.mean[...]) / self.spread[...]


class Recommender(nnx.Module):
    """Maps a batch's activations and dense values to logits, [batch, num_outputs].

    Args:
        config: The layer sizes.
        embedding: The tables, which the trainer looks up and updates apart from the rest.
        num_bags: Bags of ids in an example, over all tables.
        train_dense: The training examples' dense values, [examples, width]; the width may be 0.
        num_outputs: 1 for the binary head, or the number of items.
        dtype: Of the MLPs' arithmetic.
        rngs: Seeds the MLPs.
    """

    def __init__(
        self,
        config: RecommenderConfig,
        embedding: ShardedEmbedding,
        num_bags: int,
        train_dense: np.ndarray,
        num_outputs: int,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.embedding = embedding
        self.dropout_rate = config.dropout_rate
        dim, dense_width = config.embedding_dim, train_dense.shape[1]
        self.bottom = (
            nnx.Sequential(
                Standardizer(train_dense), MLP([dense_width, *config.bottom_mlp, dim], dtype, rngs)
            )
            if dense_width
            else None
        )
        vectors = num_bags + bool(dense_width)
        features = vectors * dim + vectors * (vectors - 1) // 2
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
        first, second = np.triu_indices(vectors.shape[1], k=1)
        products = jnp.einsum("bid,bjd->bij", vectors, vectors, precision="highest")
        flat = vectors.reshape(len(vectors), -1)
        return self.top(jnp.concatenate([flat, products[:, first, second]], axis=1))
