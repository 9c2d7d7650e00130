"""A text run's batches, with as little padding as its mesh and its attention allow."""

from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from tpuframe.data import TrainingBatches
from tpuframe.data.packing import Tiling
from tpuframe.data.repacking import RepackedBatches
from tpuframe.data.shapes import RowCost
from tpuframe.parallel import pod
from tpuframe.training.prefetch import row_multiple

# The attention kernels pad a row to whole lanes, so a shorter one would save nothing.
_KERNEL_LANES = 128
_CHANNEL = "packing"


def tiling_on(mesh: Mesh, attention: str | None) -> Tiling:
    has_kernel = mesh.devices.flat[0].platform == "tpu" and attention != "local"
    return Tiling(row_multiple(mesh), _KERNEL_LANES) if has_kernel else Tiling(row_multiple(mesh))


def repacked(
    batches: TrainingBatches, tiling: Tiling, cost: RowCost, microbatches: int
) -> RepackedBatches | None:
    """None where the padded shape is as good as any."""
    if len(batches.rows) % microbatches:  # A microbatch has no rows of its own on each host.
        return None
    packed = RepackedBatches(batches, tiling, cost, microbatches, _on_all_hosts)
    return packed if len(packed.ladder.shapes) > 1 else None


def _on_all_hosts(function: Callable[[], Any]) -> list[Any]:
    return pod.gather(pod.on_each(function, _CHANNEL), _CHANNEL)
