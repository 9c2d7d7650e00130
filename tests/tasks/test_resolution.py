import pathlib

import jax
import pytest

from tpuframe.doctor.config_checks import check_fit
from tpuframe.errors import ConfigError, UserError
from tpuframe.parallel.chips import CHIPS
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


def test_a_vocabulary_that_added_tokens_have_grown_is_not_read_again(tmp_path):
    source = pathlib.Path(__file__).parents[1] / "formats/v1/run"
    added = ",".join(f"word{number}" for number in range(10))
    words = [f"model.pretrained={source}", f"data.added_tokens=[{added}]", f"run_dir={tmp_path}"]
    config = load_config("finetune", [*words, "data.train=pairs.jsonl"])
    grown = resolve(config, Reading.EVERYTHING, Hardware(1, CHIPS["v5e"]))
    assert grown.model.vocab_size > resolve(config, Reading.MODEL).model.vocab_size
    assert "roughly" in check_fit(grown, 1, CHIPS["v5e"])
