"""From a config to its plan: picks the devices, then compiles, searches and measures as asked."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tpuframe.errors import ConfigError, UserError
from tpuframe.parallel import offline
from tpuframe.parallel.chips import chip_for_device_kind
from tpuframe.parallel.devices import find_devices
from tpuframe.plan import report
from tpuframe.plan.measure import measure
from tpuframe.plan.planner import Plan, make_plan
from tpuframe.plan.rough import rough_plan
from tpuframe.plan.search import search
from tpuframe.plan.timing import with_time
from tpuframe.run import RunConfig, load_config, lower_train_step
from tpuframe.tasks.resolution import Hardware, Reading, resolve

_COORDINATION = "tpu.enable_pod_coordination"


def load_for_planning(name: str, overrides: Sequence[str], measured: bool = False) -> RunConfig:
    """Like `load_config`, but a pod needs no coordination unless the step is to run on it."""
    try:
        return load_config(name, overrides)
    except ConfigError as error:
        if measured or _COORDINATION not in dict(error.problems):
            raise
    return load_config(name, [*overrides, f"{_COORDINATION}=true"])


def plan_run(
    config: RunConfig, *, fit: bool = False, measured: bool = False, price: float | None = None
) -> tuple[Plan, dict[str, Any]]:
    """The plan, or the best of a search, and its report. `price` is that of a chip-hour."""
    if not config.tpu.enable_xla:
        message = "is false, so the run has no compiled step to plan; set it to true."
        raise ConfigError([("tpu.enable_xla", message)])
    attached = find_devices(config.tpu) if measured else []
    chip = chip_for_device_kind(attached[0].device_kind) if attached else None
    if measured and chip is None and not config.tpu.simulate:
        raise UserError(
            "--measure times the step on this machine's TPU, and JAX finds none. On a TPU VM, run "
            "pip install 'jax[tpu]'; elsewhere, name a slice and set tpu.simulate=true to rehearse."
        )
    plan_of: Callable[[RunConfig], Plan]
    is_attached, count = chip is not None, len(attached)
    if chip is None:
        config = dataclasses.replace(config, tpu=config.tpu.sized())
        chip = offline.named_chip(config.tpu)
        count = (config.tpu.devices_per_slice or 1) * config.tpu.num_slices
    if is_attached or offline.has_tpu_compiler():
        devices = attached if is_attached else offline.offline_devices(config.tpu)
        plan_of = functools.partial(make_plan, devices=devices)
    else:
        jax.config.update("jax_platforms", "cpu")
        plan_of = functools.partial(rough_plan, devices=count, chip=chip)

    read = resolve(config, Reading.MODEL)
    if fit:
        placed = resolve(read, Reading.NOTHING, Hardware(count, chip))
        plans = search(placed, chip, plan_of, with_time)
        plan = plans[0]
    else:
        plan = plan_of(read)
        plan = with_time(plan) if plan.fits else plan
    summary = report.summary(plan, config, price)
    if fit:
        summary |= report.search_summary(plans, config)
    if attached and plan.fits:
        step = plan.compiled if is_attached else None
        step = step or lower_train_step(plan.step.config, attached).lowered.compile()
        summary["measured"] = measure(step, attached[0].device_kind)._asdict()
    return plan, summary
