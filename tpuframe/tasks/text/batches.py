"""A text run's batches, with as little padding as its mesh and its attention allow."""

from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from tpuframe.data import TrainingBatches
from tpuframe.data.packing import Tiling
from tpuframe.data.repacking import RepackedBatches
from tpuframe.data.shapes import CompileCost, RowCost
from tpuframe.data.text_rows import TextRows
from tpuframe.parallel import pod
from tpuframe.parallel.chips import chip_for_device_kind
from tpuframe.parallel.sharding import length_shards
from tpuframe.training.prefetch import row_multiple

# The attention kernels pad a row to whole lanes, so a shorter one would save nothing.
_KERNEL_LANES = 128
_CHANNEL = "packing"

# The price of a shape is fixed, never timed, so that every host and every resume picks the same
# shapes. docs/data.md says where these figures come from.
_TPU_COMPILE_SECONDS, _TPU_MFU = 300, 0.5
_CPU_COMPILE_SECONDS, _CPU_FLOPS = 8, 1e11
# Shorter runs all get the same shapes, so that a trial can be extended in those it has compiled.
_FEWEST_STEPS = 100


def tiling_on(mesh: Mesh, attention: str | None) -> Tiling:
    has_kernel = mesh.devices.flat[0].platform == "tpu" and attention != "local"
    tiling = Tiling(row_multiple(mesh), _KERNEL_LANES) if has_kernel else Tiling(row_multiple(mesh))
    return tiling._replace(length=tiling.length * length_shards(mesh))


def compile_cost(mesh: Mesh, steps: int | None, decay_steps: int | None) -> CompileCost:
    """The FLOPs that the mesh forgoes while one shape compiles, and the steps that can repay them.

    Those are the steps of the whole run, wherever it resumes. A run whose schedule outlasts
    `steps` is the first part of a longer one, and takes that one's shapes.
    """
    if chip := chip_for_device_kind(mesh.devices.flat[0].device_kind):
        flops = _TPU_COMPILE_SECONDS * _TPU_MFU * chip.flops_per_device * mesh.size
    else:  # Simulated devices share one CPU.
        flops = _CPU_COMPILE_SECONDS * _CPU_FLOPS
    length = max(steps or 0, decay_steps or 0)
    return CompileCost(
        flops, max(length, _FEWEST_STEPS), length if length < _FEWEST_STEPS else None
    )


def repacked(
    batches: TrainingBatches | TextRows,
    tiling: Tiling,
    cost: RowCost,
    microbatches: int,
    compiles: CompileCost,
) -> RepackedBatches | None:
    """None where the padded shape is as good as any."""
    if len(batches.rows) % microbatches:  # A microbatch has no rows of its own on each host.
        return None
    packed = RepackedBatches(batches, tiling, cost, microbatches, _on_all_hosts, compiles)
    return packed if len(packed.buckets.shapes) > 1 else None


def _on_all_hosts(function: Callable[[], Any]) -> list[Any]:
    return pod.gather(pod.on_each(function, _CHANNEL), _CHANNEL)
