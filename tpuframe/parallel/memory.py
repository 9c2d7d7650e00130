"""The trade between memory and speed, and a rough count of the memory that a step needs."""

import dataclasses
import math
from typing import Literal, NamedTuple

from tpuframe.config import NonNegativeInt, Section

Remat = Literal["none", "minimal", "attention", "full"]

# Each chunk reads the whole head and adds to its whole gradient, so few large chunks are fastest.
_CHUNK_LOGIT_BYTES = 512 * 2**20


@dataclasses.dataclass(frozen=True)
class MemoryConfig(Section):
    """What `tpu.memory_optimization` chooses. The defaults are those of `balanced`."""

    remat: Remat = "minimal"
    """What a layer keeps for its backward pass: everything (`none`), matmul and attention results
    (`minimal`), its input and attention results (`attention`), or only its input (`full`)."""
    scan_layers: bool = False
    shard_optimizer_state: bool = True
    """Split the float32 weights and the optimizer's state and work over the data axis too."""
    loss_chunks: NonNegativeInt = 1
    """Compute the logits for one of this many chunks of the target tokens at a time.

    With 1, there are as many chunks as keep a device's logits within 512 MiB. 0 turns them off."""


PRESETS = {
    "speed": MemoryConfig(remat="none"),
    "balanced": MemoryConfig(),
    "memory": MemoryConfig(remat="attention", scan_layers=True, loss_chunks=8),
}


class Lookup(NamedTuple):
    """One read of an embedding table."""

    tokens: int
    """For each row of the batch."""
    vocab_size: int
    parameters: float
    """Of the table once the fsdp axis has gathered it."""


class RingWork(NamedTuple):
    """What ring attention costs for one row, when the context axis splits it."""

    sent_bytes: float = 0
    """By each device, whatever the size of the ring."""
    flops: float = 0
    """Of the attention behind which those bytes travel, for all devices together."""
    buffer_bytes: float = 0
    """The visiting shards and their gradients in one layer, for all devices together."""


class Work(NamedTuple):
    """What a model costs one device for each row of its batch."""

    activation_bytes: float
    """At the peak of the layers' backward pass."""
    layer_input_bytes: float = 0
    """The part that no remat setting saves."""
    layer_parameters: float = 0
    """Of the largest layer once the fsdp axis has gathered it, whatever the number of rows."""
    flops: float = 0
    tensor_axis_bytes: float = 0
    is_frozen: bool = False
    """Nearly all weights have no gradient and no optimizer state."""
    kept_bytes: float = 0
    """What the layers have kept for their backward pass when the loss is computed."""
    logit_bytes: float = 0
    """The float32 logits, before they are cut into chunks."""
    head_parameters: float = 0
    """Of the head once the fsdp axis has gathered it, whatever the number of rows."""
    lookups: tuple[Lookup, ...] = ()
    score_bytes: float = 0
    """The part of `activation_bytes` that is attention scores, which are quadratic in length."""
    ring: RingWork = RingWork()

    def times(self, count: int) -> "Work":
        """The work of an example that takes `count` such rows."""
        fixed = ("layer_parameters", "is_frozen", "head_parameters", "lookups", "ring")
        grown = {name: x * count for name, x in self._asdict().items() if name not in fixed}
        lookups = tuple(x._replace(tokens=x.tokens * count) for x in self.lookups)
        ring = RingWork(*(x * count for x in self.ring))
        return self._replace(**grown, lookups=lookups, ring=ring)


def memory_settings(optimization: str, custom: MemoryConfig | None) -> MemoryConfig:
    """The settings behind a `tpu.memory_optimization` word."""
    return PRESETS.get(optimization) or custom or MemoryConfig()


def loss_chunk_count(setting: int, logit_bytes: float) -> int:
    """The chunks that `memory.loss_chunks` asks for, when a device's logits take `logit_bytes`."""
    return max(1, math.ceil(logit_bytes / _CHUNK_LOGIT_BYTES) if setting == 1 else setting)


def table_stays_split(tokens: float, vocab_size: int) -> bool:
    """Whether the devices of an fsdp axis, with `tokens` between them, exchange the tokens' rows.

    The other way is to gather the embedding table and build its whole gradient on each device.
    That is better for many tokens, because in the exchange every device handles all of them.
    """
    return tokens <= vocab_size


def state_bytes(parameters: int, optimizer: str) -> int:
    """Float32 weights, gradients and optimizer state, unsharded. Adafactor's state is tiny."""
    return parameters * 4 * (4 if optimizer == "adamw" else 2)
