"""`task: recommender`: the sections of its config, and the job that they describe."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from tpuframe import embedding
from tpuframe.config import Problem
from tpuframe.errors import DataError
from tpuframe.models.recommender.config import RecommenderConfig
from tpuframe.models.recommender.model import Recommender
from tpuframe.parallel.memory import MemoryConfig
from tpuframe.tasks.config import NamedPath, RunConfig, StepInputs
from tpuframe.tasks.reader_version import saved_reader_version
from tpuframe.tasks.recommender.batches import Batcher, ShuffledBatches
from tpuframe.tasks.recommender.records import Encoder
from tpuframe.tasks.recommender.sections import RecommenderDataConfig
from tpuframe.tasks.recommender.spool import Dataset, read_dataset
from tpuframe.tasks.recommender.summary import Summary, summarize
from tpuframe.tasks.recommender.table_sizes import Sizes, StoredTable
from tpuframe.tasks.recommender.task import RecommenderTask, Scorer
from tpuframe.tasks.recommender.warm_start import at_least, earlier_sizes, with_more_outputs
from tpuframe.tasks.recsys.tables import ReadAhead, host_rows, table_problems, table_schedule
from tpuframe.tasks.recsys.warm_start import (
    EARLIER_STEPS,
    checkpoint_problems,
    find_origin,
    with_inherited_keys,
)
from tpuframe.tasks.resolution import Reading
from tpuframe.training.job import Job, JobContext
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
_read_ahead = ReadAhead()


@dataclasses.dataclass(frozen=True)
class RecommenderRunConfig(RunConfig):
    task: str = "recommender"
    model: RecommenderConfig = dataclasses.field(default_factory=RecommenderConfig)
    data: RecommenderDataConfig = dataclasses.field(default_factory=RecommenderDataConfig)

    def problems(self) -> Iterator[Problem]:
        if self.train.watched_metric and not self.data.has_eval:
            yield self.train.watching_key, "needs evaluation; set data.eval or data.holdout."
        yield from table_problems(self)
        yield from checkpoint_problems(self.model)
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
        yield NamedPath("model.pretrained", self.model.pretrained)

    def corrections(self) -> Iterator[str]:
        return self.data.corrections()

    def named_extras(self) -> Iterator[str]:
        yield from super().named_extras()
        if self.model.backend == "sparsecore":
            yield "sparsecore"

    def filled_in(self, reading: Reading) -> Self:
        if reading is Reading.NOTHING:
            return self
        config = with_inherited_keys(self, before_keys_existed={"reader_version": 1})
        version = saved_reader_version(self.run_dir) or config.data.reader_version
        return dataclasses.replace(
            config, data=dataclasses.replace(config.data, reader_version=version)
        )

    def steps_per_epoch(self, context: JobContext) -> float:
        train, _ = _read_ahead.keep((self.data, self.model), self._read_data())
        return len(train) / context.global_batch_size

    def job(self, context: JobContext) -> Job:
        mesh, batch_size = context.mesh, context.global_batch_size
        own_rows = host_rows(mesh, batch_size)
        self._say_what_memory_keys_do_not_apply()
        origin = find_origin(self)
        earlier = earlier_sizes(origin, self) if origin and self.model.pretrained else None
        earlier_steps = origin.earlier_steps if origin else 0
        train, held_out = _read_ahead.take((self.data, self.model), self._read_data)
        summaries = [summarize(d, self.data.num_features) for d in (train, held_out) if d]
        if held_out and self.model.head == "binary" and len(labels := summaries[1].labels) == 1:
            key = "data.holdout" if self.data.holdout else "data.eval"
            raise DataError(f"{key}: every label is {labels[0]}, but AUC needs both 0 and 1")
        sizes = self._sizes(summaries, earlier)
        # Hosts prefetch on a thread, where they cannot agree on the size of a batch.
        most_ids = np.max([summary.most_ids_in_an_example for summary in summaries], axis=0)
        fixed_ids = most_ids.clip(1).tolist() if context.process_count > 1 else None
        moments = summaries[0].dense_mean, summaries[0].dense_deviation

        def create_model(sizes: Sizes, rngs: nnx.Rngs) -> Recommender:
            tables = self.tables(sizes, fixed_ids, earlier_steps)
            return self.create_model(tables, moments, sizes.num_outputs, batch_size, mesh, rngs)

        def initial_weights(targets: Mapping[str, Any]) -> dict[str, Any]:
            assert origin is not None and earlier is not None
            build = functools.partial(create_model, earlier)
            weights = origin.grown_weights(build, mesh, sizes.table_rows, self.seed)
            return with_more_outputs(weights, len(self.model.top_mlp), sizes.num_outputs)

        build = functools.partial(create_model, sizes)
        layer = nnx.eval_shape(lambda: build(nnx.Rngs(0))).embedding
        batcher = Batcher(layer, self.data.tables, batch_size, own_rows)

        def evaluate(trainer: Trainer) -> dict[str, float]:
            assert held_out is not None
            return Scorer(self.model, trainer.model, mesh).evaluate(batcher.in_order(held_out))

        rows = ", ".join(f"{name} {count:,}" for name, count in sizes.table_rows.items())
        if len(sizes.table_rows) > 5:
            rows = f"{sum(sizes.table_rows.values()):,} in {len(sizes.table_rows)} tables"
        width = self.model.embedding_dim
        logger.info(f"data: {len(train):,} training examples; table rows of width {width}: {rows}")
        load = initial_weights if origin and not origin.is_own else None
        return Job(
            task=RecommenderTask(self.model.head, build, load),
            batches=ShuffledBatches(batcher, train, self.seed),
            evaluate=evaluate if held_out else None,
            identity=self._identity(summaries[0], sizes) | {EARLIER_STEPS: earlier_steps},
        )

    def tables(
        self, sizes: Sizes, most_ids: Sequence[int] | None = None, earlier_steps: int = 0
    ) -> list[embedding.TableConfig]:
        schedule = table_schedule(self, self.model.embedding_learning_rate, earlier_steps)
        optimizer = _ROW_OPTIMIZERS[self.model.embedding_optimizer](schedule)
        return [
            embedding.TableConfig(
                name,
                rows,
                self.model.embedding_dim,
                num_features=self.data.num_features[number],
                optimizer=optimizer,
                sharding=self.model.sharding,
                max_ids_per_example=most_ids[number] if most_ids else None,
            )
            for number, (name, rows) in enumerate(sizes.table_rows.items())
        ]

    def create_model(
        self,
        tables: list[embedding.TableConfig],
        dense_moments: tuple[np.ndarray, np.ndarray],
        num_outputs: int,
        batch_size: int,
        mesh: Mesh,
        rngs: nnx.Rngs,
    ) -> Recommender:
        layer = embedding.ShardedEmbedding(
            tables,
            batch_size,
            mesh,
            backend=self.model.backend,
            experimental_features=self.tpu.experimental_features,
            rngs=rngs,
        )
        num_bags = sum(self.data.num_features)
        dtype = jnp.bfloat16 if self.tpu.mixed_precision else jnp.float32
        return Recommender(self.model, layer, num_bags, dense_moments, num_outputs, dtype, rngs)

    def step_inputs(self, context: JobContext) -> StepInputs:
        return super().step_inputs(context)._replace(tokens_per_step=context.global_batch_size)

    def state_advice(self, optimizer_size: str | None, has_tables: bool) -> Iterator[str]:
        if optimizer_size and self.model.embedding_optimizer in ("adagrad", "adam", "ftrl"):
            frees = f"which frees nearly {optimizer_size}"
            yield f"Set model.embedding_optimizer=sgd, {frees}, or row_wise_adagrad."
        yield "Lower model.embedding_dim, or the vocabulary_size of a hashed field."

    def _say_what_memory_keys_do_not_apply(self) -> None:
        memory, default = self.memory_settings, MemoryConfig()
        keys = [
            f"memory.{key}={str(getattr(memory, key)).lower()}"
            for key in ("remat", "scan_layers", "loss_chunks")
            if getattr(memory, key) not in (getattr(default, key), "none")
        ]
        if keys:
            remedy = "to save memory, lower train.global_batch_size"
            logger.warning(
                "this model has no transformer layers, so %s does not apply; %s",
                " and ".join(keys),
                remedy,
            )

    def _read_data(self) -> tuple[Dataset, Dataset | None]:
        data, encoder = self.data, Encoder(self.data, self.model)
        train = read_dataset(data.train_paths, encoder, "train")
        if data.eval is not None:
            return train, read_dataset(data.eval, encoder, "eval")
        if not data.holdout:
            return train, None
        if not 0 < (count := round(len(train) * data.holdout)) < len(train):
            raise DataError(f"data.holdout={data.holdout} takes {count} of {len(train)} examples")
        return train.split_at(len(train) - count)

    def _sizes(self, summaries: list[Summary], earlier: Sizes | None) -> Sizes:
        largest_ids = np.max([summary.largest_ids for summary in summaries], axis=0).tolist()
        table_rows = {
            table.table_name: table.vocabulary_size or largest + 1
            for table, largest in zip(self.data.tables, largest_ids, strict=True)
        }
        num_items = self.model.num_items or max(summary.labels.stop for summary in summaries)
        num_outputs = 1 if self.model.head == "binary" else num_items
        sizes = Sizes(table_rows, len(summaries[0].dense_mean), num_outputs)
        return at_least(sizes, earlier) if earlier else sizes

    def _identity(self, train: Summary, sizes: Sizes) -> dict[str, Any]:
        """What a resume must find unchanged."""
        model = self.model.to_mapping()
        identity = {f"model.{key}": model[key] for key in _FIXED_MODEL_KEYS}
        identity["data.train"] = train.fingerprint
        for table in self.data.tables:
            rows = sizes.table_rows[table.table_name]
            identity |= StoredTable(table.table_name, rows, table.combiner).to_identity()
        return identity
