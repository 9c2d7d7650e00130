"""How the commands generate with a text config. `plan --generate` asks the same functions."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
from jax.sharding import Mesh

from tpuframe.errors import UserError
from tpuframe.generation.inference import DEFAULT_NEW_TOKENS
from tpuframe.generation.lowering import DecodeInputs
from tpuframe.generation.placement import place_for_generation
from tpuframe.layers.lora import LoraConfig
from tpuframe.models.family import TextModel
from tpuframe.parallel.compiler import compiler_options
from tpuframe.parallel.mesh import arrange_mesh
from tpuframe.parallel.mesh_config import even_meshes
from tpuframe.parallel.sharding import batch_shards, length_shards
from tpuframe.tasks.resolution import Hardware, Reading, least_split_mesh, resolve
from tpuframe.training.config import TrainConfig
from tpuframe.training.optimizer import OptimizerConfig
from tpuframe.training.weights import ModelLayout

if TYPE_CHECKING:
    from tpuframe.tasks.text.config import TextRunConfig

# Beyond this many tokens, a command splits an input over devices. With so many on each, ring
# attention's transfers still take no longer than its arithmetic.
_TOKENS_A_DEVICE = 4096


def max_new_tokens(config: TextRunConfig) -> int:
    default = max(DEFAULT_NEW_TOKENS, config.data.target_length or 0)
    return config.generate.max_new_tokens or default


def mesh_for_commands(config: TextRunConfig, devices: Sequence[jax.Device]) -> tuple[Mesh, int]:
    """The mesh that a command reads the float32 weights onto, and its default batch size.

    Training's fastest mesh may not hold them. It counts on splitting them over `data` along with
    the optimizer's state, which a command does not do.
    """
    axes = dataclasses.replace(config.mesh, context=_context_size(config, len(devices)))
    hardware = Hardware.of(devices, config.tpu)
    sizes, batch_size = least_split_mesh(dataclasses.replace(config, mesh=axes), hardware)
    mesh = arrange_mesh(config.tpu, sizes, devices)
    if length_shards(mesh) > 1:
        rows_a_ring = _TOKENS_A_DEVICE * length_shards(mesh) // config.data.input_length
        batch_size = min(batch_size, batch_shards(mesh) * max(1, rows_a_ring))
    return mesh, batch_size


def _context_size(config: TextRunConfig, devices: int) -> int:
    """The size that the user set, or else the least that gives no device too much of an input."""
    if config.mesh.context != "auto":
        return config.mesh.context
    one_row = dataclasses.replace(config.workload(), microbatch_size=1)
    meshes = even_meshes(config.mesh, devices, config.tpu.num_slices, one_row)
    sizes = sorted(int(mesh.context) for mesh in meshes) or [1]
    return next((n for n in sizes if n * _TOKENS_A_DEVICE >= config.data.input_length), sizes[-1])


def placed_for_commands(config: TextRunConfig, model: TextModel) -> TextModel:
    """A `tensor` axis that the user set stays. One that `auto` chose need not."""
    is_set = (config.mesh.data, config.mesh.tensor) != ("auto", "auto")
    return place_for_generation(
        model, chip=config.tpu.chip, keeps_tensor=is_set, frees_original=True
    )


def decode_inputs(config: TextRunConfig, devices: Sequence[jax.Device]) -> DecodeInputs:
    """What `generate` would decode with on `devices`, for a model trained by this config."""
    batch_size = config.train.global_batch_size
    # Only a pretrained model brings generation settings, so a new one needs no tokenizer yet.
    read = resolve(config, Reading.EVERYTHING if config.model.pretrained else Reading.MODEL)
    if getattr(read.model.architecture(), "num_decoder_layers", 1) == 0:
        raise UserError("this model is only an encoder, so it generates nothing; drop --generate.")
    # The commands merge LoRA's adapters, and take no training settings from a run.
    config = dataclasses.replace(
        read, lora=LoraConfig(), train=TrainConfig(), optimizer=OptimizerConfig()
    )
    mesh, default_batch_size = mesh_for_commands(config, devices)
    layout = ModelLayout(config.text_task(mesh).without_frozen().build, mesh)
    return DecodeInputs(
        placed_for_commands(config, layout.merge(layout.shapes)),
        dataclasses.replace(config.generate, max_new_tokens=max_new_tokens(config)),
        batch_size or default_batch_size,
        config.data.lengths()[0],
        compiler_options(config.tpu.xla_optimization_level, devices[0].platform),
    )
