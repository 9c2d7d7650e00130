"""Chooses the `auto` mesh axes: of the meshes that fit, the one with the shortest step."""

import dataclasses

from tpuframe.parallel.chips import Chip
from tpuframe.parallel.mesh_config import MeshConfig, even_meshes
from tpuframe.tasks.arithmetic import ROUGH_ERROR, Training, guess, setting_of

# The estimate leaves out the latency of each collective and the cost of smaller matmuls, which grow
# as the weights are split further. So a larger axis must win by this share of a step, plus a little
# time. The tensor axis has to win by more, since its collectives cannot hide behind computation.
_LEAST_GAIN = {"tensor": 0.05, "context": 0.01, "fsdp": 0.01}
_LEAST_GAIN_SECONDS = 1e-3


def fastest_mesh(config: Training, devices: int, chip: Chip) -> MeshConfig | None:
    """Keeps the sizes that `config.mesh` fixes. `config` has its global batch size written out.

    It is None if arithmetic cannot tell what the task costs, or if no mesh surely fits.
    """
    if config.row_work(config.memory_settings, 1, chip) is None:
        return None
    rows = (config.train.global_batch_size or 1) // config.train.microbatches

    def those_that_fit(microbatch_size: int) -> dict[MeshConfig, float]:
        workload = dataclasses.replace(config.workload(), microbatch_size=microbatch_size)
        seconds = {}
        for mesh in even_meshes(config.mesh, devices, config.tpu.num_slices, workload):
            setting = setting_of(config, mesh)
            if rows % setting.batch_shards == 0:
                estimate = guess(config, setting, chip)
                if estimate.peak_bytes * (1 + ROUGH_ERROR) <= chip.hbm_bytes_per_device:
                    seconds[mesh] = estimate.seconds
        return seconds

    # If whole rows do not fit, consider splitting them as if there were only one.
    seconds = those_that_fit(rows) or those_that_fit(1)
    if not seconds:
        return None
    for axis, gain in _LEAST_GAIN.items():
        good_enough = min(seconds.values()) * (1 + gain) + _LEAST_GAIN_SECONDS
        size = min(getattr(mesh, axis) for mesh in seconds if seconds[mesh] <= good_enough)
        seconds = {mesh: time for mesh, time in seconds.items() if getattr(mesh, axis) == size}
    return min(seconds, key=seconds.__getitem__)
