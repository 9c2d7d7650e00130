"""`task: t5`: the sections of its config, and the job that they describe."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tpuframe.checkpoint.reader import Arrays, Targets, saved_steps
from tpuframe.checkpoint.run_directory import is_run_directory
from tpuframe.config import Problem
from tpuframe.data import DataConfig, EvalBatches, Tokenizer, TrainingBatches
from tpuframe.data.corpus.prepared import prepare
from tpuframe.data.repacking import RepackedBatches
from tpuframe.data.shapes import Shape
from tpuframe.errors import ConfigError, UserError
from tpuframe.generation.decoding import GenerationConfig
from tpuframe.generation.lowering import DecodeInputs
from tpuframe.layers import Execution
from tpuframe.layers.lora import LoraConfig
from tpuframe.models.config import ModelConfig
from tpuframe.models.family import Pretrained, fastest_spec
from tpuframe.models.loading import from_run, open_pretrained
from tpuframe.models.registry import family_of
from tpuframe.models.warm_start import read_matching
from tpuframe.parallel import pod
from tpuframe.parallel.chips import Chip, chip_for_device_kind
from tpuframe.parallel.compiler import compiler_options
from tpuframe.parallel.memory import MemoryConfig, Work
from tpuframe.parallel.mesh_config import Workload
from tpuframe.pretrained.saved_run import SavedRun
from tpuframe.storage import to_path
from tpuframe.tasks.config import NamedPath, RunConfig, StepInputs, StepShape
from tpuframe.tasks.reader_version import saved_reader_version
from tpuframe.tasks.text.batches import compile_cost, repacked, tiling_on
from tpuframe.tasks.text.generation import decode_inputs
from tpuframe.tasks.text.inheritance import with_inherited
from tpuframe.tasks.text.outputs import TextGenerator, TrainingEvaluation
from tpuframe.tasks.text.sections import EvalConfig, LossConfig
from tpuframe.tasks.text.task import INPUT_KEYS, TARGET_KEYS, TextTask
from tpuframe.tasks.text.vocabulary import added_ids, check_vocabulary, read_fitted, run_tokenizer
from tpuframe.training.job import Job, JobContext

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TextRunConfig(RunConfig):
    model: ModelConfig = dataclasses.field(default_factory=lambda: ModelConfig.from_mapping({}))
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)
    lora: LoraConfig = dataclasses.field(default_factory=LoraConfig)
    generate: GenerationConfig = dataclasses.field(default_factory=GenerationConfig)
    eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)

    def problems(self) -> Iterator[Problem]:
        if self.data.tokenizer is None and self.model.pretrained is None:
            try:  # The section alone cannot tell that it has only the byte tokenizer's sentinels.
                dataclasses.replace(self.data, tokenizer="bytes")
            except ConfigError as error:
                yield from ((f"data.{key}", message) for key, message in error.problems)
        watched, key = self.train.watched_metric, self.train.watching_key
        if watched and not self.data.has_eval:
            yield key, "needs evaluation; set data.eval or data.holdout."
        if self.data.holdout is not None and self.data.eval is not None:
            yield "data.holdout", "takes the place of data.eval; set one of them to null."
        pooled = ["loss", *self.eval.metric_names]
        metrics = pooled + [f"{name}_{x}" for name in self.data.eval_names for x in pooled]
        if (watched or "loss").removeprefix("eval_") not in metrics:
            known = f"evaluation gives {', '.join(metrics)}; choose one, or add to eval.metrics."
            yield key, f"is {watched}, but {known}"
        if self.lora.rank and self.model.pretrained is None:
            yield "lora.rank", "freezes the model's weights, so it needs model.pretrained."

    def named_paths(self) -> Iterator[NamedPath]:
        yield NamedPath("data.train", self.data.to_mapping()["train"] or "", is_data=True)
        yield NamedPath("data.eval", self.data.to_mapping()["eval"], is_data=True)
        yield NamedPath("data.tokenizer", self.data.tokenizer or None)
        yield NamedPath("model.pretrained", self.model.pretrained or None)

    def named_modules(self) -> Iterator[tuple[str, str]]:
        yield from super().named_modules()
        yield from self.model.named_modules()

    def prepare(self, out_dir: str, on_progress: Callable[[Mapping[str, int]], None]) -> str:
        totals = prepare(self.data, self.open_tokenizer(), out_dir, on_progress)
        settings = f"data.train={out_dir}"
        if len(self.data.sources(self.data.train or ())) > 1 and self.data.target_length is None:
            # The config will no longer list the objectives from which the length was derived.
            settings += f" data.target_length={self.data.lengths()[1]}"
        return (
            f"Prepared {totals['records']:,} records as {totals['tokens']:,} tokens "
            f"({totals['unknown']:,} unknown), and skipped {totals['skipped']:,} bad records.\n"
            f"Train on them with {settings}"
        )

    def workload(self) -> Workload:
        return self.model.architecture().workload() if self.model.has_architecture else Workload()

    def row_work(self, memory: MemoryConfig, tensor: int, chip: Chip) -> Work | None:
        shape = self.model.architecture() if self.model.has_architecture else None
        if shape is None or (count := family_of(shape).row_work) is None:
            return None
        element = 2 if self.tpu.mixed_precision else 4
        attention = fastest_spec(chip) if self.model.spec == "auto" else self.model.spec
        work = count(shape, self.data.lengths(), memory, tensor, element, attention)
        return work._replace(is_frozen=bool(self.lora.rank))

    def resolved(self) -> Self:
        model = self.model
        return dataclasses.replace(
            self,
            model=model.written_out(model.architecture()) if model.has_architecture else model,
            data=dataclasses.replace(self.data, target_length=self.data.lengths()[1]),
        )

    def with_sources_read(self) -> Self:
        if self.model.pretrained is None:
            self.model.architecture()  # Raises if there is no preset either.
            return self.resolved()
        source = from_run(run) if (run := self.resumed_run()) else self.open_pretrained()
        return dataclasses.replace(self, model=self.model.shaped_like(source.config)).resolved()

    def for_training(self) -> Self:
        config = with_inherited(self)
        if saved_reader_version(self.run_dir) != 1:
            return config
        return dataclasses.replace(config, data=dataclasses.replace(self.data, reader_version=1))

    def resumed_run(self) -> SavedRun | None:
        """The run that this config goes on with, which needs its source no longer."""
        run_dir = to_path(self.run_dir)
        if not (is_run_directory(run_dir) and saved_steps(run_dir)):
            return None
        run = SavedRun(run_dir)
        return (
            run if run.values.get("model", {}).get("pretrained") == self.model.pretrained else None
        )

    def open_pretrained(self) -> Pretrained:
        try:
            return open_pretrained(self.model.pretrained or "", self.model.checkpoint)
        except UserError as error:
            raise ConfigError([("model.pretrained", str(error))]) from None

    def open_tokenizer(self) -> Tokenizer:
        return run_tokenizer(self)

    def read_pretrained(self, targets: Targets) -> Arrays:
        source, shape = self.open_pretrained(), self.model.architecture()
        read = functools.partial(read_matching, source, shape, trains_the_rest=not self.lora.rank)
        return read_fitted(self, source._replace(read=read), targets)

    def step_inputs(self, context: JobContext) -> StepInputs:
        padded = Shape(context.global_batch_size, *self.data.lengths())
        return _step_inputs(self.text_task(context.mesh), padded, int(self._may_repack))

    def step_shapes(self, context: JobContext) -> Sequence[StepShape]:
        if not self._may_repack:
            return ()
        config = self.for_training()
        task, tokenizer = config.text_task(context.mesh), config.open_tokenizer()
        with contextlib.closing(config._training_batches(tokenizer, context)) as batches:
            packed = config._repacked(batches, context.mesh, task.spec)
        if packed is None:
            return ()
        return [
            StepShape(_step_inputs(task, shape, slots), share, "{} x {}/{}".format(*shape))
            for (shape, slots), share in zip(
                packed.global_shapes(), packed.buckets.shares, strict=True
            )
        ]

    @property
    def _may_repack(self) -> bool:
        return self.data.repack and not self.data.pack

    def _repacked(
        self, batches: TrainingBatches, mesh: Mesh, attention: str | None
    ) -> RepackedBatches | None:
        compiles = compile_cost(mesh, self.train.steps, self.optimizer.decay_steps)
        flops = self.model.architecture().training_flops
        return repacked(
            batches, tiling_on(mesh, attention), flops, self.train.microbatches, compiles
        )

    def decode_inputs(self, devices: Sequence[jax.Device]) -> DecodeInputs:
        return decode_inputs(self, devices)

    def text_task(self, mesh: Mesh) -> TextTask:
        memory, has_source = self.memory_settings, self.model.pretrained is not None
        fastest = fastest_spec(chip_for_device_kind(mesh.devices.flat[0].device_kind))
        execution = Execution(
            dtype=jnp.bfloat16 if self.tpu.mixed_precision else jnp.float32,
            gradient_dtype=jnp.bfloat16 if self.tpu.gradient_compression else jnp.float32,
            remat=memory.remat,
            scan_layers=memory.scan_layers,
        )
        return TextTask(
            self.model.architecture(),
            fastest if self.model.spec == "auto" else self.model.spec,
            execution,
            self.loss.z_loss,
            self.loss.label_smoothing,
            memory.loss_chunks,
            self.lora,
            self.read_pretrained if has_source else None,
            added_ids=added_ids(self) if self.lora.rank else (),
        )

    def steps_per_epoch(self, context: JobContext) -> float:
        with contextlib.closing(self._training_batches(self.open_tokenizer(), context)) as batches:
            return batches.steps_per_epoch()

    def _training_batches(self, tokenizer: Tokenizer, context: JobContext) -> TrainingBatches:
        if self.data.train is None:
            raise ConfigError([("data.train", "is not set; give a file, a folder or a glob.")])
        return TrainingBatches(
            self.data,
            tokenizer,
            seed=self.seed,
            global_batch_size=context.global_batch_size,
            process_index=context.process_index,
            process_count=context.process_count,
        )

    def job(self, context: JobContext) -> Job:
        tokenizer = self.open_tokenizer()
        inputs, architecture = self.step_inputs(context), self.model.architecture()
        check_vocabulary(tokenizer, self.model)
        rows, microbatches = context.global_batch_size, self.train.microbatches
        tiling = tiling_on(context.mesh, inputs.attention) if self.data.repack else None
        batches, packed, held_out = self._training_batches(tokenizer, context), None, None
        if self._may_repack:
            packed = self._repacked(batches, context.mesh, inputs.attention)
        if self.data.has_eval:
            held_out = EvalBatches(
                self.data,
                tokenizer,
                batch_size=rows // microbatches,
                process_index=context.process_index,
                process_count=context.process_count,
                tiling=tiling,
            )
        if pod.is_leader():
            logger.info("%s", batches.summary(packing=packed is None))
        if packed:
            logger.info("%s", packed.describe())
        parameters = f"{architecture.num_parameters:,} parameters"
        logger.info(
            "model: %s with %s, %s attention", self.model.family, parameters, inputs.attention
        )
        evaluation = None
        if held_out is not None:
            text = self.text_generator(tokenizer, context.mesh, rows // microbatches)
            evaluation = TrainingEvaluation(
                text, held_out, self.eval, to_path(self.run_dir), self.train.steps
            )
        return Job(
            task=inputs.task,
            batches=packed or batches,
            evaluate=evaluation.evaluate if evaluation else None,
            identity=self._identity() | batches.fingerprint(),
            flops_per_step=packed.cost_per_step if packed else inputs.flops_per_step,
            save_assets=lambda run_dir: tokenizer.save(run_dir / "tokenizer"),
            finish=evaluation.show_samples if evaluation else None,
        )

    def text_generator(self, tokenizer: Tokenizer, mesh: Mesh, batch_size: int) -> TextGenerator:
        options = compiler_options(self.tpu.xla_optimization_level, mesh.devices.flat[0].platform)
        return TextGenerator(
            tokenizer, self.generate, batch_size, self.seed, options, self.tpu.chip
        )

    def _identity(self) -> dict[str, Any]:
        facts = {f"model.{key}": x for key, x in self.model.architecture().to_mapping().items()}
        facts.pop("model.dropout_rate", None)
        facts.pop("model.attention_dropout_rate", None)
        facts |= {"model.pretrained": self.model.pretrained, "lora.rank": self.lora.rank}
        return facts | ({"lora.alpha": self.lora.alpha} if self.lora.rank else {})


def _step_inputs(task: TextTask, shape: Shape, slots: int) -> StepInputs:
    """`slots` is the most examples in a repacked row, or 0 for a batch that is not repacked."""
    rows, inputs, targets = shape
    widths = dict.fromkeys(INPUT_KEYS, inputs) | dict.fromkeys(TARGET_KEYS, targets)
    widths |= {"example_ids": slots} if slots else {}
    batch = {key: jax.ShapeDtypeStruct((rows, n), jnp.int32) for key, n in widths.items()}
    flops = rows * task.config.training_flops(inputs, targets)
    return StepInputs(task, batch, task.spec, rows * (inputs + targets), flops)
