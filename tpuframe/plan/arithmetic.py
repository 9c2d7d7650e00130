"""Rough memory and time of a setting, without compiling. They only order and prune a search."""

import dataclasses
from typing import NamedTuple

from tpuframe.models.t5.specs import fastest_spec
from tpuframe.parallel.chips import Chip
from tpuframe.parallel.memory import MemoryConfig, state_bytes
from tpuframe.plan.rates import Rates
from tpuframe.run import RunConfig
from tpuframe.run.t5 import T5RunConfig

# The values that a layer keeps for each token, in units of d_model, heads x d_kv and d_ff.
_KEPT = {"none": (3, 4, 2), "minimal": (2, 4, 2), "attention": (1, 1, 0), "full": (1, 0, 0)}
_RECOMPUTED = {"none": 0.0, "minimal": 0.04, "attention": 0.25, "full": 0.33}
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


class _Work(NamedTuple):
    """What one row of a batch costs."""

    activation_bytes: float
    flops: float
    tensor_axis_bytes: float


def guess(config: RunConfig, setting: Setting, chip: Chip) -> Guess:
    """`config` is resolved. The memory errs low, so that pruning spares whatever might fit."""
    parameters = config.workload().parameters
    state = state_bytes(parameters, config.optimizer.name)
    data, fsdp, tensor, microbatches = dataclasses.astuple(setting)[:4]
    element = 2 if config.tpu.mixed_precision else 4
    gradient = 2 if config.tpu.gradient_compression else 4
    rows = (config.train.global_batch_size or 1) / (data * fsdp)
    # Of another task only this is known: its activations grow with its rows.
    work = _Work(1, 0, 0)
    if isinstance(config, T5RunConfig):
        work = _t5_work(config, setting, chip, element)

    local = parameters / (fsdp * tensor)
    owners = data if setting.memory.shard_optimizer_state else 1
    stored = state / (fsdp * tensor * owners)
    gathered = element * local * (owners > 1)

    moved = rows * work.tensor_axis_bytes + gathered
    moved += microbatches * (data > 1) * gradient * local * (1 if owners > 1 else 2)
    moved += microbatches * (fsdp > 1) * (2 * element + gradient) * parameters / tensor
    # Each microbatch reads the weights twice, and adds its gradients to those so far.
    weight_traffic = microbatches * (2 * element * parameters / tensor + 8 * local)
    rates = Rates.of(chip)
    cycles = rows * work.flops / tensor / (_SHARE_OF_PEAK_FLOPS * rates.flops_per_cycle)
    cycles += (weight_traffic + 3 * stored) / rates.hbm_bytes_per_cycle
    seconds = cycles / rates.cycles_per_second + moved / rates.ring_bytes_per_second
    return Guess(stored, gathered + rows / microbatches * work.activation_bytes, seconds)


def _t5_work(config: T5RunConfig, setting: Setting, chip: Chip, element: int) -> _Work:
    t5, memory, tensor = config.model.architecture(), setting.memory, setting.tensor
    inputs, targets = config.data.lengths()
    encoders, decoders = t5.num_encoder_layers, t5.num_decoder_layers
    layer_tokens = encoders * inputs + decoders * targets

    def kept_per_token(remat: str) -> float:
        model, heads, hidden = _KEPT[remat]
        return model * t5.d_model + (heads * t5.num_heads * t5.d_kv + hidden * t5.d_ff) / tensor

    values = layer_tokens * kept_per_token(memory.remat)
    live_layer = max(inputs, targets) * kept_per_token("none")
    if (fastest_spec(chip) if config.model.spec == "auto" else config.model.spec) != "flash":
        live_layer += t5.num_heads * max(inputs, targets) ** 2 / tensor
        if memory.remat == "none":
            scores = encoders * inputs**2 + decoders * targets * (inputs + targets)
            values += t5.num_heads * scores / tensor
    values += max(live_layer, targets * t5.vocab_size / (tensor * memory.loss_chunks))

    passes = 1 + _RECOMPUTED[memory.remat] + 0.02 * (memory.loss_chunks > 1)
    # Every sublayer all-reduces its output going forward and its input going backward.
    all_reduced = 2 * (2 * encoders * inputs + 3 * decoders * targets) * t5.d_model
    return _Work(
        element * values,
        t5.training_flops(inputs, targets) * passes,
        2 * element * all_reduced * (tensor > 1),
    )
