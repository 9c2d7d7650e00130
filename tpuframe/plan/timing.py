"""Gives a plan the time of the step that `train` will mostly run, and the length of the run."""

import dataclasses
import logging
import math
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from tpuframe.errors import UserError
from tpuframe.parallel.chips import Chip
from tpuframe.parallel.sharding import batch_shards, length_shards
from tpuframe.plan.cost import Estimate, estimate
from tpuframe.plan.counts import count
from tpuframe.plan.planner import Plan
from tpuframe.plan.roofline import roofline
from tpuframe.plan.text import duration, hbm_size
from tpuframe.run import RunConfig
from tpuframe.run.length import with_length
from tpuframe.run.lowering import LoweredStep, lower_step
from tpuframe.tasks.config import StepShape
from tpuframe.tasks.resolution import Reading, resolve

logger = logging.getLogger(__name__)


def with_program(plan: Plan) -> Plan:
    """With the lowered step, in its commonest shape if the run has several.

    The plan's memory stays that of the largest shape. Data that cannot be read here is no error,
    as a run is often planned before its data exists.
    """
    config, mesh = plan.step.config, plan.step.mesh
    shapes: Sequence[StepShape] = ()
    warnings = []
    steps = None if config.train.epochs else config.train.steps
    try:
        config = _with_steps(config, mesh)
        steps = config.train.steps
        context = config.context(mesh, config.train.global_batch_size or 0)
        hosts = config.tpu.hosts_per_slice * config.tpu.num_slices
        if length_shards(mesh) > 1:  # Hosts that share rows read as one.
            hosts = math.gcd(hosts, batch_shards(mesh))
        context = dataclasses.replace(context, process_index=0, process_count=hosts)
        shapes = config.step_shapes(context)
    except UserError as error:
        cause = " ".join(str(error).split()).removesuffix(".")
        unknown = "the number of steps is unknown and " if steps is None else ""
        warnings.append(
            f"the data was not read, so {unknown}the time is that of a step at the configured "
            f"lengths, which is the longest ({cause})"
        )
    step = plan.step
    if shapes:
        step = lower_step(config, mesh, _commonest(shapes).inputs)
        step = dataclasses.replace(
            step,
            tokens_per_step=round(sum(s.share * (s.inputs.tokens_per_step or 0) for s in shapes)),
            flops_per_step=sum(s.share * (s.inputs.flops_per_step or 0) for s in shapes),
        )
    elif plan.lower and not isinstance(step, LoweredStep):
        step = LoweredStep(plan.lower(), **vars(step))
    config = dataclasses.replace(config, train=dataclasses.replace(config.train, steps=steps))
    step = dataclasses.replace(step, config=config)
    return dataclasses.replace(plan, step=step, shapes=tuple(shapes), warnings=tuple(warnings))


def with_time(plan: Plan) -> Plan:
    """With the estimate of a mean step: the compiler's if there is one, or else the roofline's."""
    plan = with_program(plan)
    step = plan.step
    assert isinstance(step, LoweredStep)
    if step.lower_sampling:
        warning = _cost_of_sampling(step.lower_sampling(), plan.chip)
        plan = dataclasses.replace(plan, warnings=(*plan.warnings, warning))
    if plan.is_rough:
        logger.info("partitioning the step for %d x %s", step.mesh.size, plan.chip.name)
        counts = count(step.lowered)
        per_slice = step.mesh.size // step.config.tpu.num_slices
        found = roofline(counts, plan.chip, devices_per_slice=per_slice)
        plan = dataclasses.replace(plan, counts=counts)
    elif plan.shapes:
        logger.info("compiling the step in its commonest shape")
        compiled = step.lowered.compile()
        found = estimate(compiled, plan.chip, step.compiler_options)
        plan = dataclasses.replace(plan, compiled=compiled)
    else:
        return plan
    if plan.shapes and step.flops_per_step:
        found = _scaled(
            found, step.flops_per_step / (_commonest(plan.shapes).inputs.flops_per_step or 1)
        )
    return dataclasses.replace(plan, estimate=found)


def _cost_of_sampling(lowered: jax.stages.Lowered, chip: Chip) -> str:
    """It stays apart from the step's time, since the model decides how long its outputs are."""
    counts = count(lowered)
    start, token = (
        duration(roofline(part, chip).seconds_exposed)
        for part in (counts.outside_loop(), counts.loop_body())
    )
    gathered = counts.outside_loop().collective_bytes_by_kind.get("all-gather", 0)
    return (
        f"these figures leave out the sampling before a step. By counts, it takes {start} and "
        f"then {token} for each token of the longest output"
    ) + f", and gathers up to {hbm_size(gathered)} of weights on each device" * bool(gathered)


def _with_steps(config: RunConfig, mesh: Mesh) -> RunConfig:
    """Turns `train.epochs` into steps, as `train` does."""
    context = config.context(mesh, config.train.global_batch_size or 0)

    def steps_per_epoch() -> float | None:
        trained = resolve(config, Reading.EVERYTHING)
        return trained.steps_per_epoch(context) or trained.job(context).steps_per_epoch

    return with_length(config, None, steps_per_epoch)


def _commonest(shapes: Sequence[StepShape]) -> StepShape:
    return max(shapes, key=lambda shape: shape.share)


def _scaled(found: Estimate, factor: float) -> Estimate:
    """The estimate for `factor` times as many FLOPs, which the optimizer's work does not follow."""
    operations = (
        op if op.part == "optimizer" else dataclasses.replace(op, cycles=round(op.cycles * factor))
        for op in found.operations
    )
    return dataclasses.replace(found, operations=tuple(operations))
