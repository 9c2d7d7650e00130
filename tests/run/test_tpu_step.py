"""Whole train steps through the real TPU compiler."""

import re

import pytest

from tpuframe.parallel.chips import CHIPS
from tpuframe.parallel.offline import offline_devices
from tpuframe.run import load_config, lower_train_step

pytestmark = pytest.mark.tpu_compiler

SMALL = """model.num_encoder_layers=1 model.num_decoder_layers=1 model.d_model=128 model.d_kv=64
    model.num_heads=2 model.d_ff=128 tpu.batch_size_per_core=1 tpu.mixed_precision=true
    optimizer.name=adamw tpu.tpu_version=v5e tpu.enable_pod_coordination=true"""


def lower(overrides=""):
    config = load_config("quickstart", [*SMALL.split(), *overrides.split()])
    return lower_train_step(config, offline_devices(config.tpu))


def reduced_matrix_types(hlo):
    """The element types of the weight-sized arrays that devices sum."""
    results = re.findall(r"= (.*?) (?:all-reduce|reduce-scatter)(?:-start)?\(", hlo)
    return {
        kind for result in results for kind in re.findall(r"(\w+)\[[\d,]*\d\d,\d{3,}\]", result)
    }


def test_a_sharded_flash_step_compiles_for_v5e_with_its_kernels():
    mesh = "tpu.pod_topology=2x4 mesh.fsdp=2 mesh.tensor=2"
    hlo = lower(f"{mesh} model.spec=flash model.dropout_rate=0.1").lowered.compile().as_text()
    for kernel in ("flash_forward", "flash_backward"):
        assert len(re.findall(rf'custom_call_target="tpu_custom_call".*{kernel}/', hlo)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("version", [name for name in CHIPS if name != "v5e"])
def test_auto_compiles_for_every_generation(version):
    step = lower(f"tpu.tpu_version={version}")
    has_kernels = "tpu_custom_call" in step.lowered.compile().as_text()
    assert has_kernels == (step.attention == "flash") == (version not in ("v2", "v3"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "devices", "reduced_in"),
    [
        ("tpu.pod_topology=16x16", 256, "f32"),
        ("tpu.pod_topology=2x2 tpu.num_slices=2 tpu.gradient_compression=true", 8, "bf16"),
        ("tpu.pod_topology=2x2 tpu.gradient_compression=true tpu.mixed_precision=false", 4, "bf16"),
    ],
)
def test_pods_compile_and_compression_sets_the_type_of_the_sums(overrides, devices, reduced_in):
    step = lower(overrides)
    assert step.mesh.size == devices
    assert reduced_matrix_types(step.lowered.compile().as_text()) == {reduced_in}


def test_full_precision_reaches_every_matmul():
    def matmuls(mixed):
        text = lower(f"model.spec=local tpu.mixed_precision={mixed}").lowered.as_text()
        return [line for line in text.splitlines() if "dot_general" in line]

    assert all("HIGHEST" in line and "bf16" not in line for line in matmuls("false"))
    assert all("HIGHEST" not in line and "bf16" in line for line in matmuls("true"))


def test_memory_settings_change_the_program():
    def traits(overrides):
        step = lower(f"model.spec=local model.num_encoder_layers=2 {overrides}")
        text, table = step.lowered.as_text(), step.state["model"]["embedding.table"]
        is_split = not table.sharding.is_fully_replicated
        return "optimization_barrier" in text, text.count("stablehlo.while"), is_split

    # A scan over the encoder's layers or the loss's chunks is a loop forward and one backward.
    assert traits("tpu.memory_optimization=speed") == (False, 0, True)
    assert traits("tpu.memory_optimization=balanced") == (True, 0, True)
    assert traits("tpu.memory_optimization=memory") == (True, 4, True)
    custom = "memory.remat=none memory.loss_chunks=2 memory.shard_optimizer_state=false"
    assert traits(f"tpu.memory_optimization=custom {custom}") == (False, 2, False)
