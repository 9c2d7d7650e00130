"""One token of shallow greedy and beam decoding, counted for a v5e-8."""

import functools

import pytest

from tests.counts.support import check_counts
from tpuframe.generation.lowering import lower_decode
from tpuframe.parallel.chips import CHIPS
from tpuframe.plan.absent import absent_devices
from tpuframe.plan.counts import count
from tpuframe.run import load_config

SLICE = ["tpu.tpu_version=v5e", "tpu.pod_topology=2x4", "train.global_batch_size=64"]
ONE_LAYER = ["model.num_encoder_layers=1", "model.num_decoder_layers=1"]
PROGRAMS = {
    "greedy, weights stored over fsdp": ["mesh.fsdp=8"],
    "greedy, XXL's width over tensor": ["model.preset=t5-1.1-xxl", "mesh.tensor=8"],
    "4 beams": ["mesh.fsdp=8", "generate.beams=4"],
}


def decode_inputs(overrides, name="t5_1_1_base"):
    config = load_config(name, [*SLICE, *overrides])
    return config.decode_inputs(absent_devices(CHIPS["v5e"], 8))


@functools.cache
def one_token(program):
    lowered = lower_decode(decode_inputs([*ONE_LAYER, *PROGRAMS[program]])).lowered
    return count(lowered).loop_body()


@pytest.mark.parametrize(
    "program", [pytest.param(x, marks=pytest.mark.slow if "XXL" in x else ()) for x in PROGRAMS]
)
def test_a_token_costs_no_more_than_is_recorded(program):
    counts = one_token(program)
    check_counts(__file__, program, counts)
    assert counts.scatters == 0
    assert (counts.sorts > 0) == ("beams" in program)


def test_whole_weights_leave_only_the_decision_to_go_on_to_exchange():
    assert 0 < one_token("greedy, weights stored over fsdp").collective_bytes < 100


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tensor"), [("t5_1_1_xl", 1), ("t5_1_1_xxl", 8)])
def test_auto_keeps_xl_whole_and_splits_xxl(name, tensor):
    table = decode_inputs([], name).model.embedding.table.get_value()
    assert dict(table.sharding.mesh.shape) == {"data": 8 // tensor, "fsdp": 1, "tensor": tensor}
