"""What a run needs of its slice at the very least."""

from tpuframe.parallel.mesh_config import shard_count, weight_shards
from tpuframe.tasks.config import RunConfig
from tpuframe.tasks.resolution import Hardware, Reading, resolve


def least_hbm_bytes(config: RunConfig) -> int:
    """A lower bound on what a device of the named slice needs: its state and each layer's input.

    It reads nothing, so it is 0 if the config names no slice or does not hold the model's shape.
    """
    tpu = config.tpu.sized()
    if tpu.chip is None or tpu.devices_per_slice is None:
        return 0
    config = resolve(config, Reading.NOTHING, Hardware.named_by(tpu))
    sizes = config.mesh.sizes()
    work = config.row_work(config.memory_settings, sizes["tensor"], tpu.chip)
    if work is None:
        return 0
    state: float = 4 * config.workload().parameters
    if not work.is_frozen:
        state *= 3 if config.optimizer.name == "adamw" else 1
        state /= sizes["data"] if config.memory_settings.shard_optimizer_state else 1
    rows = (config.train.global_batch_size or 0) / config.train.microbatches
    inputs = rows * work.layer_input_bytes / shard_count(sizes, "batch", "residual_length")
    return int(state / weight_shards(sizes, config.workload()) + inputs)
