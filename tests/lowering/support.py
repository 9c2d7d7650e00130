"""Lowering for a TPU with no TPU compiler.

It shows that Pallas accepts a kernel's block shapes, primitives and types for a chip. It says
nothing of layouts, VMEM or cycles.
"""

import base64
import json
from typing import NamedTuple

from jax.experimental.mosaic.dialects import tpu as tpu_dialect
from jax.extend.mlir import ir
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from tpuframe.parallel.chips import CHIPS
from tpuframe.parallel.mesh_config import present_axes
from tpuframe.plan.absent import absent_devices, lower_for_tpu
from tpuframe.run import load_config, lower_train_step

GENERATIONS = tuple(CHIPS)
FLASH_GENERATIONS = tuple(name for name in CHIPS if name not in ("v2", "v3"))
FLASH_KERNELS = {"flash_bias", "flash_forward", "flash_backward", "flash_bias_backward"}

_EIGHT_DEVICES = {"v4": "2x2x2", "v5e": "2x4", "v5p": "2x2x2", "v6e": "2x4", "v7x": "2x2x1"}

lower = lower_for_tpu


def tpu_mesh(generation, **sizes):
    chip = CHIPS[generation]
    device = AbstractDevice(chip.device_kind, chip.cores // chip.devices, "tpu")
    names, shape = zip(*present_axes(sizes).items(), strict=True)
    return AbstractMesh(shape, names, (AxisType.Auto,) * len(names), abstract_device=device)


def tpu_devices(generation):
    """A slice of eight."""
    return absent_devices(CHIPS[generation], 8)


def lower_step(generation, overrides):
    """The quickstart's train step with `overrides`, for a slice of eight devices."""
    topology = _EIGHT_DEVICES.get(generation, "2x2")
    tpu = f"tpu.tpu_version={generation} tpu.pod_topology={topology}"
    config = load_config(
        "quickstart", f"{tpu} tpu.enable_pod_coordination=true {overrides}".split()
    )
    return lower_train_step(config, tpu_devices(generation))


class Kernel(NamedTuple):
    name: str
    mosaic: str
    """The module's text, without debug locations."""
    options: str
    """The rest of what the compiler is told, such as the VMEM limit, as JSON."""


def kernels(lowered):
    """The Pallas calls in a lowered program."""
    found = []

    def visit(operation):
        attributes = operation.attributes
        if "kernel_name" in attributes:
            options = json.loads(attributes["backend_config"].value)
            options["custom_call_config"].pop("debug_locations", None)
            mosaic = _text(options["custom_call_config"].pop("body"))
            name = attributes["kernel_name"].value
            found.append(Kernel(name, mosaic, json.dumps(options, sort_keys=True)))
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    return found


def kernel_names(lowered):
    return {kernel.name for kernel in kernels(lowered)}


def _text(body):
    with ir.Context() as context:
        tpu_dialect.register_dialect(context)  # JAX 0.10 cannot parse a memory space without it.
        context.allow_unregistered_dialects = True
        return ir.Module.parse(base64.b64decode(body)).operation.get_asm(enable_debug_info=False)
