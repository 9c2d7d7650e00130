"""The TPU counts of shallow train steps on a v5e-8, held to test_training.json."""

import pytest

from tests.counts.support import check_counts
from tests.lowering.support import lower_step
from tests.lowering.test_embedding import sparse_step
from tpuframe.parallel.chips import CHIPS
from tpuframe.plan.absent import absent_devices
from tpuframe.plan.counts import count
from tpuframe.run import load_config
from tpuframe.run.lowering import describe_step

DEVICES = absent_devices(CHIPS["v5e"], 8)
# Few heads, because the kernels unroll them and are slow to lower.
NARROW = """model.d_model=256 model.d_ff=512 model.d_kv=64 model.num_heads=2
    tpu.mixed_precision=true mesh.tensor=1"""


def depth(layers):
    return f"model.num_encoder_layers={layers} model.num_decoder_layers={layers}"


def test_pretraining():
    settings = f"""{NARROW} {depth(1)} model.vocab_size=32128 data.input_length=512
        train.global_batch_size=128 tpu.memory_optimization=speed mesh.data=8 mesh.fsdp=1"""
    check_counts(__file__, "pretraining", count(lower_step("v5e", settings).lowered))


def test_a_scanned_model_with_a_large_vocabulary():
    settings = f"""model.preset=t5gemma-2b-2b {NARROW} {depth(4)} model.num_kv_heads=1
        data.objective=seq2seq data.input_length=256 data.target_length=256
        train.global_batch_size=32 tpu.memory_optimization=memory mesh.data=2 mesh.fsdp=4"""
    check_counts(__file__, "scanned, large vocabulary", count(lower_step("v5e", settings).lowered))


def test_float32_gradients_gather_no_more_weights_than_compressed_ones():
    settings = f"""{NARROW} {depth(1)} model.spec=local tpu.memory_optimization=memory
        mesh.data=1 mesh.fsdp=8 tpu.gradient_compression="""
    plain, compressed = (count(lower_step("v5e", settings + x).lowered) for x in ("false", "true"))
    gathered = plain.collective_bytes_by_kind["all-gather"]
    assert gathered == compressed.collective_bytes_by_kind["all-gather"]


def test_repacked_fine_tuning_with_dropout():
    settings = f"""model.preset=tiny {NARROW} {depth(2)} model.dropout_rate=0.1
        tpu.tpu_version=v5e tpu.memory_optimization=speed mesh.data=8 mesh.fsdp=1"""
    config, mesh, _ = load_config("finetune", settings.split()).placed_on(DEVICES)
    _, program, padded = describe_step(config, mesh)
    batch = {key: x.update(shape=(24, 128)) for key, x in padded.items()}
    batch["example_ids"] = padded["input_ids"].update(shape=(24, 24))
    counts = count(program.lower(batch))
    check_counts(__file__, "repacked fine-tuning", counts)
    assert counts.gathers <= 4 and counts.cumulative_scans == 0


@pytest.mark.parametrize(("exchange", "ids_a_bag"), [("routed", 1), ("gathered", 40)])
def test_the_embedding_exchange(exchange, ids_a_bag):
    check_counts(__file__, f"embedding exchange, {exchange}", count(sparse_step(ids_a_bag)))
