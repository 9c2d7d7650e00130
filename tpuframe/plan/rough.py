"""A plan without the TPU compiler: the state from its shapes, and the rest from arithmetic."""

import dataclasses

import jax

from tpuframe.parallel.chips import Chip
from tpuframe.parallel.sharding import bytes_per_device
from tpuframe.plan.absent import absent_mesh
from tpuframe.plan.planner import Plan, state_memory
from tpuframe.run import RunConfig
from tpuframe.run.lowering import describe_step
from tpuframe.tasks.arithmetic import setting_of, transient_bytes
from tpuframe.tasks.resolution import Hardware, Reading, resolve


def rough_plan(config: RunConfig, devices: int, chip: Chip) -> Plan:
    """Traces the creation of the model, but not the step. `config` has its model read."""
    config = resolve(config, Reading.NOTHING, Hardware(devices, chip))
    setting = setting_of(config)
    step, program, batch = describe_step(config, absent_mesh(config, chip))

    stored, layout = step.state["model"], program.layout
    copies: list[jax.ShapeDtypeStruct] = [
        used.update(dtype=getattr(layout.variables[name], "compute_dtype", used.dtype))
        for name, used in layout.shapes.items()
        if setting.memory.scan_layers or used.sharding != stored[name].sharding
    ]
    rest = gradients = bytes_per_device([stored[name] for name in program.trainable])
    if work := config.row_work(setting.memory, setting.sizes["tensor"], chip):
        rest = round(transient_bytes(config, setting, work, gradients, bytes_per_device(copies)))
    memory = state_memory(step, chip)
    memory = dataclasses.replace(memory, peak=memory.peak + rest, is_lower_bound=work is None)
    return Plan(step, chip, memory, is_rough=True, lower=lambda: program.lower(batch))
