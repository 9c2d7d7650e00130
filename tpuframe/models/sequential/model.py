"""SASRec (Kang and McAuley, 2018) built of T5's layers, and its sampled softmax."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.embedding import ShardedEmbedding
from tpuframe.kernels.attention import matmul_precision
from tpuframe.layers import (
    Execution,
    RMSNorm,
    TransformerBlock,
    TransformerBlockSubmodules,
    layer_spec,
)
from tpuframe.layers.dropout import split_key
from tpuframe.models.sequential.config import SequentialConfig

TABLE = "items"
INIT_STDDEV = 0.02
_MASKED = -1e30  # Finite, since the target may be the only candidate.


class SequentialRecommender(nnx.Module):
    """Maps a history's embeddings to queries, whose dot product with an item's is its score.

    With `vector_width`, items also have vectors of that width, which describe their content.
    """

    def __init__(
        self,
        config: SequentialConfig,
        embedding: ShardedEmbedding,
        execution: Execution,
        rngs: nnx.Rngs,
        vector_width: int | None = None,
    ) -> None:
        self.config, self.embedding = config, embedding
        layer_config = config.layer_config(execution)
        self.input_norm = RMSNorm(layer_config)
        layers = TransformerBlockSubmodules(
            [layer_spec(config.spec, causal=True)] * config.num_layers
        )
        self.stack = TransformerBlock(layer_config, submodules=layers, rngs=rngs)
        # The bias is not zero, or an item with no vector and an untrained row would be all zeros.
        normal = nnx.initializers.normal(INIT_STDDEV)
        options: dict[str, Any] = {"kernel_init": normal, "bias_init": normal, "rngs": rngs}
        self.projection = (
            nnx.Linear(vector_width, config.d_model, precision="highest", **options)
            if vector_width
            else None
        )

    def embed_items(self, rows: jax.Array, vectors: jax.Array | None) -> jax.Array:
        """Each item's row [..., d_model], plus the projection of its vector [..., vector_width]."""
        if self.projection is None or vectors is None:
            return rows
        return rows + self.projection(vectors)

    def __call__(
        self, vectors: jax.Array, segment_ids: jax.Array, key: jax.Array | None = None
    ) -> jax.Array:
        """[batch, length, d_model] to the same. Each history is a segment, and 0 is padding."""
        first, middle, last = split_key(key, 3)
        x = _dropout(self.input_norm(vectors), self.config.input_dropout_rate, first)
        x = self.stack(x, segment_ids, dropout_key=middle)
        return _dropout(x, self.config.output_dropout_rate, last)


def softmax_losses(
    queries: jax.Array,
    targets: jax.Array,
    target_ids: jax.Array,
    candidates: jax.Array,
    candidate_ids: jax.Array,
    log_weights: jax.Array,
) -> jax.Array:
    """[batch, length] cross entropies, whose sums over other items run over weighted candidates.

    With every item as a candidate of weight 1, this is the full softmax. For a sample, a weight
    is the inverse of the times that the item is expected in it (the logQ correction).
    """
    own = jnp.sum(queries.astype(jnp.float32) * targets, axis=-1)
    offsets = jnp.where(target_ids[..., None] == candidate_ids, _MASKED, log_weights)
    return jax.nn.softplus(_logsumexp(queries, candidates, offsets) - own)


# Autodiff would write the logits' gradient and then its transpose, which doubles a CPU's step.
@jax.custom_vjp
def _logsumexp(queries: jax.Array, candidates: jax.Array, offsets: jax.Array) -> jax.Array:
    return _forward(queries, candidates, offsets)[0]


def _forward(
    queries: jax.Array, candidates: jax.Array, offsets: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    logits = _product("bld,cd->blc", queries, candidates, queries.dtype) + offsets
    peak = logits.max(-1)
    terms = jnp.exp(logits - peak[..., None])
    total = terms.sum(-1)
    return jnp.log(total) + peak, (queries, candidates, terms.astype(queries.dtype), total)


def _backward(saved: tuple[jax.Array, ...], dy: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    queries, candidates, terms, total = saved
    scale = (dy / total)[..., None]
    d_queries = scale * _product("blc,cd->bld", terms, candidates, terms.dtype)
    scaled = jax.lax.optimization_barrier(jnp.moveaxis(scale * queries, -1, 0))
    d_columns = jax.lax.optimization_barrier(_product("dbl,blc->dc", scaled, terms, terms.dtype))
    return d_queries.astype(queries.dtype), d_columns.T, None


_logsumexp.defvjp(_forward, _backward)


def _product(equation: str, a: jax.Array, b: jax.Array, dtype: jnp.dtype) -> jax.Array:
    operands, precision = (a.astype(dtype), b.astype(dtype)), matmul_precision(dtype)
    return jnp.einsum(equation, *operands, precision=precision, preferred_element_type=jnp.float32)


def _dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    """A mask for each event: T5's one mask a row would be shared by all the row's users."""
    if key is None or not rate:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)
