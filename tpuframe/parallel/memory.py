"""The trade between memory and speed, and a rough count of the memory that a step needs."""

import dataclasses
from typing import Literal, NamedTuple

from tpuframe.config import PositiveInt, Section

Remat = Literal["none", "minimal", "attention", "full"]


@dataclasses.dataclass(frozen=True)
class MemoryConfig(Section):
    """What `tpu.memory_optimization` chooses. The defaults are those of `balanced`."""

    remat: Remat = "minimal"
    """What a layer keeps for its backward pass: everything (`none`), matmul and attention results
    (`minimal`), its input and attention results (`attention`), or only its input (`full`)."""
    scan_layers: bool = False
    shard_optimizer_state: bool = True
    """Split the float32 weights and the optimizer's state and work over the data axis too."""
    loss_chunks: PositiveInt = 1
    """Compute the logits for one of this many pieces of the target at a time.

    At 1, a vocabulary of over 65,536 is still cut, into a piece for each 32,768 of its tokens."""


PRESETS = {
    "speed": MemoryConfig(remat="none"),
    "balanced": MemoryConfig(),
    "memory": MemoryConfig(remat="attention", scan_layers=True, loss_chunks=8),
}


class Work(NamedTuple):
    """What a model costs one device for each row of its batch."""

    activation_bytes: float
    """At the step's peak."""
    layer_input_bytes: float = 0
    """The part that no remat setting saves."""
    layer_parameters: float = 0
    """Of the largest layer once the fsdp axis has gathered it, whatever the number of rows."""
    flops: float = 0
    tensor_axis_bytes: float = 0
    is_frozen: bool = False
    """Nearly all weights have no gradient and no optimizer state."""


def memory_settings(optimization: str, custom: MemoryConfig | None) -> MemoryConfig:
    """The settings behind a `tpu.memory_optimization` word."""
    return PRESETS.get(optimization) or custom or MemoryConfig()


def state_bytes(parameters: int, optimizer: str) -> int:
    """Float32 weights, gradients and optimizer state, unsharded. Adafactor's state is tiny."""
    return parameters * 4 * (4 if optimizer == "adamw" else 2)
