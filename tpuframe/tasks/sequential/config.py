"""`task: sequential`: the sections of its config, and the job that they describe."""

import dataclasses
import logging
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from tpuframe.config import Problem
from tpuframe.embedding.optimizers import RowOptimizer
from tpuframe.layers import Execution
from tpuframe.models.family import fastest_spec
from tpuframe.models.sequential.config import SequentialConfig
from tpuframe.parallel.chips import chip_for_device_kind
from tpuframe.parallel.mesh_config import Workload
from tpuframe.tasks.config import NamedPath, RunConfig, StepInputs
from tpuframe.tasks.recsys.tables import ReadAhead, host_rows, table_problems, table_schedule
from tpuframe.tasks.sequential.batches import Candidates, HistoryBatches, TrainingRows
from tpuframe.tasks.sequential.events import EventDataConfig, Events, read_events
from tpuframe.tasks.sequential.ranking import HeldOut, Ranker
from tpuframe.tasks.sequential.task import LazyAdamW, SequentialTask
from tpuframe.training.job import Job, JobContext
from tpuframe.training.trainer import Trainer

logger = logging.getLogger(__name__)

_FIXED_MODEL_KEYS = ("d_model", "d_ff", "num_heads", "num_layers", "max_length")
_FEW_STEPS = 500
_read_ahead = ReadAhead()


@dataclasses.dataclass(frozen=True)
class SequentialRunConfig(RunConfig):
    task: str = "sequential"
    model: SequentialConfig = dataclasses.field(default_factory=SequentialConfig)
    data: EventDataConfig = dataclasses.field(default_factory=EventDataConfig)

    def problems(self) -> Iterator[Problem]:
        yield from table_problems(self)
        names = [f"{name}_at_{k}" for k in self.model.recall_at for name in ("recall", "ndcg")]
        if (self.train.keep_best or "loss").removeprefix("eval_") not in ("loss", *names):
            known = f"evaluation gives loss, {', '.join(names)}; choose one."
            yield "train.keep_best", f"is {self.train.keep_best}, but {known}"

    def named_paths(self) -> Iterator[NamedPath]:
        yield NamedPath("data.train", self.data.train or "", is_data=True)

    def workload(self) -> Workload:
        model = self.model
        return Workload(
            model.num_parameters,
            fsdp_dimensions={"model.d_model": model.d_model},
            tensor_dimensions={"model.num_heads": model.num_heads, "model.d_ff": model.d_ff},
        )

    def steps_per_epoch(self, context: JobContext) -> float:
        events = _read_ahead.keep(self.data, self._read_events())
        return len(self._rows(events)) / context.global_batch_size

    def job(self, context: JobContext) -> Job:
        batch_size = context.global_batch_size
        own_rows = host_rows(context.mesh, batch_size)
        events = _read_ahead.take(self.data, self._read_events)
        rows, num_items = self._rows(events), len(events.items)
        candidates = Candidates(rows.targets, num_items, self.model.negatives, self.seed)
        task = self.sequential_task(num_items, batch_size, context.mesh, self._table_optimizer())
        layer = nnx.eval_shape(lambda: task.item_table(nnx.Rngs(0)))
        self._describe(events, len(rows), candidates)

        def ranking(from_end: int) -> Callable[[Trainer], dict[str, float]]:
            return lambda trainer: Ranker(task, trainer.model).evaluate(
                HeldOut.of(events.histories, from_end)
            )

        identity = {f"model.{key}": getattr(self.model, key) for key in _FIXED_MODEL_KEYS}
        return Job(
            task=task,
            batches=HistoryBatches(layer, rows, candidates, batch_size, own_rows),
            evaluate=ranking(from_end=2),
            test=ranking(from_end=1),
            identity=identity | {"data.train": events.fingerprint()},
            save_assets=events.save,
        )

    def sequential_task(
        self, num_items: int, batch_size: int, mesh: Mesh, optimizer: RowOptimizer
    ) -> SequentialTask:
        model, memory = self.model, self.memory_settings
        if model.spec == "auto":
            chip = chip_for_device_kind(mesh.devices.flat[0].device_kind)
            model = dataclasses.replace(model, spec=fastest_spec(chip))
        execution = Execution(
            dtype=jnp.bfloat16 if self.tpu.mixed_precision else jnp.float32,
            remat=memory.remat,
            scan_layers=memory.scan_layers,
        )
        return SequentialTask(
            model, num_items, batch_size, mesh, execution, optimizer, memory.loss_chunks
        )

    def step_inputs(self, context: JobContext) -> StepInputs:
        inputs, events = (
            super().step_inputs(context),
            context.global_batch_size * self.model.max_length,
        )
        assert isinstance(inputs.task, SequentialTask)
        return inputs._replace(attention=inputs.task.config.spec, tokens_per_step=events)

    def state_advice(self, optimizer_size: str | None, has_tables: bool) -> Iterator[str]:
        yield "Lower model.d_model, which is the item table's width."

    def _read_events(self) -> Events:
        return read_events(self.data.train_paths, self.data)

    def _rows(self, events: Events) -> TrainingRows:
        return TrainingRows(events.histories, self.model.max_length, self.seed)

    def _table_optimizer(self) -> LazyAdamW:
        dense = self.optimizer
        schedule = table_schedule(self, self.model.embedding_learning_rate or dense.learning_rate)
        return LazyAdamW(schedule, dense.beta1, dense.beta2, weight_decay=dense.weight_decay)

    def _describe(self, events: Events, num_rows: int, candidates: Candidates) -> None:
        softmax = f"{candidates.count:,} sampled" if candidates.is_sampled else "all"
        logger.info(
            f"data: {len(events.histories.values):,} events of {len(events.users):,} users on "
            f"{len(events.items):,} items, in {num_rows:,} rows; softmax over {softmax} items"
        )
        if self.train.epochs and (steps := self.train.steps or 0) < _FEW_STEPS:
            logger.info(f"{steps} steps are few to learn from; on a small log, raise train.epochs")
        before, targets = HeldOut.of(events.histories, from_end=2)
        if short := len(events.users) - len(targets):
            logger.info(f"{short:,} users have under 3 events, and so no eval event")
        is_repeat = before.values == targets.repeat(before.lengths)
        share = np.logical_or.reduceat(is_repeat, before.starts).mean()
        if self.model.exclude_seen and share:
            logger.warning(
                f"{share:.2%} of eval events repeat an item that the user has seen, and count as "
                "misses; to rank seen items too, set model.exclude_seen=false"
            )
