"""The newer families under the commands."""

import copy
import json
import math
import pathlib
import re

import jax
import numpy as np
import pytest
import safetensors.numpy

from tests.lowering.support import kernels, lower_step
from tests.models.families import seeded
from tests.models.families.test_agreement import GOLDEN
from tpuframe import load_pretrained
from tpuframe.cli import main
from tpuframe.models.config import ModelConfig
from tpuframe.parallel.mesh import one_device_mesh
from tpuframe.tasks.text.task import TextTask
from tpuframe.training.weights import ModelLayout

PAIRS = {"a": "xy", "b": "z"}
COMMON = """finetune run_dir=run data.train=pairs.jsonl data.input_length=8 data.target_length=8
    data.tokenizer=bytes optimizer.learning_rate=0.02 tpu.batch_size_per_core=2 tpu.simulate=true
    tpu.num_cores=1 tpu.xla_optimization_level=none tpu.memory_optimization=speed"""


@pytest.fixture(autouse=True)
def _pairs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = (json.dumps({"input": x, "target": y}) + "\n" for x, y in PAIRS.items())
    pathlib.Path("pairs.jsonl").write_text("".join(lines))


@pytest.mark.exhaustive
def test_a_preset_learns_and_its_export_generates(capsys):
    small = """model.preset=t5gemma-s-s model.vocab_size=384 model.d_model=16 model.d_ff=16
        model.d_kv=4 model.num_heads=2 model.num_encoder_layers=1 model.num_decoder_layers=1
        model.encoder.d_model=8 model.attention_dropout_rate=0.05"""
    assert main(["train", *COMMON.split(), *small.split(), "train.steps=80"]) == 0
    assert main(["export", "run", "out"]) == 0
    capsys.readouterr()
    assert (
        main(["generate", "out", "--input", "pairs.jsonl", "tpu.xla_optimization_level=none"]) == 0
    )
    assert capsys.readouterr().out.split() == list(PAIRS.values())


@pytest.mark.exhaustive
def test_lora_changes_only_its_targets_and_the_vision_weights_come_back(capsys):
    config = copy.deepcopy(GOLDEN["t5gemma2"]["config"])
    config["decoder"]["vocab_size"] = config["encoder"]["text_config"]["vocab_size"] = 384
    shapes = GOLDEN["t5gemma2"]["shapes"] | {"model.encoder.embed_tokens.weight": (384, 16)}
    # As the published models name them.
    shapes = {n.replace("tower.", "tower.vision_model."): x for n, x in shapes.items()}
    before = {name: seeded.weight(name, shape) for name, shape in shapes.items()}
    pathlib.Path("source").mkdir()
    pathlib.Path("source/config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(before, "source/model.safetensors")
    words = ["model.pretrained=source", "lora.rank=2", "lora.targets=[v]", "train.steps=3"]
    assert main(["train", *COMMON.split(), *words]) == 0
    assert "vision weights are unused" in capsys.readouterr().err
    pathlib.Path("source").rename("gone")
    assert main(["export", "run", "out"]) == 0
    after = safetensors.numpy.load_file("out/model.safetensors")
    changed = {name for name, x in before.items() if not np.array_equal(x, after[name])}
    assert changed == {name for name in before if "v_proj" in name and "vision" not in name}

    pathlib.Path("gone").rename("source")
    assert main(["export", "run", "adapter", "--adapter"]) == 0
    settings = json.loads(pathlib.Path("adapter/adapter_config.json").read_text())
    assert "model.encoder.text_model.layers.0.self_attn.v_proj" in settings["target_modules"]
    merged = load_pretrained("adapter").encoder.layers[0].self_attention.linear_v.kernel[...]
    expected = after["model.encoder.layers.0.self_attn.v_proj.weight"]
    np.testing.assert_allclose(merged.T, expected, atol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "preset",
    ["umt5-base", "t5gemma-9b-2b", "t5gemma-2-1b-1b"],
)
def test_a_preset_is_planned(preset, capsys):
    words = f"""t5_1_1_base model.preset={preset} tpu.tpu_version=v5p tpu.num_cores=64
        model.num_encoder_layers=2 model.num_decoder_layers=2""".split()
    assert main(["plan", *words]) == 0
    assert "Fits on v5p" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["t5gemma-2b-2b", "t5gemma-2-270m-270m"])
def test_a_sharded_step_lowers_for_a_tpu(preset):
    words = f"""model.preset={preset} model.num_encoder_layers=1 model.num_decoder_layers=1
        model.sliding_window=256 mesh.data=2 mesh.fsdp=2 mesh.tensor=2 data.input_length=1024
        tpu.mixed_precision=true train.global_batch_size=8"""
    assert kernels(lower_step("v5e", words).lowered)


def test_the_default_loss_holds_at_most_512_mib_of_logits():
    sizes = {"num_encoder_layers": 1, "num_decoder_layers": 1}
    task = TextTask(ModelConfig.from_mapping({"preset": "t5gemma-s-s", **sizes}).architecture())
    layout = ModelLayout(task.build, one_device_mesh(jax.devices()[0]))
    keys = [key for group in task.groups for key in group.dtypes]
    batch = dict.fromkeys(keys, jax.ShapeDtypeStruct((16, 200), np.int32))

    def loss(weights, batch):
        return task.loss(layout.merge(weights), batch, None).total

    program = str(jax.make_jaxpr(jax.grad(loss))(layout.shapes, batch))
    leading = re.findall(r"\[([\d,]+),256000\]", program)
    tokens = max(math.prod(map(int, sizes.split(","))) for sizes in leading)
    assert 256 < tokens <= 2**29 // (4 * 256000)
