"""`task: t5`: the sections of its config, and the job that they describe."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tpuframe import data
from tpuframe.config import Problem
from tpuframe.data.config import DataConfig
from tpuframe.errors import ConfigError, DataError, UserError
from tpuframe.layers import Execution
from tpuframe.models.t5 import cost
from tpuframe.models.t5.decoding import GenerationConfig
from tpuframe.models.t5.lora import LoraConfig
from tpuframe.models.t5.pretrained import Source, find_run, open_source
from tpuframe.models.t5.saved_run import SavedRun
from tpuframe.models.t5.specs import fastest_spec
from tpuframe.models.t5.task import INPUT_KEYS, TARGET_KEYS, T5Task
from tpuframe.parallel import pod
from tpuframe.parallel.chips import Chip, chip_for_device_kind
from tpuframe.parallel.compiler import compiler_options
from tpuframe.parallel.memory import MemoryConfig, Work
from tpuframe.parallel.mesh_config import Workload
from tpuframe.run.config import RunConfig, StepInputs
from tpuframe.run.t5_outputs import TextModel, TrainingEvaluation
from tpuframe.run.t5_sections import EvalConfig, LossConfig, ModelConfig
from tpuframe.storage import to_path
from tpuframe.training.checkpoint import saved_steps
from tpuframe.training.run_directory import is_run_directory
from tpuframe.training.task import Job, JobContext

if TYPE_CHECKING:
    from tpuframe.data import Tokenizer

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class T5RunConfig(RunConfig):
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)
    lora: LoraConfig = dataclasses.field(default_factory=LoraConfig)
    generate: GenerationConfig = dataclasses.field(default_factory=GenerationConfig)
    eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)

    def problems(self) -> Iterator[Problem]:
        if self.train.keep_best and self.data.eval is None:
            yield "train.keep_best", "needs evaluation; set data.eval."
        figures = ["loss", *self.eval.metric_names]
        if (self.train.keep_best or "loss").removeprefix("eval_") not in figures:
            known = f"evaluation gives {', '.join(figures)}; choose one, or add to eval.metrics."
            yield "train.keep_best", f"is {self.train.keep_best}, but {known}"
        if self.lora.rank and self.model.pretrained is None:
            yield "lora.rank", "freezes the model's weights, so it needs model.pretrained."

    def workload(self) -> Workload:
        if not self.model.has_architecture:
            return Workload()
        t5 = self.model.architecture()
        return Workload(
            t5.num_parameters,
            fsdp_dimensions={"model.d_model": t5.d_model},
            tensor_dimensions={"model.num_heads": t5.num_heads, "model.d_ff": t5.d_ff},
        )

    def row_work(self, memory: MemoryConfig, tensor: int, chip: Chip) -> Work | None:
        if not self.model.has_architecture:
            return None
        t5, element = self.model.architecture(), 2 if self.tpu.mixed_precision else 4
        attention = fastest_spec(chip) if self.model.spec == "auto" else self.model.spec
        work = cost.row_work(t5, self.data.lengths(), memory, tensor, element, attention)
        return work._replace(is_frozen=bool(self.lora.rank))

    def resolved(self) -> Self:
        shape = self.model.architecture().to_mapping() if self.model.has_architecture else {}
        return dataclasses.replace(
            self,
            model=dataclasses.replace(self.model, **shape),
            data=dataclasses.replace(self.data, target_length=self.data.lengths()[1]),
        )

    def with_sources_read(self) -> Self:
        if self.model.pretrained is None:
            self.model.architecture()  # Raises if there is no preset either.
            return self.resolved()
        source = self.resumed_run() or self.open_pretrained()
        return dataclasses.replace(self, model=self.model.shaped_like(source.config)).resolved()

    def resumed_run(self) -> SavedRun | None:
        """The fine-tuning that this config goes on with, which needs its source no longer."""
        run_dir = to_path(self.run_dir)
        if not (is_run_directory(run_dir) and saved_steps(run_dir)):
            return None
        run = SavedRun(run_dir)
        return run if run.values["model"].get("pretrained") == self.model.pretrained else None

    def open_pretrained(self) -> Source:
        try:
            return open_source(self.model.pretrained or "", self.model.checkpoint)
        except UserError as error:
            raise ConfigError([("model.pretrained", str(error))]) from None

    def step_inputs(self, context: JobContext) -> StepInputs:
        task, rows = self.t5_task(context.mesh), context.global_batch_size
        inputs, targets = self.data.lengths()
        lengths = dict.fromkeys(INPUT_KEYS, inputs) | dict.fromkeys(TARGET_KEYS, targets)
        batch = {key: jax.ShapeDtypeStruct((rows, n), jnp.int32) for key, n in lengths.items()}
        flops = rows * task.config.training_flops(inputs, targets)
        return StepInputs(task, batch, task.spec, rows * (inputs + targets), flops)

    def t5_task(self, mesh: Mesh) -> T5Task:
        memory, has_source = self.memory_settings, self.model.pretrained is not None
        fastest = fastest_spec(chip_for_device_kind(mesh.devices.flat[0].device_kind))
        execution = Execution(
            dtype=jnp.bfloat16 if self.tpu.mixed_precision else jnp.float32,
            gradient_dtype=jnp.bfloat16 if self.tpu.gradient_compression else jnp.float32,
            remat=memory.remat,
            scan_layers=memory.scan_layers,
        )
        return T5Task(
            self.model.architecture(),
            fastest if self.model.spec == "auto" else self.model.spec,
            execution,
            self.loss.z_loss,
            self.loss.label_smoothing,
            memory.loss_chunks,
            self.lora,
            (lambda targets: self.open_pretrained().read(targets)) if has_source else None,
        )

    def job(self, context: JobContext) -> Job:
        if self.data.train is None:
            raise ConfigError([("data.train", "is not set; give a file, a folder or a glob.")])
        tokenizer = resolve_tokenizer(self)
        inputs, architecture = self.step_inputs(context), self.model.architecture()
        check_vocabulary(tokenizer, self.model)
        host = {"process_index": context.process_index, "process_count": context.process_count}
        rows = context.global_batch_size
        batches = data.TrainingBatches(
            self.data, tokenizer, seed=self.seed, global_batch_size=rows, **host
        )
        held_out = self.data.eval and data.EvalBatches(
            self.data, tokenizer, batch_size=rows // self.train.microbatches, **host
        )
        if pod.is_leader():
            logger.info("%s", batches.summary())
        parameters = f"{architecture.num_parameters:,} parameters"
        logger.info("model: T5 with %s, %s attention", parameters, inputs.attention)
        evaluation = None
        if held_out:
            text = self.text_model(tokenizer, context.mesh, rows // self.train.microbatches)
            evaluation = TrainingEvaluation(
                text, held_out, self.eval, to_path(self.run_dir), self.train.steps
            )
        return Job(
            task=inputs.task,
            batches=batches,
            evaluate=evaluation.evaluate if evaluation else None,
            identity=self._identity() | batches.fingerprint(),
            flops_per_step=inputs.flops_per_step,
            save_assets=lambda run_dir: tokenizer.save(run_dir / "tokenizer"),
            finish=evaluation.show_samples if evaluation else None,
        )

    def text_model(self, tokenizer: "Tokenizer", mesh: Mesh, batch_size: int) -> TextModel:
        options = compiler_options(self.tpu.xla_optimization_level, mesh.devices.flat[0].platform)
        return TextModel(tokenizer, self.generate, batch_size, self.seed, options)

    def _identity(self) -> dict[str, Any]:
        facts = {f"model.{key}": x for key, x in self.model.architecture().to_mapping().items()}
        del facts["model.dropout_rate"]
        facts |= {"model.pretrained": self.model.pretrained, "lora.rank": self.lora.rank}
        return facts | ({"lora.alpha": self.lora.alpha} if self.lora.rank else {})


def resolve_tokenizer(config: T5RunConfig) -> "Tokenizer":
    """The pretrained model's own. `data.tokenizer` stands in where there is none."""
    asked, pretrained = config.data.tokenizer, config.model.pretrained
    if pretrained is None:
        return data.load_tokenizer(asked or "bytes")
    resumed, run = config.resumed_run(), find_run(pretrained)
    try:
        own = data.load_tokenizer(resumed.name if resumed else run[0] if run else pretrained)
    except DataError as error:
        if asked is None:
            raise DataError(f"{error}. If the model has none, set data.tokenizer.") from None
        return data.load_tokenizer(asked)
    if asked is None or resumed or data.load_tokenizer(asked).fingerprint == own.fingerprint:
        return own
    if asked != "bytes":
        message = f"{asked} is not the tokenizer that {pretrained} brings; remove the key."
        raise ConfigError([("data.tokenizer", message)])
    logger.warning("%s brings its own tokenizer, which replaces data.tokenizer=bytes", pretrained)
    return own


def check_vocabulary(tokenizer: "Tokenizer", model: ModelConfig) -> None:
    vocab_size = model.architecture().vocab_size
    if tokenizer.vocab_size <= vocab_size:
        return
    rounded = tokenizer.vocab_size + -tokenizer.vocab_size % 128
    remedy = f"set it to {rounded}, or use a smaller data.tokenizer."
    if model.pretrained is not None:
        remedy = f"give {model.pretrained} the tokenizer that it was trained with."
    message = f"is {vocab_size}, but the tokenizer has {tokenizer.vocab_size} ids; {remedy}"
    raise ConfigError([("model.vocab_size", message)])
