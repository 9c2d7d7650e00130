"""The recommender as a task for the trainer, and its evaluation."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.models.recommender.config import RecommenderConfig
from tpuframe.models.recommender.model import Recommender
from tpuframe.tasks.recommender.batches import Batch
from tpuframe.tasks.recommender.metrics import area_under_roc, example_losses, label_ranks
from tpuframe.training.prefetch import place_batch
from tpuframe.training.task import Loss


@dataclass(frozen=True)
class RecommenderTask:
    """`lookup` and `apply_gradients` have the trainer update the tables sparsely."""

    head: str
    create_model: Callable[[nnx.Rngs], Recommender]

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


class Evaluator:
    """Scores every example, since AUC is no sum over batches."""

    def __init__(self, config: RecommenderConfig, mesh: Mesh) -> None:
        self._config, self._mesh = config, mesh
        on_every_host = NamedSharding(mesh, PartitionSpec())
        self._score = jax.jit(self._score_batch, static_argnums=0, out_shardings=on_every_host)

    def __call__(
        self, model: Recommender, batches: Iterable[Batch], count: int
    ) -> dict[str, float]:
        """The metrics of the first `count` examples of `batches`."""
        graph, state = nnx.split(model)
        results = [
            jax.device_get(self._score(graph, state, place_batch(batch, self._mesh)))
            for batch in batches
        ]
        losses, scores, labels = (np.concatenate(x)[:count] for x in zip(*results, strict=True))
        metrics = {"loss": float(losses.mean(dtype=np.float64))}
        if self._config.head == "binary":
            return metrics | {"auc": area_under_roc(scores, labels)}
        return metrics | {
            f"recall_at_{k}": float(np.mean(scores <= k)) for k in self._config.recall_at
        }

    def _score_batch(
        self, graph: nnx.GraphDef[Recommender], state: nnx.State, batch: Batch
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each example's loss, its logit or its label's rank, and its label."""
        model, head, labels = nnx.merge(graph, state), self._config.head, batch["labels"]
        logits = model(model.embedding(batch["ids"]), batch["dense"])
        scores = logits[:, 0] if head == "binary" else label_ranks(logits, labels)
        return example_losses(head, logits, labels), scores, labels
