"""`task: sequential`: the sections of its config, and the job that they describe."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from tpuframe.config import Problem
from tpuframe.config.values import untyped
from tpuframe.embedding.optimizers import RowOptimizer
from tpuframe.layers import Execution
from tpuframe.models.family import fastest_spec
from tpuframe.models.sequential.config import SequentialConfig
from tpuframe.models.sequential.model import INIT_STDDEV, TABLE
from tpuframe.parallel.chips import chip_for_device_kind
from tpuframe.parallel.mesh_config import Workload
from tpuframe.tasks.config import NamedPath, RunConfig, StepInputs
from tpuframe.tasks.recsys.tables import ReadAhead, host_rows, table_problems, table_schedule
from tpuframe.tasks.recsys.warm_start import checkpoint_problems, own_origin, with_inherited_keys
from tpuframe.tasks.resolution import Reading
from tpuframe.tasks.sequential import summary
from tpuframe.tasks.sequential.batches import Candidates, HistoryBatches, RowDropout, TrainingRows
from tpuframe.tasks.sequential.dataset import Catalogue, Dataset, has_vectors, open_dataset
from tpuframe.tasks.sequential.event_files import EventDataConfig
from tpuframe.tasks.sequential.events import Events
from tpuframe.tasks.sequential.popularity import Popularity
from tpuframe.tasks.sequential.ranking import HeldOut, Ranker
from tpuframe.tasks.sequential.task import LazyAdamW, SequentialTask
from tpuframe.training.job import Job, JobContext
from tpuframe.training.trainer import Trainer

logger = logging.getLogger(__name__)

_SHAPE_KEYS = ("d_model", "d_ff", "num_heads", "num_layers")
VECTOR_KEYS = ("item_vector_dim", "row_dropout_rate")
_FEW_STEPS = 500
_read_ahead = ReadAhead()


@dataclasses.dataclass(frozen=True)
class SequentialRunConfig(RunConfig):
    task: str = "sequential"
    model: SequentialConfig = dataclasses.field(default_factory=SequentialConfig)
    data: EventDataConfig = dataclasses.field(default_factory=EventDataConfig)

    def problems(self) -> Iterator[Problem]:
        yield from table_problems(self)
        yield from checkpoint_problems(self.model)
        if self.train.watched_metric and not self.data.held_out_events:
            yield self.train.watching_key, "needs evaluation; set data.held_out_events to 1 or 2."
        for key in () if self.data.item_vectors or self.model.pretrained else VECTOR_KEYS:
            if getattr(self.model, key) != getattr(SequentialConfig, key):
                yield f"model.{key}", "has no input; remove it, or set data.item_vectors."
        is_weighted = self.model.new_event_weight != SequentialConfig.new_event_weight
        if is_weighted and not self.model.pretrained:
            yield "model.new_event_weight", "is for a warm start; set model.pretrained too."
        names = [f"{name}_at_{k}" for k in self.model.recall_at for name in ("recall", "ndcg")]
        if (self.train.keep_best or "loss").removeprefix("eval_") not in ("loss", *names):
            known = f"evaluation gives loss, {', '.join(names)}; choose one."
            yield "train.keep_best", f"is {self.train.keep_best}, but {known}"

    def named_paths(self) -> Iterator[NamedPath]:
        yield NamedPath("data.train", self.data.train or "", is_data=True)
        yield NamedPath("data.item_vectors", self.data.item_vectors, is_data=True)
        yield NamedPath("model.pretrained", self.model.pretrained)

    def corrections(self) -> Iterator[str]:
        return self.data.corrections(read_every_split=True)

    def filled_in(self, reading: Reading) -> Self:
        if reading is Reading.NOTHING:
            return self
        config = with_inherited_keys(self)
        if "keep_duplicates" in config.data.given_keys or not (own := own_origin(self.run_dir)):
            return config
        # A run from before this key existed kept its duplicates, and must resume with them.
        keeps = untyped(own.run.values).get("data", {}).get("keep_duplicates", True)
        return dataclasses.replace(
            config, data=dataclasses.replace(self.data, keep_duplicates=keeps)
        )

    def workload(self) -> Workload:
        model = self.model
        return Workload(
            model.num_parameters,
            fsdp_dimensions={"model.d_model": model.d_model},
            tensor_dimensions={"model.num_heads": model.num_heads, "model.d_ff": model.d_ff},
        )

    def steps_per_epoch(self, context: JobContext) -> float:
        dataset = _read_ahead.keep(self._data_settings, open_dataset(self))
        return len(self._rows(dataset.catalogue.events)) / context.global_batch_size

    def job(self, context: JobContext) -> Job:
        batch_size, model = context.global_batch_size, self.model
        own_rows = host_rows(context.mesh, batch_size)
        dataset = _read_ahead.take(self._data_settings, lambda: open_dataset(self))
        events, vectors = dataset.catalogue.events, dataset.catalogue.vectors
        rows, num_items = self._rows(events), len(events.items)
        is_trained = events.is_trained_on(self.data.held_out_events)
        popularity = Popularity(events.histories.values[is_trained], num_items)
        # An item with no events could only be pushed down, which would undo what its vector says.
        among = popularity.items_with_events() if vectors else None
        candidates = Candidates(rows.targets, num_items, model.negatives, self.seed, among)
        task = self._training_task(dataset, candidates.count, context)
        layer = nnx.eval_shape(lambda: task.item_table(nnx.Rngs(0)))
        row_dropout = RowDropout(vectors, model.row_dropout_rate, self.seed) if vectors else None
        self._describe(dataset, len(rows), candidates, popularity)

        evaluation = functools.partial(self._evaluation, task, events, popularity)
        identity = {f"model.{key}": getattr(model, key) for key in (*_SHAPE_KEYS, "max_length")}
        return Job(
            task=task,
            batches=HistoryBatches(
                layer, rows, candidates, batch_size, own_rows, row_dropout, model.new_event_weight
            ),
            evaluate=evaluation(self.data.held_out_events) if self.data.held_out_events else None,
            test=evaluation(1) if self.data.held_out_events == 2 else None,
            identity=identity | dataset.identity,
            save_assets=dataset.catalogue.save,
        )

    def sequential_task(
        self, catalogue: Catalogue, batch_size: int, mesh: Mesh, optimizer: RowOptimizer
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
        num_items = len(catalogue.events.items)
        return SequentialTask(
            model,
            num_items,
            min(num_items, model.negatives),
            batch_size,
            mesh,
            execution,
            optimizer,
            memory.loss_chunks,
            catalogue.vectors,
            # With vectors, a row holds only what the item's own events add, so it starts at zero.
            init_stddev=0 if catalogue.vectors else INIT_STDDEV,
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

    @property
    def _data_settings(self) -> tuple[Any, ...]:
        return self.run_dir, self.model, self.data

    def _rows(self, events: Events) -> TrainingRows:
        held_out = events.held_out_counts(self.data.held_out_events)
        length = self.model.max_length
        return TrainingRows(events.histories, length, self.seed, held_out, events.learned)

    def _training_task(
        self, dataset: Dataset, num_candidates: int, context: JobContext
    ) -> SequentialTask:
        dense, origin, rate = self.optimizer, dataset.origin, self.model.embedding_learning_rate
        peak = dense.learning_rate if rate is None else rate
        schedule = table_schedule(self, peak, origin.earlier_steps if origin else 0)
        optimizer = LazyAdamW(schedule, dense.beta1, dense.beta2, weight_decay=dense.weight_decay)
        batch_size = context.global_batch_size
        task = self.sequential_task(dataset.catalogue, batch_size, context.mesh, optimizer)
        task = dataclasses.replace(task, num_candidates=num_candidates)
        if origin is None or origin.is_own:
            return task

        shape = {f"model.{key}": getattr(self.model, key) for key in _SHAPE_KEYS}
        origin.refuse_differences(origin.identity, shape)
        earlier = dataclasses.replace(task, num_items=dataset.earlier_items)
        if has_vectors(origin.manifest):
            saved = untyped(origin.run.values)["model"]["item_vector_dim"]
            key = "model.item_vector_dim"
            origin.refuse_differences({key: saved}, {key: self.model.item_vector_dim})
        else:
            earlier = dataclasses.replace(earlier, vectors=None, init_stddev=INIT_STDDEV)

        def initial_weights(targets: Mapping[str, Any]) -> dict[str, Any]:
            rows = {TABLE: task.num_items}
            weights = origin.grown_weights(earlier.build, context.mesh, rows, self.seed)
            # If the vectors are new, their projection starts at zero, and so changes no score.
            new = {name: x for name, x in targets.items() if name not in weights}
            return weights | {name: np.zeros(x.shape, x.dtype) for name, x in new.items()}

        return dataclasses.replace(task, initial_weights=initial_weights)

    def _evaluation(
        self, task: SequentialTask, events: Events, popularity: Popularity, from_end: int
    ) -> Callable[[Trainer], dict[str, float]] | None:
        """Ranks each user's event that is `from_end` from the end. None if no user has one."""
        among = events.held_out_counts(self.data.held_out_events) >= from_end
        if not (among & (events.histories.lengths > from_end)).any():
            return None

        def evaluate(trainer: Trainer) -> dict[str, float]:
            held_out, model = HeldOut.of(events.histories, from_end, among), self.model
            baseline = popularity.evaluate(held_out, model.recall_at, model.exclude_seen)
            return Ranker(task, trainer.model).evaluate(held_out) | baseline

        return evaluate

    def _describe(
        self, dataset: Dataset, num_rows: int, candidates: Candidates, popularity: Popularity
    ) -> None:
        events, steps = dataset.catalogue.events, self.train.steps or 0
        softmax = f"{candidates.count:,} sampled" if candidates.is_sampled else "all"
        logger.info(
            f"data: {len(events.histories.values):,} events of {len(events.users):,} users on "
            f"{len(events.items):,} items, in {num_rows:,} rows; softmax over {softmax} items"
        )
        if self.train.epochs and steps < _FEW_STEPS and not self.model.pretrained:
            logger.info(f"{steps} steps are few to learn from; on a small log, raise train.epochs")
        summary.report_duplicates(dataset.num_duplicates, self.data.keep_duplicates)
        summary.report_null_ids(events)
        summary.report_held_out(events, self.data.held_out_events, self.model.exclude_seen)
        summary.report_vectors(dataset.catalogue, len(popularity.items_with_events()))
