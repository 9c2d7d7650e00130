"""What a chip does in a cycle, and how fast it talks to its neighbours."""

import dataclasses

from tpuframe.parallel.chips import Chip

# The clock is the peak FLOP/s over what the matrix units do in a cycle. A link is one direction
# of one connection between chips; the network is a chip's share of its host's, between slices.
_CLOCK_LINK_NETWORK = {
    "v2": (0.70e9, 62e9, 3.125e9),
    "v3": (0.94e9, 82e9, 3.125e9),
    "v4": (1.05e9, 45e9, 6.25e9),
    "v5e": (1.50e9, 45e9, 3.125e9),
    "v5p": (1.75e9, 90e9, 6.25e9),
    "v6e": (1.75e9, 90e9, 12.5e9),
    "v7x": (2.20e9, 90e9, 12.5e9),
}
# The other generations' matrix units are 128 by 128.
_MATRIX_UNIT_SIDES = {"v6e": 256, "v7x": 256}
_SUBLANES = 8


@dataclasses.dataclass(frozen=True)
class Rates:
    """The speeds of one JAX device."""

    cycles_per_second: float
    flops_per_cycle: float
    hbm_bytes_per_cycle: float
    ring_bytes_per_second: float
    """A collective inside a slice, taken as one ring that runs both ways."""
    network_bytes_per_second: float
    """A collective between slices."""
    cores: int
    matrix_unit_side: int = 128

    @property
    def link_bytes_per_second(self) -> float:
        """From a device to its neighbour, as in a step of ring attention."""
        return self.ring_bytes_per_second / 2

    def padded_flops(self, rows: int, depth: int, columns: int) -> int:
        """The work of [rows, depth] @ [depth, columns], where the latter fills the matrix unit."""
        side = self.matrix_unit_side
        return (
            2 * (rows + -rows % _SUBLANES) * (depth + -depth % side) * (columns + -columns % side)
        )

    @classmethod
    def of(cls, chip: Chip) -> "Rates":
        clock, link, network = _CLOCK_LINK_NETWORK[chip.name]
        return cls(
            cycles_per_second=clock,
            flops_per_cycle=chip.flops_per_device / clock,
            hbm_bytes_per_cycle=chip.hbm_bytes_per_second / chip.devices / clock,
            ring_bytes_per_second=2 * link,
            network_bytes_per_second=network / chip.devices,
            cores=chip.cores // chip.devices,
            matrix_unit_side=_MATRIX_UNIT_SIDES.get(chip.name, 128),
        )
