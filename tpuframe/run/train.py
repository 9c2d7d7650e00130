"""Runs the job that a config describes."""

import contextlib
import dataclasses
import logging

import jax
from etils import epath
from jax.sharding import Mesh

from tpuframe.checkpoint.compile_cache import caching_in
from tpuframe.checkpoint.reader import saved_steps
from tpuframe.checkpoint.run_directory import CONFIG_FILE, is_run_directory
from tpuframe.config import yaml_text
from tpuframe.config.sources import read_values
from tpuframe.errors import ConfigError
from tpuframe.parallel import pod
from tpuframe.parallel.devices import find_devices
from tpuframe.run import progress
from tpuframe.storage import to_path, write_atomically
from tpuframe.tasks.config import RunConfig
from tpuframe.training.job import Job
from tpuframe.training.optimizer import make_optimizer, make_schedule
from tpuframe.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train(config: RunConfig) -> Trainer:
    """Trains to `train.steps`, from the run directory's newest checkpoint if it has one."""
    run_dir = to_path(config.run_dir)
    config, mesh, batch_size = config.placed_on(find_devices(config.tpu))
    if not pod.is_leader():
        logging.getLogger("tpuframe").setLevel(logging.WARNING)
    pod.on_leader(lambda: _refuse_foreign_config(run_dir))
    config = _with_decay_steps(config, run_dir)
    logger.info("%s; global batch %d", _describe(mesh), batch_size)
    job = config.job(config.context(mesh, batch_size))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(getattr(job.batches, "close", lambda: None))
        trainer = cleanup.enter_context(contextlib.closing(_trainer(config, job, mesh)))
        trainer.start()
        pod.on_leader(lambda: _describe_run(run_dir, config, job))
        cleanup.enter_context(caching_in(run_dir))
        total = config.train.steps or 0
        if trainer.step >= total:
            logger.info("%s is at step %d; raise train.steps to go on", run_dir, trainer.step)
        else:
            steps = trainer.steps(job.batches, job.evaluate)
            progress.follow(steps, trainer.step, total, visible=pod.is_leader())
            if trainer.step < total:
                logger.warning("the batches ended at step %d of %d", trainer.step, total)
            logger.info("saved step %d in %s", trainer.step, run_dir)
        if job.finish:
            job.finish(trainer)
    return trainer


def _trainer(config: RunConfig, job: Job, mesh: Mesh) -> Trainer:
    identity = {
        "task": config.task,
        "optimizer.name": config.optimizer.name,
        "train.global_batch_size": config.train.global_batch_size,
    }
    return Trainer(
        job.task,
        make_optimizer(config.optimizer),
        config.tpu,
        config.run_dir,
        train=config.train,
        mesh=mesh,
        memory=config.memory,
        seed=config.seed,
        learning_rate=make_schedule(config.optimizer),
        identity=identity | dict(job.identity),
        flops_per_step=job.flops_per_step,
    )


def _refuse_foreign_config(run_dir: epath.Path) -> None:
    if not is_run_directory(run_dir) and (run_dir / CONFIG_FILE).exists():
        message = f"the run would overwrite {run_dir / CONFIG_FILE}; choose an empty or new folder."
        raise ConfigError([("run_dir", message)])


def _with_decay_steps(config: RunConfig, run_dir: epath.Path) -> RunConfig:
    """Pins the end of the schedule, so that raising `train.steps` does not rewrite its past."""
    optimizer, steps = config.optimizer, config.train.steps or 0
    if not optimizer.decays_to_zero:
        return config
    end = optimizer.decay_steps
    if end is None and (run_dir / CONFIG_FILE).exists() and saved_steps(run_dir):
        end = read_values(run_dir / CONFIG_FILE).get("optimizer", {}).get("decay_steps")
    end = int(end or steps)
    if steps > end:
        logger.warning("the learning rate is 0 after step %d; raise optimizer.decay_steps", end)
    if optimizer.warmup_steps >= end:
        logger.warning("the schedule ends at step %d, within optimizer.warmup_steps", end)
    return dataclasses.replace(config, optimizer=dataclasses.replace(optimizer, decay_steps=end))


def _describe_run(run_dir: epath.Path, config: RunConfig, job: Job) -> None:
    write_atomically(run_dir / CONFIG_FILE, yaml_text.dump(config.to_mapping()))
    if job.save_assets:
        job.save_assets(run_dir)


def _describe(mesh: Mesh) -> str:
    axes = " ".join(f"{name}={size}" for name, size in mesh.shape.items())
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"devices: {mesh.size} x {mesh.devices.flat[0].device_kind}{hosts}; mesh {axes}"
