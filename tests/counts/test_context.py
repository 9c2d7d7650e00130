"""Steps whose rows are split over devices, counted for v5e slices."""

import functools

import pytest

from tests.counts.support import check_counts
from tpuframe.generation.lowering import lower_decode
from tpuframe.parallel.chips import CHIPS
from tpuframe.plan.absent import absent_devices
from tpuframe.plan.counts import count
from tpuframe.plan.roofline import roofline
from tpuframe.run import load_config, lower_train_step
from tpuframe.tasks.arithmetic import ring_bytes, setting_of

pytestmark = pytest.mark.slow

CHIP, SHARD = CHIPS["v5e"], 8192
HALO = 512  # The neighbours' keys, padded to a whole tile.
NARROW = """model.d_model=256 model.d_ff=512 model.d_kv=64 model.num_heads=1 model.vocab_size=512
    model.num_encoder_layers=1 model.num_decoder_layers=1 model.dropout_rate=0.1
    data.objective=seq2seq train.global_batch_size=1 tpu.tpu_version=v5e"""
GEMMA = """model.preset=t5gemma-2-270m-270m model.eoi_token_id=2 data.target_length=512"""


def config_for(devices, overrides):
    words = f"{NARROW} data.input_length={devices * SHARD} {overrides}"
    return load_config("t5_1_1_base", words.split()), absent_devices(CHIP, devices)


@functools.cache
def counted(devices, overrides=""):
    """With targets half as long as the inputs, all three attentions go round the ring."""
    targets = f"data.target_length={devices * SHARD // 2}"
    step = lower_train_step(*config_for(devices, f"{targets} {overrides}"))
    return step, count(step.lowered)


def results(counts):
    return (x for op in counts.operations for x in op.instruction.results)


def longest_side(counts):
    return max(max(x.shape, default=0) for x in results(counts))


def test_no_array_holds_a_whole_row():
    _, counts = counted(8)
    check_counts(__file__, "three rings", counts)
    assert longest_side(counts) <= SHARD + HALO
    assert counts.largest_arrays(1)[0].bytes <= 4 * 512 * SHARD


def test_beside_a_tensor_axis_no_array_holds_a_whole_row_either():
    words = "mesh.context=4 mesh.tensor=2 model.num_heads=2 tpu.memory_optimization=memory"
    _, counts = counted(8, f"{words} data.target_length=128 model.num_encoder_layers=2")
    assert longest_side(counts) <= 2 * SHARD + HALO
    # What remat keeps of each layer is split over both axes.
    assert any(x.shape == (2, 1, SHARD, 256) for x in results(counts))


def test_the_program_does_not_grow_with_the_ring():
    (_, small), (_, large) = counted(8), counted(64)
    assert len(large.operations) == pytest.approx(len(small.operations), rel=0.02)
    assert large.largest_arrays(1) == small.largest_arrays(1)


def test_arithmetic_knows_the_rings_traffic_and_attention_outlasts_it():
    step, counts = counted(64)
    setting = setting_of(step.config)
    expected = ring_bytes(step.config, setting, step.config.row_work(setting.memory, 1, CHIP))
    assert counts.collective_bytes_by_kind["collective-permute"] == pytest.approx(expected, rel=0.1)
    estimate = roofline(counts, CHIP)
    assert 0 < estimate.ring_seconds < estimate.compute_seconds


@pytest.mark.exhaustive
def test_a_window_and_short_targets_need_no_ring():
    _, counts = counted(8, f"{GEMMA} model.layer_types=[sliding]")
    assert longest_side(counts) <= SHARD + HALO
    halo_bytes = 511 * 64 * 2
    assert counts.collective_bytes_by_kind["collective-permute"] < 20 * halo_bytes


def test_decoding_leaves_the_inputs_keys_on_their_devices():
    config, devices = config_for(8, "generate.beams=2")
    decode = lower_decode(config.decode_inputs(devices))
    assert decode.mesh.shape["context"] == 8
    counts = count(decode.lowered).loop_body()
    assert counts.largest_arrays(1)[0].bytes <= 2 * 64 * SHARD
    assert counts.collective_bytes < 10_000
