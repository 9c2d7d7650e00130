"""Facts about each TPU generation, from Google's product pages, xpk and JAX."""

import dataclasses
import math

GIB = 2**30
CHIPS_PER_POD_HOST = 4

Topology = tuple[int, ...]

_FLAT_SLICES = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_SMALL_CUBES = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))


@dataclasses.dataclass(frozen=True)
class Chip:
    """One generation. Speeds and sizes are for a chip unless the name says otherwise."""

    name: str
    flops: float
    """Peak bfloat16 FLOP/s."""
    hbm_bytes: int
    hbm_bytes_per_second: float
    cores: int
    """TensorCores."""
    devices: int
    """JAX devices: 1 where two cores act as one."""
    accelerator_prefix: str
    device_kind: str
    small_slices: tuple[Topology, ...]
    """Slice shapes in chips. A 3-D generation also has every multiple of 4 on each side."""
    max_chips: int
    single_host_chips: int = CHIPS_PER_POD_HOST
    """The largest slice that one host serves."""

    @property
    def hbm_bytes_per_device(self) -> int:
        return self.hbm_bytes // self.devices

    @property
    def flops_per_device(self) -> float:
        return self.flops / self.devices

    def has_slice(self, shape: Topology) -> bool:
        is_cube_stack = len(shape) == len(self.small_slices[0]) == 3 and all(
            side > 0 and side % 4 == 0 for side in shape
        )
        return shape in self.small_slices or (is_cube_stack and math.prod(shape) <= self.max_chips)

    def slice_of(self, chips: int) -> Topology | None:
        """The most compact slice with this many chips, if there is one."""
        sides = range(4, math.isqrt(min(chips, self.max_chips)) + 1, 4)
        cubes = [(x, y, chips // (x * y)) for x in sides for y in sides if x <= y]
        shapes = [
            shape
            for shape in (*self.small_slices, *cubes)
            if math.prod(shape) == chips and self.has_slice(shape)
        ]
        return min(shapes, key=sum, default=None)

    def describe_slices(self) -> str:
        listed = ", ".join(format_topology(shape) for shape in self.small_slices)
        if len(self.small_slices[0]) == 2:
            return listed
        return f"{listed}, then multiples of 4 on each side, up to {self.max_chips} chips"


def format_topology(shape: Topology) -> str:
    return "x".join(map(str, shape))


_V2_SLICES = _FLAT_SLICES[1:]
_V3_SLICES = (*_V2_SLICES, (16, 32), (32, 32))

CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v2", 46e12, 16 * GIB, 716e9, 2, 2, "v2", "TPU v2", _V2_SLICES, 256),
        Chip("v3", 123e12, 32 * GIB, 900e9, 2, 2, "v3", "TPU v3", _V3_SLICES, 1024),
        Chip("v4", 275e12, 32 * GIB, 1200e9, 2, 1, "v4", "TPU v4", _SMALL_CUBES, 4096),
        Chip(
            "v5e", 197e12, 16 * GIB, 819e9, 1, 1, "v5litepod", "TPU v5 lite", _FLAT_SLICES, 256, 8
        ),
        Chip("v5p", 459e12, 95 * GIB, 2765e9, 2, 1, "v5p", "TPU v5", _SMALL_CUBES, 8960),
        Chip("v6e", 918e12, 32 * GIB, 1638e9, 1, 1, "v6e", "TPU v6 lite", _FLAT_SLICES, 256, 8),
        Chip("v7x", 2307e12, 192 * GIB, 7380e9, 2, 2, "tpu7x", "TPU7x", _SMALL_CUBES, 9216),
    )
}

# Some runtimes report the marketing name.
_BY_KIND = {chip.device_kind: chip for chip in CHIPS.values()} | {
    f"TPU {name}": CHIPS[name] for name in ("v5e", "v5p", "v6e")
}


def chip_for_device_kind(kind: str) -> Chip | None:
    """The generation behind a JAX `device_kind`; None for a CPU, a GPU or an unknown TPU."""
    return _BY_KIND.get(kind)
