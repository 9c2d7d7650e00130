"""The collective bytes by which `mesh: auto` ranks meshes, against those counted for a TPU."""

import pytest

from tests.lowering.support import lower_step
from tpuframe.parallel.chips import CHIPS
from tpuframe.plan.counts import count
from tpuframe.tasks.arithmetic import collective_bytes, setting_of

pytestmark = pytest.mark.slow

MODEL = """
    model.preset=t5-1.1-large model.num_encoder_layers=2 model.num_decoder_layers=2
    model.vocab_size=512 model.spec=flash model.dropout_rate=0 data.input_length=512
    train.global_batch_size=32 tpu.mixed_precision=true tpu.gradient_compression=true
    tpu.memory_optimization=memory
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", ["mesh.data=8", "mesh.fsdp=8", "mesh.data=4 mesh.tensor=2"])
def test_arithmetic_is_within_a_tenth_of_the_count(mesh):
    step = lower_step("v5e", f"{MODEL} {mesh}")
    setting = setting_of(step.config)
    work = step.config.row_work(setting.memory, setting.sizes["tensor"], CHIPS["v5e"])
    in_slice, between_slices = collective_bytes(step.config, setting, work)
    assert in_slice == pytest.approx(count(step.lowered).collective_bytes, rel=0.1)
    assert between_slices == 0
