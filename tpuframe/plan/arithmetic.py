"""Rough memory and time of a setting, without compiling."""

import dataclasses
from typing import NamedTuple

from tpuframe.parallel.chips import Chip
from tpuframe.parallel.memory import (
    MemoryConfig,
    Work,
    loss_chunk_count,
    state_bytes,
    table_stays_split,
)
from tpuframe.parallel.mesh_config import AXES
from tpuframe.plan.rates import Rates
from tpuframe.run import RunConfig

# How far a rough peak may be from the compiled one in the cases of docs/planning.md.
ROUGH_ERROR = 0.2
_SHARE_OF_PEAK_FLOPS = 0.5


@dataclasses.dataclass(frozen=True)
class Setting:
    """The choices that change a step's memory and speed but not its result."""

    data: int
    fsdp: int
    tensor: int
    microbatches: int
    memory: MemoryConfig


class Guess(NamedTuple):
    """For one device."""

    state_bytes: float
    activation_bytes: float
    seconds: float


def setting_of(config: RunConfig) -> Setting:
    data, fsdp, tensor = (getattr(config.mesh, axis) for axis in AXES)
    return Setting(data, fsdp, tensor, config.train.microbatches, config.memory_settings)


def transient_bytes(
    config: RunConfig, setting: Setting, work: Work, gradients: float, copies: float
) -> float:
    """A step's peak beyond its state. `copies` are the weights that it gathers or stacks."""
    element = 2 if config.tpu.mixed_precision else 4
    rows = (config.train.global_batch_size or 1) / (setting.data * setting.fsdp)
    rows /= setting.microbatches
    gathers, has_gradients = setting.fsdp > 1, not work.is_frozen
    # The fsdp axis gathers a layer's weights, and their gradient is whole until it is scattered.
    in_layers = rows * work.activation_bytes
    in_layers += gathers * (1 + has_gradients) * element * work.layer_parameters
    # So it is with the head, whose gradient each device adds up in float32.
    logits = rows * work.logit_bytes
    in_loss = rows * work.kept_bytes + logits / loss_chunk_count(setting.memory.loss_chunks, logits)
    in_loss += (gathers * element + has_gradients * 4) * work.head_parameters
    # A table is gathered before there are activations, and gets its gradient when they are gone.
    in_lookup = 0.0
    for tokens, vocab_size, parameters in work.lookups:
        pieces = setting.fsdp if table_stays_split(rows * setting.fsdp * tokens, vocab_size) else 1
        in_lookup = max(in_lookup, (4 if has_gradients else element) * parameters / pieces)
    live = max(in_layers, in_loss)
    # Gradients take the room that activations leave, unless a loop holds them from its start.
    in_loop = setting.memory.scan_layers or setting.microbatches > 1
    return copies + max(live + in_loop * gradients, in_lookup + gradients)


def guess(config: RunConfig, setting: Setting, chip: Chip) -> Guess:
    """`config` is resolved. Nothing is traced, so a search can afford one for every setting."""
    parameters = config.workload().parameters
    data, fsdp, tensor, microbatches = dataclasses.astuple(setting)[:4]
    element = 2 if config.tpu.mixed_precision else 4
    rows = (config.train.global_batch_size or 1) / (data * fsdp)
    # Of any task this much is known: its activations grow with its rows.
    work = config.row_work(setting.memory, tensor, chip) or Work(activation_bytes=1)

    local = parameters / (fsdp * tensor)
    owners = data if setting.memory.shard_optimizer_state and not work.is_frozen else 1
    gathered = element * local * (owners > 1)
    stored, gradients, gradient = 4 * local, 0.0, 0
    if not work.is_frozen:
        gradients, gradient = stored / owners, 2 if config.tpu.gradient_compression else 4
        stored = state_bytes(1, config.optimizer.name) * local / owners - gradients

    moved = rows * work.tensor_axis_bytes + gathered
    moved += microbatches * (data > 1) * gradient * local * (1 if owners > 1 else 2)
    moved += microbatches * (fsdp > 1) * (2 * element + gradient) * parameters / tensor
    # Each microbatch reads the weights twice, and adds its gradients to those so far.
    weight_traffic = microbatches * (2 * element * parameters / tensor + 8 * local)
    rates = Rates.of(chip)
    chunks = loss_chunk_count(setting.memory.loss_chunks, rows / microbatches * work.logit_bytes)
    # A chunked loss computes its logits twice.
    flops = rows * work.flops * (1 + 0.02 * (chunks > 1))
    cycles = flops / (_SHARE_OF_PEAK_FLOPS * rates.flops_per_cycle)
    cycles += (weight_traffic + 3 * (stored + gradients)) / rates.hbm_bytes_per_cycle
    seconds = cycles / rates.cycles_per_second + moved / rates.ring_bytes_per_second
    copies = element * local if setting.memory.scan_layers else gathered
    return Guess(stored, transient_bytes(config, setting, work, gradients, copies), seconds)
