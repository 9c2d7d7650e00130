"""`model.encoder_spec` and `model.decoder_spec`."""

import json
import pathlib

import jax
import numpy as np
import pytest
from flax import nnx

from tests.models import own_specs
from tests.models.t5.tiny_checkpoints import make_tensors, write_checkpoint
from tpuframe import load_pretrained
from tpuframe.cli import main
from tpuframe.errors import UserError
from tpuframe.models.custom_specs import check_exportable
from tpuframe.models.loading import open_pretrained
from tpuframe.models.registry import family_of
from tpuframe.models.warm_start import read_matching
from tpuframe.parallel.mesh import one_device_mesh
from tpuframe.run import load_config
from tpuframe.tasks.text.task import TextTask
from tpuframe.training.weights import ModelLayout

MODULE = own_specs.__name__
PAIRS = {"a": "xy", "b": "z"}


def architecture(*words):
    return load_config("quickstart", words).model.architecture()


@pytest.mark.exhaustive
def test_a_run_trains_resumes_plans_evaluates_and_generates(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    lines = (json.dumps({"input": x, "target": y}) + "\n" for x, y in PAIRS.items())
    pathlib.Path("pairs.jsonl").write_text("".join(lines))
    words = f"""finetune run_dir=run model.preset=tiny model.d_model=16 model.d_ff=16
        model.num_heads=2 model.num_decoder_layers=1 model.encoder_spec={MODULE}:gated
        model.decoder_spec={MODULE}:rotary data.train=pairs.jsonl data.input_length=8
        data.target_length=8 optimizer.learning_rate=0.02 tpu.batch_size_per_core=2
        tpu.memory_optimization=memory train.log_every=10""".split()
    here = ["tpu.simulate=true", "tpu.num_cores=2", "tpu.xla_optimization_level=none"]
    assert main(["train", *words, *here, "train.steps=10"]) == 0
    assert main(["train", *words, *here, "train.steps=80"]) == 0
    assert "step 10" in capsys.readouterr().err
    logged = [json.loads(x) for x in pathlib.Path("run/metrics.jsonl").read_text().splitlines()]
    penalties = [x["auxiliary_loss"] for x in logged if "auxiliary_loss" in x]
    assert penalties[0] > 1 and penalties[-1] < 0.1
    for layer in load_pretrained("run").encoder.layers:
        assert np.any(layer.mlp.norm.mean[...]) and layer.mlp.drop.rngs.count[...] == 80

    assert main(["eval", "run", "pairs.jsonl", "--metrics", "exact_match", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["exact_match"] == 100
    assert main(["plan", *words, "tpu.tpu_version=v5e", "tpu.num_cores=8"]) == 0
    assert main(["export", "run", "out"]) == 2
    assert "encoder_spec changes encoder.layers.0.mlp" in capsys.readouterr().err
    assert not pathlib.Path("out").exists()


def test_a_launch_learns_of_the_module():
    config = load_config("quickstart", ["model.decoder_spec=my.specs:make"])
    assert list(config.named_modules()) == [("model.decoder_spec", "my.specs")]


def test_only_a_spec_that_transformers_computes_is_exported():
    config = architecture(f"model.decoder_spec={MODULE}:flash")
    check_exportable(family_of(config), config)
    config = architecture(f"model.decoder_spec={MODULE}:rotary")
    with pytest.raises(UserError, match=r"decoder.layers.0.self_attention.core_attention and 1"):
        check_exportable(family_of(config), config)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("specs.py", "expected package.module:function"),
        ("absent_module:make", "no module 'absent_module'"),
        (f"{MODULE}:needs_more", "may take any of spec, config and num_layers"),
        (f"{MODULE}:forgets_to_return", "returned nothing"),
        ("tpuframe.models.t5.specs:encoder_model_with_local_spec", "has no cross attention"),
    ],
)
def test_a_bad_spec_is_named(path, message):
    with pytest.raises(UserError, match=f"decoder_spec.*{message}"):
        nnx.eval_shape(
            lambda: TextTask(architecture(f"model.decoder_spec={path}")).build(nnx.Rngs(0))
        )


def test_pretrained_weights_fill_what_a_spec_keeps(tmp_path, caplog):
    write_checkpoint(tmp_path, make_tensors())
    source = open_pretrained(str(tmp_path))
    config = source.config.from_mapping(
        source.config.to_mapping() | {"encoder_spec": f"{MODULE}:gated"}
    )
    targets = ModelLayout(TextTask(config).build, one_device_mesh(jax.devices()[0])).shapes
    weights = read_matching(source, config, targets, trains_the_rest=True)
    assert {name.split(".")[4] for name in targets.keys() - weights.keys()} == {
        "level",
        "norm",
        "drop",
        "penalty",
    }
    assert "encoder.layers.0.mlp.linear_fc2.kernel" in weights and "new: encoder." in caplog.text
    with pytest.raises(UserError, match="would stay random"):
        read_matching(source, config, targets, trains_the_rest=False)
