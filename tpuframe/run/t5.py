"""`task: t5`: the sections of its config, and the job that they describe."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tpuframe import data
from tpuframe.config import Problem
from tpuframe.data.config import DataConfig
from tpuframe.errors import ConfigError
from tpuframe.layers import Execution
from tpuframe.models.t5.specs import fastest_spec
from tpuframe.models.t5.task import INPUT_KEYS, TARGET_KEYS, T5Task
from tpuframe.parallel import pod
from tpuframe.parallel.chips import chip_for_device_kind
from tpuframe.parallel.memory import state_bytes
from tpuframe.parallel.mesh_config import Workload
from tpuframe.run.config import RunConfig, StepInputs
from tpuframe.run.t5_sections import LossConfig, ModelConfig
from tpuframe.training.task import Job, JobContext

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class T5RunConfig(RunConfig):
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)

    def problems(self) -> Iterator[Problem]:
        if self.train.keep_best and self.data.eval is None:
            yield "train.keep_best", "needs evaluation; set data.eval."

    def workload(self) -> Workload:
        t5 = self.model.architecture()
        return Workload(
            state_bytes(t5.num_parameters, self.optimizer.name),
            fsdp_dimensions={"model.d_model": t5.d_model},
            tensor_dimensions={"model.num_heads": t5.num_heads, "model.d_ff": t5.d_ff},
        )

    def resolved(self) -> Self:
        return dataclasses.replace(
            self,
            model=dataclasses.replace(self.model, **self.model.architecture().to_mapping()),
            data=dataclasses.replace(self.data, target_length=self.data.lengths()[1]),
        )

    def step_inputs(self, context: JobContext) -> StepInputs:
        task, rows = self.t5_task(context.mesh), context.global_batch_size
        inputs, targets = self.data.lengths()
        lengths = dict.fromkeys(INPUT_KEYS, inputs) | dict.fromkeys(TARGET_KEYS, targets)
        batch = {key: jax.ShapeDtypeStruct((rows, n), jnp.int32) for key, n in lengths.items()}
        flops = rows * task.config.training_flops(inputs, targets)
        return StepInputs(task, batch, task.spec, rows * (inputs + targets), flops)

    def t5_task(self, mesh: Mesh) -> T5Task:
        memory = self.memory_settings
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
        )

    def job(self, context: JobContext) -> Job:
        if self.data.train is None:
            raise ConfigError([("data.train", "is not set; give a file, a folder or a glob.")])
        tokenizer = resolve_tokenizer(self)
        inputs, architecture = self.step_inputs(context), self.model.architecture()
        _check_vocabulary(tokenizer, architecture.vocab_size)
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
        shape = {f"model.{key}": value for key, value in architecture.to_mapping().items()}
        del shape["model.dropout_rate"]
        return Job(
            task=inputs.task,
            batches=batches,
            evaluate=(lambda trainer: trainer.evaluate(held_out)) if held_out else None,
            identity=shape | batches.fingerprint(),
            flops_per_step=inputs.flops_per_step,
            save_assets=lambda run_dir: tokenizer.save(run_dir / "tokenizer"),
        )


def resolve_tokenizer(config: T5RunConfig) -> "data.Tokenizer":
    return data.load_tokenizer(config.data.tokenizer or "bytes")


def _check_vocabulary(tokenizer: "data.Tokenizer", vocab_size: int) -> None:
    if tokenizer.vocab_size > vocab_size:
        rounded = tokenizer.vocab_size + -tokenizer.vocab_size % 128
        message = (
            f"is {vocab_size}, but the tokenizer has {tokenizer.vocab_size} ids; "
            f"set it to {rounded}, or use a smaller data.tokenizer."
        )
        raise ConfigError([("model.vocab_size", message)])
