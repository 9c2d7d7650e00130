"""The recommender as a task for the trainer: its loss, its metrics and its evaluation."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.models.recommender.config import RecommenderConfig
from tpuframe.models.recommender.model import Recommender
from tpuframe.tasks.recommender.batches import Batch
from tpuframe.tasks.recsys.values import Progress
from tpuframe.training.prefetch import place_batch
from tpuframe.training.task import Loss


@dataclass(frozen=True)
class RecommenderTask:
    """`lookup` and `apply_gradients` have the trainer update the tables sparsely."""

    head: str
    create_model: Callable[[nnx.Rngs], Recommender]
    initial_weights: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None

    def build(self, rngs: nnx.Rngs) -> Recommender:
        return self.create_model(rngs)

    def lookup(self, model: Recommender, batch: Batch) -> dict[str, jax.Array]:
        return model.embedding(batch["ids"])

    def loss(self, model: Recommender, batch: Batch, key: jax.Array | None) -> Loss:
        logits = model(batch["activations"], batch["dense"], key)
        return Loss(example_losses(self.head, logits, batch["labels"]).sum(), len(logits))

    def apply_gradients(
        self,
        model: Recommender,
        batch: Batch,
        gradients: Mapping[str, jax.Array],
        enabled: jax.Array,
    ) -> None:
        model.embedding.apply_gradients(batch["ids"], gradients, enabled)


def example_losses(head: str, logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The loss [batch] of logits [batch, outputs] and labels [batch]."""
    if head == "binary":
        return optax.sigmoid_binary_cross_entropy(logits[:, 0], labels)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def label_ranks(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Each label's rank [batch] among logits [batch, items], from 1. It loses ties and NaNs."""
    own = jnp.take_along_axis(logits, labels[:, None], axis=1)
    return jnp.sum(~(logits < own), axis=1)


def area_under_roc(scores: np.ndarray, labels: np.ndarray) -> float:
    """The chance that a positive outscores a negative, with ties counting half."""
    negatives, positives = np.sort(scores[labels == 0]), scores[labels == 1]
    below = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))
    return float(below / (2 * len(positives) * len(negatives)))


class Scorer:
    """Runs one state of the weights over batches from `Batcher.in_order`."""

    def __init__(self, config: RecommenderConfig, model: Recommender, mesh: Mesh) -> None:
        self._config, self._mesh = config, mesh
        self._graph, self._state = nnx.split(model)

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Keeps every example's score, since AUC is no sum over batches."""
        losses, scores, labels = self._run(batches, top=None)
        metrics = {"loss": float(losses.mean(dtype=np.float64))}
        if self._config.head == "next_item":
            recalls = {
                f"recall_at_{k}": float(np.mean(scores <= k)) for k in self._config.recall_at
            }
            return metrics | recalls
        return metrics | ({"auc": area_under_roc(scores, labels)} if np.ptp(labels) else {})

    def predict(self, batches: Iterable[Batch], top: int) -> list[dict[str, Any]]:
        """A click's probability, or the `top` likeliest items with theirs."""
        if self._config.head == "binary":
            logits = self._run(batches, top=None)[1].astype(np.float64)
            return [{"score": score} for score in np.exp(-np.logaddexp(0, -logits)).tolist()]
        scores, items = (x.tolist() for x in self._run(batches, top))
        return [{"items": i, "scores": s} for i, s in zip(items, scores, strict=True)]

    def _run(self, batches: Iterable[Batch], top: int | None) -> list[np.ndarray]:
        results, progress = [], Progress("scored")
        for batch in batches:
            static = self._graph, self._config.head, top, self._mesh
            found = _score_batch(*static, self._state, place_batch(batch, self._mesh))
            is_real, *outputs = jax.device_get(found)
            results.append([output[is_real] for output in outputs])
            progress.add(int(is_real.sum()))
        return [np.concatenate(pieces) for pieces in zip(*results, strict=True)]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _score_batch(
    graph: Any, head: str, top: int | None, mesh: Mesh, state: nnx.State, batch: Batch
) -> tuple[jax.Array, ...]:
    """The mask, and then the top items, or else each loss, logit or label's rank, and label."""
    model, labels = nnx.merge(graph, state), batch["labels"]
    logits = model(model.embedding(batch["ids"]), batch["dense"])
    outputs: tuple[jax.Array, ...]
    if top is None:
        scores = logits[:, 0] if head == "binary" else label_ranks(logits, labels)
        outputs = example_losses(head, logits, labels), scores, labels
    else:
        best, items = jax.lax.top_k(logits, min(top, logits.shape[1]))
        outputs = jnp.exp(best - jax.nn.logsumexp(logits, axis=1, keepdims=True)), items
    on_every_host = NamedSharding(mesh, PartitionSpec())
    return jax.lax.with_sharding_constraint((batch["is_real"], *outputs), on_every_host)
