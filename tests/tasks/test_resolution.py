import jax
import pytest

from tpuframe.errors import ConfigError, UserError
from tpuframe.run import load_config
from tpuframe.tasks.resolution import Hardware, Reading, resolve


def test_each_level_opens_only_what_it_says(tmp_path):
    absent = tmp_path / "absent"
    tuned = load_config("finetune", [f"model.pretrained={absent}", "data.train=pairs.jsonl"])
    assert not resolve(tuned, Reading.NOTHING).model.has_architecture
    with pytest.raises(ConfigError, match=r"model\.pretrained"):
        resolve(tuned, Reading.MODEL)

    new = load_config("quickstart", [f"data.tokenizer={absent}.model", f"run_dir={tmp_path}"])
    assert resolve(new, Reading.MODEL).model.d_model == new.model.architecture().d_model
    with pytest.raises(UserError, match="absent"):
        resolve(new, Reading.EVERYTHING)


def test_a_named_slice_sets_the_batch_and_the_mesh_once_and_for_all():
    words = "tpu.tpu_version=v5e tpu.pod_topology=2x4 tpu.batch_size_per_core=4"
    config = load_config("t5_1_1_base", [*words.split(), "train.global_batch_size=null"])
    hardware = Hardware.named_by(config.tpu)
    assert resolve(config, Reading.NOTHING).mesh == config.mesh
    placed = resolve(config, Reading.NOTHING, hardware)
    assert placed.train.global_batch_size == 32
    assert placed.mesh.data * placed.mesh.fsdp * placed.mesh.tensor == 8
    assert resolve(placed, Reading.MODEL, hardware) == placed
    assert config.placed_on(jax.devices())[0] == placed
