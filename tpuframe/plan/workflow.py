"""From a config to its plan: picks the devices, then compiles, searches and measures as asked."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from tpuframe.errors import ConfigError, UserError
from tpuframe.parallel.chips import Chip, chip_for_device_kind
from tpuframe.parallel.devices import find_devices
from tpuframe.parallel.offline import offline_devices
from tpuframe.plan import report
from tpuframe.plan.measure import measure
from tpuframe.plan.planner import Plan, make_plan
from tpuframe.plan.search import search
from tpuframe.run import RunConfig, load_config, lower_train_step
from tpuframe.run.placement import place_on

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
    config: RunConfig, *, fit: bool = False, measured: bool = False
) -> tuple[Plan, dict[str, Any]]:
    """The plan, or the best of a search, and its report."""
    if not config.tpu.enable_xla:
        message = "is false, so the run has no compiled step to plan; set it to true."
        raise ConfigError([("tpu.enable_xla", message)])
    attached = find_devices(config.tpu) if measured else []
    chip = chip_for_device_kind(attached[0].device_kind) if attached else None
    devices = attached
    if measured and chip is None and not config.tpu.simulate:
        raise UserError(
            "--measure times the step on this machine's TPU, and JAX finds none. On a TPU VM, run "
            "pip install 'jax[tpu]'; elsewhere, name a slice and set tpu.simulate=true to rehearse."
        )
    if chip is None:
        config = dataclasses.replace(config, tpu=config.tpu.sized())
        devices, chip = offline_devices(config.tpu), config.tpu.chip
    assert chip is not None

    if fit:
        plan, summary = _fit(config, devices, chip)
    else:
        plan = make_plan(config, devices)
        summary = report.summary(plan, config)
    if attached and plan.compiled:
        step = plan.compiled
        if attached is not devices:
            step = lower_train_step(plan.step.config, attached).lowered.compile()
        summary["measured"] = measure(step, attached[0].device_kind)._asdict()
    return plan, summary


def _fit(
    config: RunConfig, devices: Sequence[jax.Device], chip: Chip
) -> tuple[Plan, dict[str, Any]]:
    placed, _, _ = place_on(config, devices)
    plans = search(placed, chip, functools.partial(make_plan, devices=devices))
    return plans[0], report.summary(plans[0], config) | report.search_summary(plans, config)
