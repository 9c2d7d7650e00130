"""Rough memory and time of a setting, without compiling.

`mesh: auto` and `plan --fit` both rank settings by this estimate.
"""

import dataclasses
from typing import NamedTuple, Protocol

from tpuframe.parallel.chips import Chip
from tpuframe.parallel.memory import (
    MemoryConfig,
    Work,
    loss_chunk_count,
    state_bytes,
    table_stays_split,
)
from tpuframe.parallel.mesh_config import (
    AxisSizes,
    MeshConfig,
    Workload,
    shard_count,
    weight_shards,
)
from tpuframe.parallel.rates import Rates
from tpuframe.parallel.tpu_config import TPUConfig
from tpuframe.training.config import TrainConfig
from tpuframe.training.optimizer import OptimizerConfig

# How far a rough peak may be from the compiled one in the cases of docs/benchmarks.md.
ROUGH_ERROR = 0.2
_SHARE_OF_PEAK_FLOPS = 0.5


class Training(Protocol):
    """What the estimate reads of a `RunConfig`."""

    @property
    def tpu(self) -> TPUConfig: ...
    @property
    def mesh(self) -> MeshConfig: ...
    @property
    def train(self) -> TrainConfig: ...
    @property
    def optimizer(self) -> OptimizerConfig: ...
    @property
    def memory_settings(self) -> MemoryConfig: ...
    def workload(self) -> Workload: ...
    def row_work(self, memory: MemoryConfig, tensor: int, chip: Chip) -> Work | None: ...


@dataclasses.dataclass(frozen=True)
class Setting:
    """The choices that change a step's memory and speed but not its result."""

    sizes: AxisSizes = dataclasses.field(hash=False)
    microbatches: int
    memory: MemoryConfig

    @property
    def batch_shards(self) -> int:
        """The number of pieces that a batch is split into."""
        return shard_count(self.sizes, "batch")

    @property
    def length_shards(self) -> int:
        """The number of pieces that each row is split into."""
        return shard_count(self.sizes, "length")

    def rows_a_device(self, config: Training) -> float:
        """In a whole step. A part of a row counts as that share of one."""
        return (config.train.global_batch_size or 1) / self.batch_shards / self.length_shards


class Guess(NamedTuple):
    """For one device."""

    state_bytes: float
    activation_bytes: float
    seconds: float
    """Of a step. Of the collectives, only those of ring attention hide behind computation."""

    @property
    def peak_bytes(self) -> float:
        return self.state_bytes + self.activation_bytes


def setting_of(config: Training, mesh: MeshConfig | None = None) -> Setting:
    """The setting of a placed config, or the one that it would have on `mesh`."""
    return Setting((mesh or config.mesh).sizes(), config.train.microbatches, config.memory_settings)


def transient_bytes(
    config: Training, setting: Setting, work: Work, gradients: float, copies: float
) -> float:
    """A step's peak beyond its state. `copies` are the weights that it gathers or stacks."""
    element = 2 if config.tpu.mixed_precision else 4
    rows = setting.rows_a_device(config) / setting.microbatches
    fsdp, context = setting.sizes["fsdp"], setting.length_shards
    gathers, has_gradients = fsdp * context > 1, not work.is_frozen
    in_layers = rows * work.activation_bytes
    if context > 1:  # A device has the scores of only one visiting shard at a time.
        in_layers += rows * (work.ring.buffer_bytes - work.score_bytes * (1 - 1 / context))
    # The fsdp axis gathers a layer's weights, and their gradient is whole until it is scattered.
    in_layers += gathers * (1 + has_gradients) * element * work.layer_parameters
    # So it is with the head, whose gradient each device adds up in float32.
    logits = rows * work.logit_bytes
    in_loss = rows * work.kept_bytes + logits / loss_chunk_count(setting.memory.loss_chunks, logits)
    in_loss += (gathers * element + has_gradients * 4) * work.head_parameters
    # A table is gathered before there are activations, and gets its gradient when they are gone.
    in_lookup = 0.0
    for tokens, vocab_size, parameters in work.lookups:
        pieces = fsdp if context == 1 and table_stays_split(rows * fsdp * tokens, vocab_size) else 1
        in_lookup = max(in_lookup, (4 if has_gradients else element) * parameters / pieces)
    live = max(in_layers, in_loss)
    # Gradients take the room that activations leave, unless a loop holds them from its start.
    in_loop = setting.memory.scan_layers or setting.microbatches > 1
    return copies + max(live + in_loop * gradients, in_lookup + gradients)


def guess(config: Training, setting: Setting, chip: Chip) -> Guess:
    """`config` is resolved. Nothing is traced, so a search can afford one for every setting."""
    parameters = config.workload().parameters
    tensor, microbatches = setting.sizes["tensor"], setting.microbatches
    element = 2 if config.tpu.mixed_precision else 4
    rows = setting.rows_a_device(config)
    # Of any task this much is known: its activations grow with its rows.
    work = config.row_work(setting.memory, tensor, chip) or Work(activation_bytes=1)

    local = parameters / weight_shards(setting.sizes, config.workload())
    owners = _owners(config, setting, work)
    gathered = element * local * (owners > 1)
    stored, gradients = 4 * local, 0.0
    if not work.is_frozen:
        gradients = stored / owners
        stored = state_bytes(1, config.optimizer.name) * local / owners - gradients

    # Each microbatch reads the weights twice, and adds its gradients to those so far.
    weight_traffic = microbatches * (2 * element * parameters / tensor + 8 * local)
    rates = Rates.of(chip)
    chunks = loss_chunk_count(setting.memory.loss_chunks, rows / microbatches * work.logit_bytes)
    # A chunked loss computes its logits twice.
    flops = rows * work.flops * (1 + 0.02 * (chunks > 1))
    cycles = flops / (_SHARE_OF_PEAK_FLOPS * rates.flops_per_cycle)
    cycles += (weight_traffic + 3 * (stored + gradients)) / rates.hbm_bytes_per_cycle
    in_slice, between_slices = collective_bytes(config, setting, work)
    seconds = cycles / rates.cycles_per_second + in_slice / rates.ring_bytes_per_second
    seconds += between_slices / rates.network_bytes_per_second
    behind = rows * work.ring.flops / (_SHARE_OF_PEAK_FLOPS * chip.flops_per_device)
    seconds += max(0, ring_bytes(config, setting, work) / rates.link_bytes_per_second - behind)
    copies = element * local if setting.memory.scan_layers else gathered
    return Guess(stored, transient_bytes(config, setting, work, gradients, copies), seconds)


def ring_bytes(config: Training, setting: Setting, work: Work) -> float:
    """What one device passes to its neighbour in a step, for ring attention."""
    rows = (config.train.global_batch_size or 1) / setting.batch_shards
    return rows * work.ring.sent_bytes * (setting.length_shards > 1)


def collective_bytes(config: Training, setting: Setting, work: Work) -> tuple[float, float]:
    """What one device's other collectives move in a step, within its slice and between slices.

    As in a plan, each counts its full-size side, and an all-reduce counts twice that.
    """
    element = 2 if config.tpu.mixed_precision else 4
    gradient = 0 if work.is_frozen else 2 if config.tpu.gradient_compression else 4
    sizes, workload = setting.sizes, config.workload()
    computed_on = workload.parameters / sizes["tensor"]
    stored = workload.parameters / weight_shards(sizes, workload)

    over_tensor = setting.rows_a_device(config) * work.tensor_axis_bytes
    # Each microbatch gathers the weights for both of its passes, and scatters their gradients.
    is_split = shard_count(sizes, "embed") > 1
    over_fsdp = setting.microbatches * (2 * element + gradient) * computed_on * is_split
    # Replicas that share out the update scatter gradients and gather weights. Others all-reduce.
    over_data = setting.microbatches * gradient * stored * (sizes["data"] > 1)
    over_data += element * stored if _owners(config, setting, work) > 1 else over_data

    # The replicas within a slice add up their gradients first, and each passes on only its share.
    slices = config.tpu.num_slices
    replicas_in_slice = sizes["data"] // slices
    between_slices = over_data / replicas_in_slice * (slices > 1)
    return over_tensor + over_fsdp + over_data * (replicas_in_slice > 1), between_slices


def _owners(config: Training, setting: Setting, work: Work) -> int:
    """The replicas among which each weight and its optimizer state are split."""
    # A weight is split over the data axis only if one of its sides divides evenly.
    sides = config.workload().fsdp_dimensions.values()
    divides = all(side % shard_count(setting.sizes, "batch", "embed") == 0 for side in sides)
    is_split = setting.memory.shard_optimizer_state and not work.is_frozen and divides
    return setting.sizes["data"] if is_split else 1
