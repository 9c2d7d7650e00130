"""`task: t5`: the sections of its config. job.py builds what they describe."""

import contextlib
import dataclasses
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import jax
from jax.sharding import Mesh

from tpuframe.checkpoint.reader import saved_steps
from tpuframe.checkpoint.run_directory import is_run_directory
from tpuframe.config import Problem
from tpuframe.config.imports import is_import_path
from tpuframe.data import DataConfig, Tokenizer
from tpuframe.data.corpus.prepared import prepare
from tpuframe.data.examples import ExampleMaker
from tpuframe.errors import ConfigError, UserError
from tpuframe.generation.decoding import GenerationConfig
from tpuframe.generation.lowering import DecodeInputs
from tpuframe.layers.lora import LoraConfig
from tpuframe.models.config import ModelConfig
from tpuframe.models.family import Pretrained, fastest_spec
from tpuframe.models.fewer_layers import with_fewer_layers
from tpuframe.models.loading import from_run, open_pretrained
from tpuframe.models.registry import family_of
from tpuframe.objectives.base import Objective, ObjectiveSettings
from tpuframe.objectives.contrastive import ContrastiveConfig
from tpuframe.objectives.distillation import Distillation, DistillConfig
from tpuframe.objectives.dpo import DpoConfig
from tpuframe.objectives.grpo import GrpoConfig
from tpuframe.objectives.retrieval import RetrievalObjective
from tpuframe.parallel.chips import Chip
from tpuframe.parallel.compiler import compiler_options
from tpuframe.parallel.memory import MemoryConfig, Work
from tpuframe.parallel.mesh_config import Workload
from tpuframe.pretrained.saved_run import SavedRun
from tpuframe.storage import to_path
from tpuframe.tasks.config import NamedPath, RunConfig, StepInputs, StepShape
from tpuframe.tasks.reader_version import saved_reader_version
from tpuframe.tasks.resolution import Reading, resolve
from tpuframe.tasks.text import job, post_training
from tpuframe.tasks.text.frozen import with_teacher
from tpuframe.tasks.text.generation import decode_inputs
from tpuframe.tasks.text.inheritance import with_inherited, with_input_format
from tpuframe.tasks.text.metrics import METRICS
from tpuframe.tasks.text.outputs import TextGenerator
from tpuframe.tasks.text.preview import preview
from tpuframe.tasks.text.sections import EvalConfig, LossConfig
from tpuframe.tasks.text.task import TextTask
from tpuframe.tasks.text.vocabulary import run_tokenizer
from tpuframe.training.job import Job, JobContext


@dataclasses.dataclass(frozen=True)
class TextRunConfig(RunConfig):
    model: ModelConfig = dataclasses.field(default_factory=lambda: ModelConfig.from_mapping({}))
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)
    lora: LoraConfig = dataclasses.field(default_factory=LoraConfig)
    generate: GenerationConfig = dataclasses.field(default_factory=GenerationConfig)
    eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)
    distill: DistillConfig = dataclasses.field(default_factory=DistillConfig)
    dpo: DpoConfig = dataclasses.field(default_factory=DpoConfig)
    grpo: GrpoConfig = dataclasses.field(default_factory=GrpoConfig)
    contrastive: ContrastiveConfig = dataclasses.field(default_factory=ContrastiveConfig)

    def checks(self) -> list[Iterator[Problem]]:
        return [*super().checks(), self._unread_sections(), post_training.problems(self)]

    def _unread_sections(self) -> Iterator[Problem]:
        used = self.objective.section
        for name, section in self.objective_sections().items():
            if name not in (used, Distillation.section) and section != type(section)():
                unread = f"data.objective={self.data.objective} does not read this section"
                yield name, f"{unread}; remove it, or set data.objective={name}."

    def problems(self) -> Iterator[Problem]:
        watched, key = self.train.watched_metric, self.train.watching_key
        if watched and not self.data.has_eval:
            yield key, "needs evaluation; set data.eval or data.holdout."
        if self.data.holdout is not None and self.data.eval is not None:
            yield "data.holdout", "takes the place of data.eval; set one of them to null."
        objective = self.objective
        scores_text = any(name in METRICS for name in self.eval.metric_names)
        if scores_text and not (objective.prompt and objective.reference):
            yield "eval.metrics", "scores generated text, and this objective has none; remove it."
        ranks = isinstance(objective, RetrievalObjective)
        if self.data.train and self.eval.retrieval_metrics and not ranks:
            names = ", ".join(self.eval.retrieval_metrics)
            yield "eval.metrics", f"{names} is for data.objective=contrastive or rerank; remove it."
        pooled = ["loss", *self.eval.metric_names]
        metrics = pooled + [f"{name}_{x}" for name in self.data.eval_names for x in pooled]
        # An objective's own metrics are known only once its loss is traced.
        if (watched or "loss").removeprefix("eval_") not in metrics and not objective.has_own_loss:
            known = f"evaluation gives {', '.join(metrics)}; choose one, or add to eval.metrics."
            yield key, f"is {watched}, but {known}"
        if self.data.train and self.data.has_negatives and not self._reads("negative"):
            yield "data.negative_field", "is for data.objective=contrastive or rerank; remove it."
        if self.data.train and self.data.document_prefix and not objective.trains_embedder:
            yield "data.document_prefix", "is for data.objective=contrastive; remove it."
        if self.model.spec == "fused_softmax" and self.mesh.context not in ("auto", 1):
            yield "model.spec", "fused_softmax needs whole rows; with mesh.context, set it to auto."
        if self.lora.rank and self.model.pretrained is None:
            yield "lora.rank", "freezes the model's weights, so it needs model.pretrained."

    def _reads(self, name: str) -> bool:
        return any(name in source.templates for source in self.data.all_sources())

    def named_paths(self) -> Iterator[NamedPath]:
        yield NamedPath("data.train", self.data.to_mapping()["train"] or "", is_data=True)
        yield NamedPath("data.eval", self.data.to_mapping()["eval"], is_data=True)
        yield NamedPath("eval.candidates", self.eval.candidates, is_data=True)
        yield NamedPath("data.tokenizer", self.data.tokenizer or None)
        yield NamedPath("model.pretrained", self.model.pretrained or None, is_model=True)
        yield NamedPath("distill.teacher", self.distill.teacher or None, is_model=True)

    def named_modules(self) -> Iterator[tuple[str, str]]:
        yield from super().named_modules()
        yield from self.model.named_modules()
        if is_import_path(self.grpo.reward):
            yield "grpo.reward", self.grpo.reward.partition(":")[0]
        for objective in dict.fromkeys(source.objective for source in self.data.all_sources()):
            if is_import_path(objective):
                yield "data.objective", objective.partition(":")[0]

    def check_without_data(self) -> None:
        config = resolve(self, Reading.EVERYTHING)
        tokenizer, lengths = config.open_tokenizer(), config.data.lengths()
        for source in config.data.all_sources():
            for converter in source.converter.mixture():
                ExampleMaker(converter, source.prefix, tokenizer, lengths)

    def prepare(self, out_dir: str, on_progress: Callable[[Mapping[str, int]], None]) -> str:
        totals = prepare(
            with_input_format(self).data, self._tokenizer_alone(), out_dir, on_progress
        )
        settings = f"data.train={out_dir}"
        if len(self.data.sources(self.data.train or ())) > 1 and self.data.target_length is None:
            # The config will no longer list the objectives from which the length was derived.
            settings += f" data.target_length={self.data.lengths()[1]}"
        return (
            f"Prepared {totals['records']:,} records as {totals['tokens']:,} tokens "
            f"({totals['unknown']:,} unknown), and skipped {totals['skipped']:,} bad records.\n"
            f"Train on them with {settings}"
        )

    def preview(self, rows: int) -> Iterator[str]:
        data = with_input_format(self).data
        if saved_reader_version(self.run_dir) == 1:
            data = dataclasses.replace(data, reader_version=1)
        return preview(data, self._tokenizer_alone(), self.seed, self.preview_batch_size, rows)

    def _tokenizer_alone(self) -> Tokenizer:
        """For a command that needs no model, and so opens it only if it must."""
        # The number of sentinels after a bare SentencePiece file depends on the model's family.
        needs_family = self.model.pretrained and self.data.tokenizer
        return (self.filled_in(Reading.MODEL) if needs_family else self).open_tokenizer()

    def workload(self) -> Workload:
        model = self.model.architecture().workload() if self.model.has_architecture else Workload()
        has_ring = self.model.spec != "fused_softmax"
        return dataclasses.replace(model, row_length=max(self.data.lengths()) if has_ring else None)

    def row_work(self, memory: MemoryConfig, tensor: int, chip: Chip) -> Work | None:
        shape = self.model.architecture() if self.model.has_architecture else None
        if shape is None or (count := family_of(shape).row_work) is None:
            return None
        element = 2 if self.tpu.mixed_precision else 4
        attention = fastest_spec(chip) if self.model.spec == "auto" else self.model.spec
        lengths = [group.length for group in self.objective.packed_groups()]
        work = count(
            shape, self.objective.stack_lengths(lengths), memory, tensor, element, attention
        )
        return work.times(self.objective.texts_per_example or 1)._replace(
            is_frozen=bool(self.lora.rank)
        )

    def filled_in(self, reading: Reading) -> Self:
        config = with_teacher(self) if reading >= Reading.MODEL else self
        model = config.model
        if reading >= Reading.MODEL and model.pretrained is not None:
            source = from_run(run) if (run := self.resumed_run()) else self.open_pretrained()
            model = model.shaped_like(source.config, source.guessed)
        if reading >= Reading.MODEL or model.has_architecture:
            model = model.written_out(model.architecture())  # Raises if nothing names a model.
            model = model.as_embedder() if self.objective.trains_embedder else model
        data = with_input_format(self).data if reading >= Reading.MODEL else self.data
        data = dataclasses.replace(data, target_length=data.lengths()[1], inherit=())
        if reading < Reading.EVERYTHING:
            return dataclasses.replace(config, model=model, data=data)
        if saved_reader_version(self.run_dir) == 1:
            data = dataclasses.replace(data, reader_version=1)
        return with_inherited(dataclasses.replace(config, model=model, data=data))

    def corrections(self) -> Iterator[str]:
        from tpuframe.data.corrections import corrections_to_text

        return corrections_to_text(self.data)

    def resumed_run(self) -> SavedRun | None:
        """The run that this config goes on with, which needs its source no longer."""
        run_dir = to_path(self.run_dir)
        if not (is_run_directory(run_dir) and saved_steps(run_dir)):
            return None
        run = SavedRun(run_dir)
        return (
            run if run.values.get("model", {}).get("pretrained") == self.model.pretrained else None
        )

    def trained_run(self) -> SavedRun | None:
        """For a command such as `eval`, the run whose model it was given."""
        return None

    def open_pretrained(self) -> Pretrained:
        """A student may keep only some of the layers."""
        try:
            source = open_pretrained(self.model.pretrained or "", self.model.checkpoint)
        except UserError as error:
            raise ConfigError([("model.pretrained", str(error))]) from None
        return with_fewer_layers(source, self.model.shape) if self.distill.teacher else source

    def open_tokenizer(self) -> Tokenizer:
        return run_tokenizer(self)

    @property
    def objective(self) -> Objective:
        objective = typing.cast(Objective, self.data.converter())
        if self.distill.teacher is not None and not objective.has_own_loss:
            objective = Distillation(objective)
        if objective.section:
            objective.settings = getattr(self, objective.section)
        return objective

    def objective_sections(self) -> dict[str, ObjectiveSettings]:
        """The sections that belong to one objective each, by name."""
        return {name: x for name, x in vars(self).items() if isinstance(x, ObjectiveSettings)}

    def job(self, context: JobContext) -> Job:
        return job.text_job(self, context)

    def text_task(self, mesh: Mesh) -> TextTask:
        return job.text_task(self, mesh)

    def step_inputs(self, context: JobContext) -> StepInputs:
        return job.largest_step(self, context)

    def step_shapes(self, context: JobContext) -> Sequence[StepShape]:
        return job.repacked_steps(self, context)

    def decode_inputs(self, devices: Sequence[jax.Device]) -> DecodeInputs:
        return decode_inputs(self, devices)

    def steps_per_epoch(self, context: JobContext) -> float:
        batches = job.training_batches(self.data, self.open_tokenizer(), self.seed, context)
        with contextlib.closing(batches):
            return batches.steps_per_epoch()

    def text_generator(self, tokenizer: Tokenizer, mesh: Mesh, batch_size: int) -> TextGenerator:
        options = compiler_options(self.tpu.xla_optimization_level, mesh.devices.flat[0].platform)
        return TextGenerator(
            tokenizer, self.generate, batch_size, self.seed, options, self.tpu.chip
        )
