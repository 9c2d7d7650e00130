"""Ranks the whole catalogue for histories, and scores that ranking on held-out events."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.data.ragged import Ragged, offsets_of
from tpuframe.models.sequential.model import TABLE, SequentialRecommender
from tpuframe.parallel.top_k import TopItems, sharded_top_k
from tpuframe.tasks.recsys.tables import host_rows
from tpuframe.tasks.sequential.batches import enqueue
from tpuframe.tasks.sequential.events import UNKNOWN
from tpuframe.tasks.sequential.packing import PADDING, fill_rows, find_slots
from tpuframe.tasks.sequential.task import SequentialTask
from tpuframe.training.prefetch import place_batch

_QUERIES_A_CALL = 256
_USERS_A_PASS = 32768


class HeldOut(NamedTuple):
    histories: Ragged
    targets: np.ndarray

    @classmethod
    def of(cls, histories: Ragged, from_end: int, among: np.ndarray | bool = True) -> "HeldOut":
        """Each user's event that is `from_end` from the end, if others come before it.

        `among`, bool [users], limits them to some users.
        """
        has_one = (histories.lengths > from_end) & among
        starts, lengths = histories.starts[has_one], histories.lengths[has_one] - from_end
        before = Ragged.from_slices(histories.values, starts, lengths)
        return cls(before, histories.values[starts + lengths])

    def can_be_ranked(self) -> np.ndarray:
        """Whether the catalogue has each target, and an item of the history before it."""
        return (self.targets != UNKNOWN) & (_known(self.histories).lengths > 0)


def ranking_metrics(ranks: np.ndarray, count: int, cutoffs: Sequence[int]) -> dict[str, float]:
    """Recall and NDCG over `count` targets. `ranks`, from 1, may leave out those not found."""
    metrics = {}
    for k in cutoffs:
        metrics[f"recall_at_{k}"] = float(np.sum(ranks <= k) / count)
        metrics[f"ndcg_at_{k}"] = float(np.sum(1 / np.log2(ranks[ranks <= k] + 1)) / count)
    return metrics


class Ranker:
    """Holds one state of the weights. All hosts pass it the same histories."""

    def __init__(self, task: SequentialTask, model: SequentialRecommender) -> None:
        self._task, self._layer = task, model.embedding
        self._graph, self._state = nnx.split(model)
        self._own_rows = host_rows(task.mesh, task.batch_size)

    def evaluate(self, held_out: HeldOut) -> dict[str, float]:
        """A target that cannot be ranked is a miss, and is left out of the loss."""
        cutoffs, count = self._task.config.recall_at, len(held_out.targets)
        found_at, losses, is_known = [], [], held_out.can_be_ranked()
        for start in range(0, count, _USERS_A_PASS):
            users = slice(start, start + _USERS_A_PASS)
            histories, targets = held_out.histories.take(users), held_out.targets[users]
            top = self.top_items(histories, max(cutoffs), targets)
            found_at.append(
                np.nonzero((top.items == targets[:, None]) & np.isfinite(top.scores))[1]
            )
            losses.append((top.log_normalizers - top.target_scores)[is_known[users]])
        ranks, all_losses = np.concatenate(found_at) + 1, np.concatenate(losses)
        metrics = {"loss": float(all_losses.mean(dtype=np.float64)) if len(all_losses) else np.nan}
        return metrics | ranking_metrics(ranks, count, cutoffs)

    def top_items(self, histories: Ragged, k: int, targets: np.ndarray | None = None) -> TopItems:
        """The best `k` next items, as NumPy arrays. A history with no known item gets none."""
        task, histories, size = self._task, _known(histories), _QUERIES_A_CALL
        count, spare = len(histories), -len(histories) % size
        queries = np.pad(self._queries(histories), ((0, spare), (0, 0)))
        targets = np.full(count, UNKNOWN, np.int32) if targets is None else targets
        targets = np.pad(targets, (0, spare))
        parts = []
        for start in range(0, count, size):
            users = slice(start, start + size)
            top = sharded_top_k(
                self._item_vectors,
                queries[users],
                self._excluded(histories.take(users)),
                targets[users],
                k=min(k, task.num_items),
                num_items=task.num_items,
                mesh=task.mesh,
            )
            parts.append(jax.device_get(top))
        scores, *rest = (np.concatenate(x)[:count] for x in zip(*parts, strict=True))
        return TopItems(np.where(histories.lengths[:, None] > 0, scores, -np.inf), *rest)  # type: ignore[arg-type]

    def _excluded(self, histories: Ragged) -> np.ndarray:
        pairs = np.stack([np.arange(len(histories)).repeat(histories.lengths), histories.values])
        pairs = pairs if self._task.config.exclude_seen else pairs[:, :0]
        size = 16 * _QUERIES_A_CALL
        while size < pairs.shape[1]:
            size *= 4  # Each size is a compile.
        spare = ((0, 0), (0, size - pairs.shape[1]))
        return np.pad(pairs, spare, constant_values=PADDING).astype(np.int32)

    def _queries(self, histories: Ragged) -> np.ndarray:
        """The model's output at the last event of each history."""
        task, length = self._task, self._task.config.max_length
        queries = np.zeros((len(histories), task.config.d_model), np.float32)
        lengths = np.minimum(histories.lengths, length)
        users = np.flatnonzero(lengths)
        if not len(users):
            return queries
        slots = find_slots(lengths[users], length)
        users = users[slots.occupants(lengths[users], np.arange(len(users)))]
        for first in range(0, slots.num_rows, task.batch_size):
            chosen, rows = slots.in_rows(first + np.arange(task.batch_size))
            own, columns = users[chosen], slots.columns[chosen]
            starts = histories.offsets[own + 1] - lengths[own]
            recent = Ragged.from_slices(histories.values, starts, lengths[own])
            items, segment_ids = fill_rows(recent, rows, columns, (task.batch_size, length))
            batch = self._batch(items, segment_ids=segment_ids[self._own_rows])
            with jax.set_mesh(task.mesh):
                outputs = np.asarray(_encode(self._graph, task.mesh, self._state, batch))
            queries[own] = outputs[rows, columns + lengths[own] - 1]
        return queries

    @functools.cached_property
    def _item_vectors(self) -> jax.Array:
        """Every item's embedding, in order and split over the devices, from ordinary lookups."""
        task, features = self._task, self._task.lookups_per_row
        per_row = features * -(-task.num_items // (task.batch_size * features))
        is_split = task.batch_size % task.mesh.size == 0
        by_rows = NamedSharding(
            task.mesh, PartitionSpec(task.mesh.axis_names if is_split else None)
        )
        shape = task.batch_size, per_row, task.config.d_model
        vectors = jnp.zeros(shape, jnp.float32, device=by_rows)
        first_items = per_row * np.arange(task.batch_size)[:, None]
        for column in range(0, per_row, features):
            items = first_items + column + np.arange(features)
            batch = self._batch(np.where(items < task.num_items, items, PADDING))
            vectors = _copy_rows(self._graph, by_rows, self._state, batch, vectors, column)
        return _spread(vectors, task.mesh)

    def _batch(self, items: np.ndarray, **others: np.ndarray) -> Any:
        spare = ((0, 0), (0, self._task.lookups_per_row - items.shape[1]))
        own = np.pad(items[self._own_rows], spare, constant_values=PADDING)
        if self._task.vectors:
            others["item_vectors"] = self._task.vectors.of(own)
        return place_batch(
            {"ids": enqueue(self._layer, own, "inference"), **others}, self._task.mesh
        )


def _known(histories: Ragged) -> Ragged:
    is_known = histories.values != UNKNOWN
    return Ragged(histories.values[is_known], offsets_of(is_known)[histories.offsets])


def _look_up(model: SequentialRecommender, batch: Any) -> jax.Array:
    return model.embed_items(model.embedding(batch["ids"])[TABLE], batch.get("item_vectors"))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _encode(graph: Any, mesh: Mesh, state: nnx.State, batch: Any) -> jax.Array:
    model, segment_ids = nnx.merge(graph, state), batch["segment_ids"]
    vectors = _look_up(model, batch)[:, : segment_ids.shape[1]]
    outputs = model(vectors, segment_ids).astype(jnp.float32)
    return jax.lax.with_sharding_constraint(outputs, NamedSharding(mesh, PartitionSpec()))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=4)
def _copy_rows(
    graph: Any, sharding: Any, state: nnx.State, batch: Any, vectors: jax.Array, column: int
) -> jax.Array:
    found = _look_up(nnx.merge(graph, state), batch)
    vectors = jax.lax.dynamic_update_slice_in_dim(vectors, found, column, axis=1)
    return jax.lax.with_sharding_constraint(vectors, sharding)


@functools.partial(jax.jit, static_argnums=1)
def _spread(vectors: jax.Array, mesh: Mesh) -> jax.Array:
    flat = vectors.reshape(-1, vectors.shape[-1])
    flat = jnp.pad(flat, ((0, -len(flat) % mesh.size), (0, 0)))
    return jax.lax.with_sharding_constraint(
        flat, NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    )
