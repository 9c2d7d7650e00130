"""Builds what a text config describes: the task, the shapes of its steps, and the whole job."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tpuframe.checkpoint.reader import Arrays, Targets
from tpuframe.data import DataConfig, EvalBatches, Tokenizer, TrainingBatches
from tpuframe.data.features import with_lengths
from tpuframe.data.repacking import RepackedBatches
from tpuframe.data.shapes import Shape
from tpuframe.errors import ConfigError
from tpuframe.layers import Execution
from tpuframe.layers.lora import LoraConfig
from tpuframe.models.config import ModelConfig
from tpuframe.models.family import fastest_spec
from tpuframe.models.warm_start import read_matching
from tpuframe.parallel import pod
from tpuframe.parallel.chips import chip_for_device_kind
from tpuframe.storage import to_path
from tpuframe.tasks.config import StepInputs, StepShape
from tpuframe.tasks.resolution import Reading, resolve
from tpuframe.tasks.text.batches import compile_cost, repacked, tiling_on
from tpuframe.tasks.text.frozen import check_teachers_tokenizer, frozen_model
from tpuframe.tasks.text.outputs import TrainingEvaluation
from tpuframe.tasks.text.post_training import reward_of, rewarded_rollout
from tpuframe.tasks.text.task import TextTask
from tpuframe.tasks.text.vocabulary import added_ids, check_vocabulary, read_fitted
from tpuframe.training.job import Job, JobContext

if TYPE_CHECKING:
    from tpuframe.tasks.text.config import TextRunConfig

logger = logging.getLogger(__name__)


def text_job(config: TextRunConfig, context: JobContext) -> Job:
    """Opens the data, and joins it with the model and its evaluation."""
    tokenizer = config.open_tokenizer()
    check_vocabulary(tokenizer, config.model)
    check_teachers_tokenizer(config, tokenizer)
    task = text_task(config, context.mesh)
    batches = training_batches(config.data, tokenizer, config.seed, context)
    if rewarded := rewarded_rollout(config, tokenizer):
        task = dataclasses.replace(task, rollout=rewarded)
    packed = _repacked(config, task, batches, context.mesh)
    held_out = evaluation = None
    if config.data.has_eval:
        held_out, evaluation = _evaluation(config, task, tokenizer, context)
    if pod.is_leader():
        logger.info("%s", batches.summary(packing=packed is None, steps=config.train.steps))
        for overlap in batches.overlap(held_out) if held_out is not None else ():
            logger.log(logging.WARNING if overlap.shared else logging.INFO, "%s", overlap)
    if packed:
        logger.info("%s", packed.describe())
    parameters = f"{task.config.num_parameters:,} parameters"
    logger.info("model: %s with %s, %s attention", config.model.family, parameters, task.spec)
    padded_flops = context.global_batch_size * task.row_flops([x.length for x in task.groups])
    flops = packed.cost_per_step if packed else padded_flops
    teacher = {"distill.teacher": config.distill.teacher} if config.distill.teacher else {}
    return Job(
        task=task,
        batches=packed or batches,
        evaluate=evaluation.evaluate if evaluation else None,
        identity=_identity(config.model, config.lora) | teacher | batches.fingerprint(),
        flops_per_step=None if rewarded else flops,  # GRPO's depend on what is sampled.
        save_assets=lambda run_dir: tokenizer.save(run_dir / "tokenizer"),
        finish=evaluation.show_samples if evaluation else None,
    )


def text_task(config: TextRunConfig, mesh: Mesh) -> TextTask:
    memory = config.memory_settings
    fastest = fastest_spec(chip_for_device_kind(mesh.devices.flat[0].device_kind))
    execution = Execution(
        dtype=jnp.bfloat16 if config.tpu.mixed_precision else jnp.float32,
        gradient_dtype=jnp.bfloat16 if config.tpu.gradient_compression else jnp.float32,
        remat=memory.remat,
        scan_layers=memory.scan_layers,
    )
    has_source = config.model.pretrained is not None
    return TextTask(
        config.model.architecture(),
        fastest if config.model.spec == "auto" else config.model.spec,
        execution,
        config.loss.z_loss,
        config.loss.label_smoothing,
        memory.loss_chunks,
        config.lora,
        functools.partial(_read_pretrained, config) if has_source else None,
        added_ids=added_ids(config) if config.lora.rank else (),
        objective=config.objective,
        frozen=frozen_model(config),
        rollout=config.objective.rollout(),
    )


def training_batches(
    data: DataConfig, tokenizer: Tokenizer, seed: int, context: JobContext
) -> TrainingBatches:
    if data.train is None:
        raise ConfigError([("data.train", "is not set; give a file, a folder or a glob.")])
    return TrainingBatches(
        data,
        tokenizer,
        seed=seed,
        global_batch_size=context.global_batch_size,
        process_index=context.process_index,
        process_count=context.process_count,
    )


def held_out_batches(
    data: DataConfig, task: TextTask, tokenizer: Tokenizer, rows: int, context: JobContext
) -> EvalBatches:
    return EvalBatches(
        data,
        tokenizer,
        batch_size=rows,
        process_index=context.process_index,
        process_count=context.process_count,
        tiling=tiling_on(context.mesh, task.spec) if data.repack else None,
    )


def largest_step(config: TextRunConfig, context: JobContext) -> StepInputs:
    """The step on rows of the configured lengths. It opens no data."""
    task = text_task(config, context.mesh)
    padded = Shape(context.global_batch_size, tuple(group.length for group in task.groups))
    return _step_inputs(task, padded, examples_per_row=1 if _may_repack(config) else None)


def repacked_steps(config: TextRunConfig, context: JobContext) -> Sequence[StepShape]:
    """The step for each shape bucket, which depends on the data. Empty without repacking."""
    if not _may_repack(config):
        return ()
    config = resolve(config, Reading.EVERYTHING)
    task, tokenizer = text_task(config, context.mesh), config.open_tokenizer()
    batches = training_batches(config.data, tokenizer, config.seed, context)
    with contextlib.closing(batches):
        packed = _repacked(config, task, batches, context.mesh)
    if packed is None:
        return ()
    buckets = zip(packed.global_shapes(), packed.buckets.shares, strict=True)
    return [
        StepShape(_step_inputs(task, shape, examples_per_row), share, str(shape))
        for (shape, examples_per_row), share in buckets
    ]


def _step_inputs(task: TextTask, shape: Shape, examples_per_row: int | None) -> StepInputs:
    """`examples_per_row` is None for a batch that is not repacked."""
    batch = {
        name: jax.ShapeDtypeStruct((shape.rows, group.length), dtype)
        for group in with_lengths(task.groups, shape.lengths)
        for name, dtype in group.dtypes.items()
    }
    if examples_per_row:
        batch["example_ids"] = jax.ShapeDtypeStruct((shape.rows, examples_per_row), jnp.int32)
    tokens, flops = shape.rows * sum(shape.lengths), shape.rows * task.row_flops(shape.lengths)
    return StepInputs(task, batch, task.spec, tokens, flops)


def _may_repack(config: TextRunConfig) -> bool:
    """Sampling needs a row for each input."""
    return config.data.repack and not config.data.pack and config.objective.rollout() is None


def _repacked(
    config: TextRunConfig, task: TextTask, batches: TrainingBatches, mesh: Mesh
) -> RepackedBatches | None:
    if not _may_repack(config):
        return None
    compiles = compile_cost(mesh, config.train.steps, config.optimizer.decay_steps)
    tiling = tiling_on(mesh, task.spec)
    return repacked(batches, tiling, task.row_flops, config.train.microbatches, compiles)


def _evaluation(
    config: TextRunConfig, task: TextTask, tokenizer: Tokenizer, context: JobContext
) -> tuple[EvalBatches, TrainingEvaluation]:
    rows = context.global_batch_size // config.train.microbatches
    held_out = held_out_batches(config.data, task, tokenizer, rows, context)
    generator = config.text_generator(tokenizer, context.mesh, rows)
    run_dir, reward = to_path(config.run_dir), reward_of(config, held_out)
    steps = config.train.steps
    return held_out, TrainingEvaluation(generator, held_out, config.eval, run_dir, steps, reward)


def _read_pretrained(config: TextRunConfig, targets: Targets) -> Arrays:
    source, shape = config.open_pretrained(), config.model.architecture()
    read = functools.partial(read_matching, source, shape, trains_the_rest=not config.lora.rank)
    return read_fitted(config, source._replace(read=read), targets)


def _identity(model: ModelConfig, lora: LoraConfig) -> dict[str, Any]:
    """What may not change when the run resumes, beside the data."""
    facts = {f"model.{key}": x for key, x in model.architecture().to_mapping().items()}
    facts.pop("model.dropout_rate", None)
    facts.pop("model.attention_dropout_rate", None)
    facts |= {"model.pretrained": model.pretrained, "lora.rank": lora.rank}
    return facts | ({"lora.alpha": lora.alpha} if lora.rank else {})
