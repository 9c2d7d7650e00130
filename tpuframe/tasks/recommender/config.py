"""`task: recommender`: the sections of its config, and the job that they describe."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from tpuframe import embedding
from tpuframe.config import Problem
from tpuframe.errors import ConfigError, DataError
from tpuframe.models.recommender.config import RecommenderConfig
from tpuframe.models.recommender.model import Recommender
from tpuframe.tasks.config import NamedPath, RunConfig, StepInputs
from tpuframe.tasks.recommender.batches import Batcher, ShuffledBatches
from tpuframe.tasks.recommender.records import Examples, read_examples
from tpuframe.tasks.recommender.sections import RecommenderDataConfig, as_tuple
from tpuframe.tasks.recommender.task import Evaluator, RecommenderTask
from tpuframe.training.job import Job, JobContext
from tpuframe.training.optimizer import make_schedule
from tpuframe.training.trainer import Trainer

logger = logging.getLogger(__name__)

_ROW_OPTIMIZERS: dict[str, Any] = {
    "sgd": embedding.SGD,
    "adagrad": embedding.Adagrad,
    "row_wise_adagrad": embedding.RowWiseAdagrad,
    "adam": embedding.Adam,
    "ftrl": embedding.FTRL,
}
_FIXED_MODEL_KEYS = ("head", "embedding_dim", "bottom_mlp", "top_mlp", "embedding_optimizer")


@dataclasses.dataclass(frozen=True)
class RecommenderRunConfig(RunConfig):
    task: str = "recommender"
    model: RecommenderConfig = dataclasses.field(default_factory=RecommenderConfig)
    data: RecommenderDataConfig = dataclasses.field(default_factory=RecommenderDataConfig)

    def problems(self) -> Iterator[Problem]:
        if self.train.keep_best and self.data.eval is None:
            yield "train.keep_best", "needs evaluation; set data.eval."
        if self.train.microbatches > 1:
            yield "train.microbatches", "must be 1, since tables are updated from whole batches."
        if self.tpu.gradient_compression:
            yield "tpu.gradient_compression", "does not apply to a recommender; remove it."
        if self.model.backend == "sparsecore" and not self.tpu.experimental_features:
            yield (
                "model.backend",
                "sparsecore has never run on a TPU; set tpu.experimental_features.",
            )
        if not self.data.dense_fields and self.model.bottom_mlp != RecommenderConfig.bottom_mlp:
            yield "model.bottom_mlp", "has no input; remove it, or set data.dense_fields."

    def named_paths(self) -> Iterator[NamedPath]:
        yield NamedPath("data.train", self.data.train or "", is_data=True)
        yield NamedPath("data.eval", self.data.eval, is_data=True)

    def job(self, context: JobContext) -> Job:
        if context.process_count > 1 and context.global_batch_size % context.mesh.size:
            message = f"must be a multiple of the pod's {context.mesh.size} devices."
            raise ConfigError([("train.global_batch_size", message)])
        train, held_out = self._read_data()
        everything = [train] if held_out is None else [train, held_out]
        tables, num_outputs = self._tables(everything, context), self._num_outputs(everything)

        def create_model(rngs: nnx.Rngs) -> Recommender:
            layer = embedding.ShardedEmbedding(
                tables,
                context.global_batch_size,
                context.mesh,
                backend=self.model.backend,
                experimental_features=self.tpu.experimental_features,
                rngs=rngs,
            )
            num_bags = sum(table.num_features for table in tables)
            dtype = jnp.bfloat16 if self.tpu.mixed_precision else jnp.float32
            return Recommender(self.model, layer, num_bags, train.dense, num_outputs, dtype, rngs)

        batcher = Batcher(
            nnx.eval_shape(lambda: create_model(nnx.Rngs(0))).embedding,
            [table.combiner for table in self.data.tables],
            context.global_batch_size,
            context.process_index,
            context.process_count,
        )
        evaluator = Evaluator(self.model, context.mesh)

        def evaluate(trainer: Trainer) -> dict[str, float]:
            assert held_out is not None
            return evaluator(trainer.model, batcher.in_order(held_out), len(held_out))

        sizes = ", ".join(f"{t.name} {t.vocabulary_size:,} x {t.dim}" for t in tables)
        logger.info("data: %s training examples; tables: %s", f"{len(train):,}", sizes)
        return Job(
            task=RecommenderTask(self.model.head, create_model),
            batches=ShuffledBatches(batcher, train, self.seed),
            evaluate=None if held_out is None else evaluate,
            identity=self._identity(train, tables),
        )

    def step_inputs(self, context: JobContext) -> StepInputs:
        return super().step_inputs(context)._replace(tokens_per_step=context.global_batch_size)

    def state_advice(self, optimizer_size: str | None, has_tables: bool) -> Iterator[str]:
        if optimizer_size and self.model.embedding_optimizer in ("adagrad", "adam", "ftrl"):
            frees = f"which frees nearly {optimizer_size}"
            yield f"Set model.embedding_optimizer=sgd, {frees}, or row_wise_adagrad."
        yield "Lower model.embedding_dim, or the vocabulary_size of a hashed field."

    def _read_data(self) -> tuple[Examples, Examples | None]:
        if self.data.train is None:
            raise ConfigError([("data.train", "is not set; give a file, a folder or a glob.")])
        train = read_examples(self.data.train, self.data, self.model)
        if self.data.eval is None:
            return train, None
        held_out = read_examples(self.data.eval, self.data, self.model, like=train)
        if self.model.head == "binary" and len(np.unique(held_out.labels)) == 1:
            label = held_out.labels[0]
            raise DataError(f"data.eval: every label is {label}, but AUC needs both 0 and 1")
        return train, held_out

    def _tables(self, datasets: list[Examples], context: JobContext) -> list[embedding.TableConfig]:
        rate = self.model.embedding_learning_rate
        end = self.optimizer.decay_steps or self.train.steps
        peak = dataclasses.replace(self.optimizer, learning_rate=rate, decay_steps=end)
        optimizer = _ROW_OPTIMIZERS[self.model.embedding_optimizer](make_schedule(peak))
        tables = []
        for features, *columns in zip(self.data.tables, *(d.tables for d in datasets), strict=True):
            largest_id = max(int(column.ids.values.max(initial=0)) for column in columns)
            longest = max(1, *(column.most_ids_in_an_example for column in columns))
            tables.append(
                embedding.TableConfig(
                    features.table_name,
                    features.vocabulary_size or largest_id + 1,
                    self.model.embedding_dim,
                    num_features=len(as_tuple(features.fields)),
                    optimizer=optimizer,
                    sharding=self.model.sharding,
                    # Hosts prefetch on a thread, where they cannot agree on a size.
                    max_ids_per_example=longest if context.process_count > 1 else None,
                )
            )
        return tables

    def _num_outputs(self, datasets: list[Examples]) -> int:
        if self.model.head == "binary":
            return 1
        return self.model.num_items or 1 + max(int(data.labels.max()) for data in datasets)

    def _identity(self, train: Examples, tables: list[embedding.TableConfig]) -> dict[str, Any]:
        model = self.model.to_mapping()
        identity = {f"model.{key}": model[key] for key in _FIXED_MODEL_KEYS}
        identity["data.train"] = train.fingerprint()
        for features, table in zip(self.data.tables, tables, strict=True):
            summary = f"{table.vocabulary_size:,} rows, {features.combiner}"
            identity[f"data.sparse_fields: {table.name}"] = summary
        return identity
