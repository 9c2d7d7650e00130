"""`balanced` spares a small step on one CPU its remat. Any other step gets what was asked for."""

import jax
import pytest

from tpuframe.run import load_config
from tpuframe.run.lowering import describe_step

SMALL = """model.preset=tiny model.num_encoder_layers=1 model.num_decoder_layers=1
    train.global_batch_size=2 data.input_length=64 data.target_length=64"""


@pytest.mark.parametrize(
    ("settings", "devices", "has_remat"),
    [
        ("", 1, False),
        ("", 2, True),
        ("data.input_length=512", 1, True),
        ("tpu.memory_optimization=custom memory.remat=minimal", 1, True),
    ],
)
def test_which_steps_have_remat(settings, devices, has_remat):
    config = load_config("finetune", f"{SMALL} {settings}".split())
    config, mesh, _ = config.placed_on(jax.devices()[:devices])
    _, program, batch = describe_step(config, mesh)
    assert ("rematted_computation" in program.lower(batch).as_text(debug_info=True)) == has_remat
