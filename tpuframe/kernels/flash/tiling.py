"""How one device's attention is cut into grid steps, given the chip."""

import dataclasses
from typing import NamedTuple

from tpuframe.parallel.chips import Chip

LANES = 128

_MIB = 2**20
_LARGEST_TILE = 512
# More would hide the start and end of a step a little better, and take longer to compile.
_SCORES_PER_STEP = 4 * _LARGEST_TILE**2
_MOST_HEADS = 16


class _Core(NamedTuple):
    vmem_budget: int
    """What a kernel may take of the vector memory; XLA keeps arrays in the rest."""
    chunk: int
    """Keys a matmul: the side of the matrix unit."""
    unrolls: bool = True
    """Whether a step takes its heads one by one, which schedules best, or as one batch."""


_CORES = {
    "v4": _Core(15 * _MIB, 128),
    "v5e": _Core(64 * _MIB, 128),
    "v5p": _Core(48 * _MIB, 128),
    "v6e": _Core(64 * _MIB, 256),
    "v7x": _Core(48 * _MIB, 256),
}
# Fits every chip, in the few large operations that the interpreter is quickest at.
_UNKNOWN_CORE = _Core(15 * _MIB, _LARGEST_TILE, unrolls=False)


@dataclasses.dataclass(frozen=True)
class Axis:
    """The queries or the keys, in tiles of whole lanes. The last tile may overhang."""

    length: int
    tile: int

    @classmethod
    def covering(cls, length: int, largest_tile: int) -> "Axis":
        """The fewest tiles that cover `length`, each as small as it can be."""
        tiles = -(-length // largest_tile)
        return cls(length, -(-length // (tiles * LANES)) * LANES)

    @property
    def tiles(self) -> int:
        return -(-self.length // self.tile)

    @property
    def padded(self) -> int:
        return self.tiles * self.tile

    @property
    def overhangs(self) -> bool:
        return self.padded != self.length


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A grid step takes some heads, a tile of queries and a tile of keys, a chunk at a time."""

    q: Axis
    k: Axis
    heads_per_step: int
    heads_per_chunk: int
    chunk: int
    fused_backward: bool
    """Whether one kernel makes all the gradients, holding that of every query in VMEM."""
    vmem_bytes: int


class AttentionShape(NamedTuple):
    """The sizes that decide a tiling."""

    heads: int
    head_dim: int
    q_length: int
    k_length: int
    itemsize: int
    bias_blocks: int
    group: int = 1
    """Query heads that share their keys."""
    has_mask: bool = False
    window_keys: int | None = None
    """How many keys a query sees through its sliding window, if it has one."""


def choose_tiling(chip: Chip | None, work: AttentionShape) -> Tiling:
    """The fastest tiling that fits: large tiles first, then one backward pass, then many heads."""
    core = _CORES.get(chip.name, _UNKNOWN_CORE) if chip else _UNKNOWN_CORE
    # Where two cores act as one device, they share the work by groups of heads.
    groups = chip.cores // chip.devices if chip else 1
    for largest_tile in _tile_limits(work):
        q, k = (Axis.covering(n, largest_tile) for n in (work.q_length, work.k_length))
        most_heads = min(_SCORES_PER_STEP // (q.tile * k.tile), _MOST_HEADS)
        if core.unrolls and work.itemsize == 4:
            most_heads //= 4  # A float32 matmul is several bfloat16 ones.
        for fused in (True, False):
            for heads in range(max(min(most_heads, work.heads // groups), 1), 0, -1):
                at_once = 1 if core.unrolls else heads
                vmem_bytes = _vmem_bytes(work, q, k, heads, at_once, fused)
                keeps_groups = heads % work.group == 0 or work.group % heads == 0
                if work.heads % heads == 0 and keeps_groups and vmem_bytes <= core.vmem_budget:
                    return Tiling(q, k, heads, at_once, core.chunk, fused, vmem_bytes)
    raise ValueError(
        f"flash attention cannot fit head_dim {work.head_dim} and {work.bias_blocks} blocks of "
        "relative bias in the chip's vector memory; lower head_dim or max_distance, or use "
        "implementation='xla'"
    )


def _tile_limits(work: AttentionShape) -> tuple[int, ...]:
    """The largest sides that a tile may have, best first.

    A tile that the edge of a window crosses is computed whole, so a narrow window gets small tiles.
    They stay as wide as the widest matrix unit. One large tile that covers all the keys is kept.
    """
    is_narrow = work.window_keys is not None and work.window_keys < 2 * _LARGEST_TILE
    limits = _LARGEST_TILE, 2 * LANES, LANES
    return limits[1:] if is_narrow and work.k_length > _LARGEST_TILE else limits


def _vmem_bytes(
    work: AttentionShape, q: Axis, k: Axis, heads: int, at_once: int, fused: bool
) -> int:
    """A bound on what the backward kernel needs, which is more than the forward one does."""
    block = 2 * work.head_dim * work.itemsize  # Blocks are double-buffered.
    gradient = block + 4 * work.head_dim
    inputs = block * (3 * q.tile + 2 * k.tile)
    gradients = gradient * ((q.padded if fused else q.tile) + 2 * k.tile)
    bias = 2 * 2 * work.bias_blocks * LANES * LANES * 4
    spills = (3 * q.tile * k.tile + 4 * work.head_dim * (q.tile + k.tile)) * 2 * work.itemsize
    mask = 2 * 2 * q.tile * k.tile * work.has_mask
    return heads * (inputs + gradients + bias + mask) + at_once * spills + _MIB
