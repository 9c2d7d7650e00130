"""Runs the job that a config describes."""

import contextlib
import dataclasses
import functools
import logging
import os
import tempfile

import jax
from etils import epath
from jax.sharding import Mesh

from tpuframe.checkpoint import reader
from tpuframe.checkpoint.compile_cache import caching_in
from tpuframe.checkpoint.run_directory import (
    RUN_NAMES,
    RunDirectory,
    refuse_foreign,
    refuse_taken,
)
from tpuframe.checkpoint.sharing import require_shared
from tpuframe.errors import ConfigError
from tpuframe.parallel import pod
from tpuframe.parallel.devices import find_devices
from tpuframe.parallel.mesh import arrange_mesh
from tpuframe.run import history, progress
from tpuframe.run.corrected import allow_corrections
from tpuframe.run.length import with_length
from tpuframe.storage import to_path
from tpuframe.tasks.config import RunConfig
from tpuframe.tasks.resolution import Hardware, Reading, resolve
from tpuframe.training.checkpoints import newest_checkpoint
from tpuframe.training.job import Job
from tpuframe.training.optimizer import make_optimizer, make_schedule
from tpuframe.training.retention import Retention
from tpuframe.training.startup import Stopwatch
from tpuframe.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train(config: RunConfig, stopwatch: Stopwatch | None = None) -> Trainer:
    """Trains to `train.steps`, from the run directory's newest checkpoint if it has one."""
    run_dir, stopwatch = to_path(config.run_dir), stopwatch or Stopwatch()
    with stopwatch.phase("devices"):
        devices = find_devices(config.tpu)
        if not pod.is_leader():
            logging.getLogger("tpuframe").setLevel(logging.WARNING)
        pod.on_leader(lambda: refuse_foreign(run_dir))
        if newest := newest_checkpoint(run_dir):
            require_shared(run_dir)  # What follows reads the run on every host.
    saved_step = newest["step"] if newest else 0
    held = history.held_config(run_dir, saved_step, config)
    with stopwatch.phase("data"):
        config = resolve(config, Reading.EVERYTHING, Hardware.of(devices, config.tpu))
        mesh = arrange_mesh(config.tpu, config.mesh, devices)
        context = config.context(mesh, config.train.global_batch_size or 0)
        logger.info("%s; global batch %d", _describe(mesh), context.global_batch_size)
        config = with_length(config, held, functools.partial(config.steps_per_epoch, context))

    with contextlib.ExitStack() as cleanup:

        def claim() -> RunDirectory:
            with stopwatch.phase("claim"):
                directory = RunDirectory(run_dir, RUN_NAMES)
                cleanup.callback(directory.close)
                cleanup.enter_context(caching_in(run_dir))
            return directory

        # A run with nothing left to do is only read.
        directory = None if newest and _is_finished(config, newest) else claim()
        with stopwatch.phase("data"):
            job = config.job(context)
            identity = allow_corrections(job.identity, run_dir, held, config)
            job = dataclasses.replace(job, identity=identity)
        cleanup.callback(getattr(job.batches, "close", lambda: None))
        if config.train.steps is None:
            config = _with_jobs_epoch(config, held, job)
        with stopwatch.phase("model"):
            trainer = _trainer(config, job, mesh, directory)
        if directory is None and not trainer.is_finished:  # Its last checkpoint is corrupt.
            trainer.start(directory := claim())
        cleanup.callback(trainer.close)

        has_trained = False
        if directory:
            pod.on_leader(lambda: _refuse_foreign_assets(directory, job))
            directory.config = config.to_mapping()
            directory.on_begin = functools.partial(_describe_run, run_dir, config, job)
            trainer.stopwatch = stopwatch
            # Closed here and not by the collector, so that it saves if the display fails.
            with contextlib.closing(trainer.steps(job.batches, job.evaluate, job.test)) as steps:
                total = config.train.steps or 0
                has_trained = progress.follow(steps, saved_step, total, stopwatch)
        _say_how_it_ended(trainer, config, held, has_trained)
        if job.finish:
            job.finish(trainer)
    return trainer


def _is_finished(config: RunConfig, newest: reader.Manifest) -> bool:
    return Retention.from_manifest(newest).ends_run(config.train, newest["step"])


def _with_jobs_epoch(config: RunConfig, held: RunConfig | None, job: Job) -> RunConfig:
    if not job.steps_per_epoch:
        message = f"task {config.task} gives no Job(steps_per_epoch=...); set train.steps instead."
        raise ConfigError([("train.epochs", message)])
    return with_length(config, held, lambda: job.steps_per_epoch)


def _trainer(config: RunConfig, job: Job, mesh: Mesh, directory: RunDirectory | None) -> Trainer:
    identity = {
        "task": config.task,
        "optimizer.name": config.optimizer.name,
        "train.global_batch_size": config.train.global_batch_size,
    }
    return Trainer(
        job.task,
        make_optimizer(config.optimizer),
        config.tpu,
        directory or config.run_dir,
        train=dataclasses.replace(config.train, epochs=None),
        mesh=mesh,
        memory=config.memory,
        seed=config.seed,
        learning_rate=make_schedule(config.optimizer),
        identity=identity | dict(job.identity),
        flops_per_step=job.flops_per_step,
        axis_rules=config.mesh.rules,
    )


def _refuse_foreign_assets(directory: RunDirectory, job: Job) -> None:
    """Only writing a job's assets shows their names."""
    if job.save_assets and directory.foreign_names:
        with tempfile.TemporaryDirectory() as trial:
            job.save_assets(to_path(trial))
            refuse_taken(directory.path, os.listdir(trial), directory.foreign_names)


def _describe_run(run_dir: epath.Path, config: RunConfig, job: Job, step: int) -> None:
    history.record(run_dir, step, config)
    if job.save_assets:
        job.save_assets(run_dir)


def _say_how_it_ended(
    trainer: Trainer, config: RunConfig, held: RunConfig | None, has_trained: bool
) -> None:
    run_dir, step, total = to_path(config.run_dir), trainer.step, config.train.steps or 0
    if not trainer.is_finished:
        logger.warning("the batches ended at step %d of %d", step, total)
    if has_trained:
        logger.info("saved step %d in %s", step, run_dir)
        return
    if trainer.is_finished:
        key = "patience" if step < total else "epochs" if config.train.epochs else "steps"
        logger.info("%s is at step %d; raise train.%s to go on", run_dir, step, key)
    if unused := [key for key in history.changes(held, config) if key != "train.steps"]:
        logger.warning("no step was taken, so these changes had no effect: %s", ", ".join(unused))


def _describe(mesh: Mesh) -> str:
    axes = " ".join(f"{name}={size}" for name, size in mesh.shape.items())
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"devices: {mesh.size} x {mesh.devices.flat[0].device_kind}{hosts}; mesh {axes}"
