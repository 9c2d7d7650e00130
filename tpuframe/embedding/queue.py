"""A host-side queue that holds each step to one enqueue, or one for each local device."""

import threading
from collections.abc import Sequence

from tpuframe.embedding.batch import BatchPart, PerTable, SparseBatch, parse_mode
from tpuframe.embedding.layer import ShardedEmbedding
from tpuframe.errors import UserError


class EmbeddingQueue:
    """Collects the inputs of coming steps, from any thread, and hands them out in step order.

    It keeps no table, so `layer` may come from `nnx.eval_shape`.
    """

    def __init__(self, layer: ShardedEmbedding) -> None:
        self._builder = layer._builder
        self._mode = layer.mode
        self._lock = threading.Lock()
        self._pending: dict[int, dict[int | None, BatchPart]] = {}
        self._last_dequeued: int | None = None

    def enqueue(
        self,
        step: int,
        sample_indices: PerTable,
        embedding_indices: PerTable,
        aggregation_weights: PerTable = None,
        mode_override: str = "unspecified",
        combiners: Sequence[str] | None = None,
        device_ordinal: int | None = None,
    ) -> None:
        """Adds inputs for `step`; the other arguments are those of `ShardedEmbedding.enqueue`."""
        mode = parse_mode("mode_override", mode_override, unspecified=self._mode)
        part = self._builder.check(
            sample_indices, embedding_indices, aggregation_weights, mode, combiners, device_ordinal
        )
        with self._lock:
            if self._last_dequeued is not None and step <= self._last_dequeued:
                raise UserError(
                    f"cannot enqueue step {step}: step {self._last_dequeued} is already dequeued"
                )
            parts = self._pending.setdefault(step, {})
            if parts and (device_ordinal is None or None in parts or device_ordinal in parts):
                raise UserError(
                    f"step {step} is already enqueued; a step takes one enqueue, "
                    "or one for each device_ordinal"
                )
            if any((p.mode, p.combiners) != (mode, part.combiners) for p in parts.values()):
                raise UserError(f"all devices of step {step} need the same mode and combiners")
            parts[device_ordinal] = part

    def dequeue(self, step: int) -> SparseBatch:
        """Removes and returns the batch of `step`, which must be complete and the earliest."""
        with self._lock:
            if step not in self._pending:
                raise UserError(f"nothing is enqueued for step {step}")
            if step != min(self._pending):
                raise UserError(f"dequeue step {min(self._pending)} before step {step}")
            parts = self._pending[step]
            devices = range(self._builder.placement.num_local_shards)
            ordinals: Sequence[int | None] = [None] if None in parts else devices
            if missing := [str(ordinal) for ordinal in ordinals if ordinal not in parts]:
                raise UserError(f"step {step} is missing device_ordinal {', '.join(missing)}")
            del self._pending[step]
            self._last_dequeued = step
        return self._builder.build([parts[ordinal] for ordinal in ordinals])
