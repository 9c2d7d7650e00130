"""Places the `context` axis on physical rings, so that every shard travels over one link a step.

A slice is a grid of chips. JAX would lay a long mesh axis over it row by row, with a jump at the
end of each row, and a ring is only as fast as its slowest hop. Here the grid is cut into equal
blocks, one for each ring, and a ring is a closed path through its block.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpuframe.parallel.mesh_config import divisors

Shape = tuple[int, ...]
Place = tuple[int, ...]
"""A device's core on its chip, and then the chip's coordinates."""


def rings(devices: Sequence[Any], size: int) -> np.ndarray:
    """The TPU devices of one slice as [rings, size]. Consecutive rings lie side by side."""
    places = np.array([(device.core_on_chip, *device.coords) for device in devices])
    places -= places.min(0)
    grid = np.empty(places.max(0) + 1, object)
    grid[tuple(places.T)] = devices
    shapes = (x for x in itertools.product(*map(divisors, grid.shape)) if math.prod(x) == size)

    def cost(block: Shape) -> tuple[int, int]:
        """Short hops come first. Then thin blocks, since the tensor axis runs across them."""
        path = _closed_path(block)
        hops = (links_between(a, b, grid.shape) for a, b in itertools.pairwise([*path, path[0]]))
        return max(1, *hops), -max(block)

    block = min(shapes, key=cost)
    # The last axis varies fastest, so put that last along which the blocks are thinnest.
    axes = sorted(range(grid.ndim), key=lambda axis: (block[axis], axis), reverse=True)
    counts = [grid.shape[axis] // block[axis] for axis in axes]
    corners = np.array(list(np.ndindex(*counts)))[:, np.argsort(axes)] * block
    return grid[tuple(np.moveaxis(corners[:, None] + _closed_path(block), -1, 0))]


def links_between(a: Place, b: Place, grid: Shape) -> int:
    """How many links between chips lie on the shortest way from one device to another."""
    sides = grid[1:]
    # Whole cubes of 4x4x4 chips wrap round on every side. A flat slice does where it has 16.
    is_of_cubes = len(sides) == 3 and all(side % 4 == 0 for side in sides)
    distances = (abs(x - y) for x, y in zip(a[1:], b[1:], strict=True))
    return sum(
        min(distance, side - distance) if is_of_cubes or side == 16 else distance
        for distance, side in zip(distances, sides, strict=True)
    )


def _closed_path(block: Shape) -> list[Place]:
    """Every place of a block. The last is beside the first, unless the block is a line or odd."""
    axis = next((i for i, side in enumerate(block) if side % 2 == 0), None)
    if axis is None or block[axis] == math.prod(block):
        return _snake(block)
    # See the block as an even number of rows. Snake through all columns but the first, and come
    # back along that one.
    columns = _snake(block[:axis] + block[axis + 1 :])
    there = [(row, 1 + column) for row, column in _snake((block[axis], len(columns) - 1))]
    back = [(row, 0) for row in reversed(range(block[axis]))]
    return [(*columns[column][:axis], row, *columns[column][axis:]) for row, column in there + back]


def _snake(block: Shape) -> list[Place]:
    """Every place of a block, each beside the one before."""
    if not block:
        return [()]
    rest = _snake(block[1:])
    return [(i, *place) for i in range(block[0]) for place in (rest[::-1] if i % 2 else rest)]
