"""The sequential recommender as a task for the trainer."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from tpuframe import embedding
from tpuframe.embedding.optimizers import Arrays, RowOptimizer
from tpuframe.layers import Execution
from tpuframe.layers.loss_chunks import map_tokens
from tpuframe.models.sequential.config import SequentialConfig
from tpuframe.models.sequential.model import (
    INIT_STDDEV,
    TABLE,
    SequentialRecommender,
    softmax_losses,
)
from tpuframe.parallel.memory import loss_chunk_count
from tpuframe.parallel.sharding import batch_shards, constrain
from tpuframe.tasks.sequential.item_vectors import ItemVectors
from tpuframe.training.task import Loss


@dataclasses.dataclass(frozen=True)
class LazyAdamW(embedding.Adam):
    """A row decays only in the steps that touch it."""

    weight_decay: float = 0.0

    def update(self, gradient: jax.Array, state: Arrays, coefficients: Arrays) -> Arrays:
        rows, *moments = super().update(gradient, state, coefficients)
        return rows - coefficients[0] * self.weight_decay * state[0], *moments


@dataclasses.dataclass(frozen=True)
class SequentialTask:
    """One lookup fetches a row's inputs, its targets and its share of the softmax's candidates."""

    config: SequentialConfig
    num_items: int
    num_candidates: int
    batch_size: int
    mesh: Mesh
    execution: Execution
    optimizer: RowOptimizer
    loss_chunks: int = 1
    vectors: ItemVectors | None = None
    init_stddev: float = INIT_STDDEV
    initial_weights: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None

    @property
    def lookups_per_row(self) -> int:
        return 2 * self.config.max_length + -(-self.num_candidates // self.batch_size)

    def build(self, rngs: nnx.Rngs) -> SequentialRecommender:
        table, width = self.item_table(rngs), self.vectors.width if self.vectors else None
        return SequentialRecommender(self.config, table, self.execution, rngs, width)

    def item_table(self, rngs: nnx.Rngs) -> embedding.ShardedEmbedding:
        table = embedding.TableConfig(
            TABLE,
            self.num_items,
            self.config.d_model,
            num_features=self.lookups_per_row,
            optimizer=self.optimizer,
            sharding=self.config.sharding,
            init_stddev=self.init_stddev,
            max_ids_per_example=self.lookups_per_row,
        )
        return embedding.ShardedEmbedding([table], self.batch_size, self.mesh, rngs=rngs)

    def lookup(self, model: SequentialRecommender, batch: Any) -> dict[str, jax.Array]:
        return model.embedding(batch["ids"])

    def loss(self, model: SequentialRecommender, batch: Any, key: jax.Array | None) -> Loss:
        length = self.config.max_length
        vectors = model.embed_items(batch["activations"][TABLE], batch.get("item_vectors"))
        inputs, targets, shares = jnp.split(vectors, [length, 2 * length], axis=1)
        queries = model(constrain(inputs, "batch", None, None), batch["segment_ids"], key)
        candidates = (
            constrain(shares.reshape(-1, vectors.shape[-1]), None, None),
            constrain(batch["candidates"].ravel(), None),
            constrain(batch["log_weights"].ravel(), None),
        )
        weights = (batch["segment_ids"] != 0).astype(jnp.float32)
        metrics = {}
        if "weights" in batch:  # Throughput still counts each event once.
            metrics["tokens"], weights = weights.sum(), weights * batch["weights"]

        def losses_of(queries: jax.Array, targets: jax.Array, ids: jax.Array) -> jax.Array:
            return softmax_losses(queries, targets, ids, *candidates)

        # Every device scores all the candidates, so only the batch splits these logits.
        logit_bytes = 4 * weights.size * len(candidates[0]) / batch_shards(self.mesh)
        chunks = loss_chunk_count(self.loss_chunks, logit_bytes)
        with jax.named_scope("logits_and_loss"):
            losses = map_tokens(losses_of, chunks, queries, targets, batch["targets"])
            return Loss(jnp.sum(losses * weights), weights.sum(), metrics)

    def apply_gradients(
        self,
        model: SequentialRecommender,
        batch: Any,
        gradients: Mapping[str, jax.Array],
        enabled: jax.Array,
    ) -> None:
        model.embedding.apply_gradients(batch["ids"], gradients, enabled)
