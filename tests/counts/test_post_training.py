"""The TPU counts of shallow distillation, DPO and GRPO steps on a v5e-8."""

import pytest

from tests.counts.support import check_counts
from tests.counts.test_training import DEVICES, NARROW, depth
from tpuframe.models.family import Pretrained
from tpuframe.models.t5.config import T5Config
from tpuframe.plan.counts import count
from tpuframe.pretrained.input_format import InputFormat
from tpuframe.run import load_config
from tpuframe.run.lowering import describe_step
from tpuframe.tasks.text import frozen, inheritance

pytestmark = pytest.mark.slow

VOCABULARY, ROWS, LENGTH = 262_144, 64, 128
SETTINGS = f"""model.preset=tiny {NARROW} {depth(1)} model.vocab_size={VOCABULARY} model.spec=local
    tpu.tpu_version=v5e tpu.memory_optimization=speed mesh.data=2 mesh.fsdp=4
    train.global_batch_size={ROWS} data.input_length={LENGTH} data.target_length={LENGTH}"""


def program_of(method, settings=""):
    config, mesh, _ = load_config(method, f"{SETTINGS} {settings}".split()).placed_on(DEVICES)
    return describe_step(config, mesh)[1:]


def test_distillation_holds_no_whole_logits(monkeypatch):
    layers = {"num_encoder_layers": 1, "num_decoder_layers": 1}
    teacher = T5Config.preset("tiny", vocab_size=VOCABULARY, **layers)
    monkeypatch.setattr(frozen, "open_pretrained", lambda name: Pretrained(teacher, dict))
    monkeypatch.setattr(inheritance, "read_input_format", lambda name: InputFormat())
    program, batch = program_of("distill", "distill.teacher=teacher")
    counts = count(program.lower(batch))
    check_counts(__file__, "distillation", counts)
    assert counts.largest_arrays(1)[0].bytes <= 4 * ROWS // 8 * LENGTH * VOCABULARY / 2


def test_an_input_is_encoded_once_for_two_outputs_or_for_eight():
    encoder_flops = {}
    for method in ("dpo", "grpo"):
        program, batch = program_of(method)
        counts = count(program.lower(batch))
        check_counts(__file__, method, counts)
        own = [op for op in counts.operations if "encoder" in op.instruction.op_name]
        encoder_flops[method] = sum(op.runs * op.flops for op in own)
    assert encoder_flops["dpo"] == encoder_flops["grpo"] > 0


def test_no_weight_is_gathered_for_a_sampled_token():
    program, batch = program_of("grpo")
    counts = count(program.lower_sampling(batch))
    check_counts(__file__, "sampling, one token", token := counts.loop_body())
    check_counts(__file__, "sampling, before the first token", counts.outside_loop())
    assert token.flops and token.scatters == 0
    assert token.collective_bytes < 100  # Only the decision to go on.
