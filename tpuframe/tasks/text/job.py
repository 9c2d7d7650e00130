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
from tpuframe.data.text_rows import TextRows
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
from tpuframe.tasks.text.retrieval.evaluation import Evaluate, RankedSets, ranking_in_training
from tpuframe.tasks.text.retrieval.ranker import role_of
from tpuframe.tasks.text.task import TextTask
from tpuframe.tasks.text.vocabulary import added_ids, check_vocabulary, read_fitted
from tpuframe.training.job import Job, JobContext

if TYPE_CHECKING:
    from tpuframe.tasks.text.config import TextRunConfig

logger = logging.getLogger(__name__)

# The activations of so few tokens take less memory than the optimizer's state, while on a CPU remat
# slows the compile, the loading of the cached step, and every step.
_FEW_TOKENS = 1024


def text_job(config: TextRunConfig, context: JobContext) -> Job:
    """Opens the data, and joins it with the model and its evaluation."""
    tokenizer = config.open_tokenizer()
    check_vocabulary(tokenizer, config.model)
    check_teachers_tokenizer(config, tokenizer)
    task = text_task(config, context.mesh)
    batches = training_batches(config.data, tokenizer, config.seed, context)
    if rewarded := rewarded_rollout(config, tokenizer):
        task = dataclasses.replace(task, rollout=rewarded)
    rows = _rows(config, batches)
    packed = _repacked(config, task, rows, context.mesh)
    held_out = evaluation = None
    ranked = _ranked_sets(config, tokenizer)
    if config.data.has_eval and (ranked is None or ranked.have_loss):
        held_out, evaluation = _evaluation(config, task, tokenizer, context)
    evaluate: Evaluate | None = evaluation.evaluate if evaluation else None
    if ranked:
        texts = context.global_batch_size // config.train.microbatches
        generator = config.text_generator(tokenizer, context.mesh, texts)
        evaluate = ranking_in_training(ranked, generator, context.mesh, evaluate)
    if pod.is_leader():
        logger.info("%s", batches.summary(packing=packed is None, steps=config.train.steps))
        for overlap in batches.overlap(held_out) if held_out is not None else ():
            logger.log(logging.WARNING if overlap.shared else logging.INFO, "%s", overlap)
    if packed:
        logger.info("%s", packed.describe())
    parameters = f"{task.config.num_parameters:,} parameters"
    logger.info("model: %s with %s, %s attention", config.model.family, parameters, task.spec)
    padded_rows = context.global_batch_size * rows.rows_per_example
    padded_flops = padded_rows * task.row_flops([x.length for x in task.groups])
    flops = packed.cost_per_step if packed else padded_flops
    teacher = {"distill.teacher": config.distill.teacher} if config.distill.teacher else {}
    return Job(
        task=task,
        batches=packed or rows,
        identity=_identity(config.model, config.lora) | teacher | batches.fingerprint(),
        flops_per_step=None if rewarded else flops,  # GRPO's depend on what is sampled.
        evaluate=evaluate,
        save_assets=lambda run_dir: tokenizer.save(run_dir / "tokenizer"),
        finish=evaluation.show_samples if evaluation else None,
    )


def text_task(config: TextRunConfig, mesh: Mesh) -> TextTask:
    memory = config.memory_settings
    fastest = fastest_spec(chip_for_device_kind(mesh.devices.flat[0].device_kind))
    is_one_cpu = mesh.size == 1 and mesh.devices.flat[0].platform == "cpu"
    skips_remat = is_one_cpu and config.tpu.memory_optimization == "balanced"
    execution = Execution(
        dtype=jnp.bfloat16 if config.tpu.mixed_precision else jnp.float32,
        gradient_dtype=jnp.bfloat16 if config.tpu.gradient_compression else jnp.float32,
        remat=memory.remat,
        scan_layers=memory.scan_layers,
        remat_above_tokens=_FEW_TOKENS if skips_remat else 0,
        # The mean over a text's tokens averages out their own masks, but not one that they share.
        dropout_per_token=config.objective.trains_embedder,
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
    data: DataConfig,
    task: TextTask,
    tokenizer: Tokenizer,
    rows: int,
    context: JobContext,
    microbatches: int = 1,
) -> EvalBatches:
    packs = data.repack or task.objective.texts_per_example
    return EvalBatches(
        data,
        tokenizer,
        batch_size=rows,
        process_index=context.process_index,
        process_count=context.process_count,
        tiling=tiling_on(context.mesh, task.spec) if packs else None,
        microbatches=microbatches,
    )


def largest_step(config: TextRunConfig, context: JobContext) -> StepInputs:
    """The step on rows of the configured lengths. It opens no data."""
    task = text_task(config, context.mesh)
    texts, examples = task.objective.texts_per_example, context.global_batch_size
    padded = Shape(examples * (texts or 1), tuple(group.length for group in task.groups))
    return _step_inputs(task, padded, 1 if texts or _may_repack(config) else None, examples)


def repacked_steps(config: TextRunConfig, context: JobContext) -> Sequence[StepShape]:
    """The step for each shape bucket, which depends on the data. Empty without repacking."""
    if not _may_repack(config):
        return ()
    config = resolve(config, Reading.EVERYTHING)
    task, tokenizer = text_task(config, context.mesh), config.open_tokenizer()
    batches = training_batches(config.data, tokenizer, config.seed, context)
    with contextlib.closing(batches):
        packed = _repacked(config, task, _rows(config, batches), context.mesh)
    if packed is None:
        return ()
    buckets = zip(packed.global_shapes(), packed.buckets.shares, strict=True)
    return [
        StepShape(_step_inputs(task, shape, in_a_row, context.global_batch_size), share, str(shape))
        for (shape, in_a_row), share in buckets
    ]


def _step_inputs(
    task: TextTask, shape: Shape, examples_per_row: int | None, examples: int
) -> StepInputs:
    """`examples_per_row` is None for a batch that is not repacked."""
    # Where an example is a list of texts, only the first group is packed.
    unpacked = task.objective.feature_groups(*task.objective.data.lengths())[len(task.groups) :]
    sizes = [(shape.rows, group) for group in with_lengths(task.groups, shape.lengths)]
    batch = {
        name: jax.ShapeDtypeStruct((rows, group.length), dtype)
        for rows, group in sizes + [(examples, group) for group in unpacked]
        for name, dtype in group.dtypes.items()
    }
    if examples_per_row:
        batch["example_ids"] = jax.ShapeDtypeStruct((shape.rows, examples_per_row), jnp.int32)
    tokens, flops = shape.rows * sum(shape.lengths), shape.rows * task.row_flops(shape.lengths)
    return StepInputs(task, batch, task.spec, tokens, flops)


def _may_repack(config: TextRunConfig) -> bool:
    """Sampling needs a row for each input."""
    data = config.data
    return data.repack and not data.packs_examples and config.objective.rollout() is None


def _rows(config: TextRunConfig, batches: TrainingBatches) -> TrainingBatches | TextRows:
    has_lists = config.objective.texts_per_example
    return TextRows(batches, config.train.microbatches) if has_lists else batches


def _repacked(
    config: TextRunConfig, task: TextTask, batches: TrainingBatches | TextRows, mesh: Mesh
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
    # A loss that spans the microbatches is evaluated on whole global batches too.
    parts = config.train.microbatches if task.objective.spans_microbatches else 1
    held_out = held_out_batches(config.data, task, tokenizer, rows * parts, context, parts)
    generator = config.text_generator(tokenizer, context.mesh, rows)
    run_dir, reward = to_path(config.run_dir), reward_of(config, held_out)
    steps = config.train.steps
    return held_out, TrainingEvaluation(generator, held_out, config.eval, run_dir, steps, reward)


def _ranked_sets(config: TextRunConfig, tokenizer: Tokenizer) -> RankedSets | None:
    if not (config.data.has_eval and config.eval.retrieval_metrics):
        return None
    role = role_of(config.data.objective, config.model.architecture())
    sets = RankedSets(config.data, tokenizer, config.eval, role)
    if not sets.have_loss and (config.train.watched_metric or "").endswith("loss"):
        remedy = "set train.keep_best to one of eval.metrics"
        raise ConfigError([(config.train.watching_key, f"data.eval gives no loss; {remedy}.")])
    return sets


def _read_pretrained(config: TextRunConfig, targets: Targets) -> Arrays:
    source, shape = config.open_pretrained(), config.model.architecture()
    read = functools.partial(read_matching, source, shape, trains_the_rest=not config.lora.rank)
    return read_fitted(config, source._replace(read=read), targets)


def _identity(model: ModelConfig, lora: LoraConfig) -> dict[str, Any]:
    """What may not change when the run resumes, beside the data."""
    facts = {f"model.{key}": x for key, x in model.architecture().to_mapping().items()}
    facts.pop("model.dropout_rate", None)
    facts.pop("model.attention_dropout_rate", None)
    if facts["model.embedder"] is None:  # Runs of earlier releases have no such key.
        del facts["model.embedder"]
    facts |= {"model.pretrained": model.pretrained, "lora.rank": lora.rank}
    return facts | ({"lora.alpha": lora.alpha} if lora.rank else {})
