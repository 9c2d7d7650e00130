"""`tpuframe train` from end to end, on a very small T5."""

import json
import math
import pathlib

import numpy as np
import pytest
import yaml
from flax import nnx

from tpuframe.cli import main
from tpuframe.run import load_config
from tpuframe.run.train import train
from tpuframe.training.weights import named_leaves

SMALL = """model.num_encoder_layers=1 model.num_decoder_layers=1 data.input_length=32 data.eval=null
    train.global_batch_size=16 train.log_every=1 tpu.simulate=true tpu.num_cores=1
    tpu.xla_optimization_level=none optimizer.warmup_steps=2 optimizer.learning_rate=0.02"""


def settings(run_dir, overrides=""):
    return ["quickstart", *SMALL.split(), f"run_dir={run_dir}", *overrides.split()]


def run(run_dir, overrides=""):
    name, *words = settings(run_dir, overrides)
    return train(load_config(name, words))


def logged(run_dir, name="loss"):
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines if name in line]


def test_stopping_and_resuming_with_dropout_is_bit_for_bit(tmp_path, capsys):
    corpus = tmp_path / "corpus.txt"  # Small enough that the run crosses epochs.
    corpus.write_text("\n".join(f"line {n} of <pad> a very small corpus" * 2 for n in range(12)))
    common = f"data.train={corpus} model.dropout_rate=0.2 optimizer.schedule=cosine"
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    unbroken = run(whole, f"{common} train.steps=6")
    run(tmp_path / "first", f"{common} train.steps=3 optimizer.decay_steps=6")
    (tmp_path / "first").rename(parts)
    with open(parts / "metrics.jsonl", "a") as log:  # As if it had died after saving.
        log.write('{"step": 4, "loss": 0}\n{"step": 5, "lo')
    resumed = run(parts, f"{common} train.steps=6")

    for name in ("step", "loss", "grad_norm", "learning_rate"):
        assert logged(parts, name) == logged(whole, name)
    assert logged(parts, "step") == [1, 2, 3, 4, 5, 6]
    assert math.log(384) < logged(whole)[0] < math.log(384) + 1
    ours, theirs = (named_leaves(nnx.state(trainer.model)) for trainer in (resumed, unbroken))
    assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)
    assert yaml.safe_load((parts / "config.yaml").read_text())["model"]["d_model"] == 64
    assert list((parts / "tensorboard").glob("events.*")) and list((parts / "tokenizer").iterdir())

    before = {path: path.read_bytes() for path in parts.glob("*.*") if path.name != ".claim"}
    corpus.write_text("another corpus")
    assert main(["train", *settings(parts, f"{common} model.d_ff=128 train.steps=9")]) == 2
    message = capsys.readouterr().err
    assert "model.d_ff was 256, and is now 128" in message and "data.train" in message
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.fixture(scope="module")
def one_device_losses(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("one_device")
    run(run_dir, "train.steps=10")
    return logged(run_dir)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "model.spec=flash tpu.num_cores=8 mesh.data=2 mesh.fsdp=2 mesh.tensor=2",
        pytest.param(
            "tpu.num_cores=8 mesh.data=8 train.microbatches=2", marks=pytest.mark.exhaustive
        ),
        "tpu.num_cores=8 mesh.fsdp=8 tpu.memory_optimization=memory",
        pytest.param(
            "model.spec=fused_softmax tpu.num_cores=8 mesh.tensor=8", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_no_spec_mesh_or_memory_setting_changes_the_losses(tmp_path, one_device_losses, overrides):
    run(tmp_path, f"train.steps=10 {overrides}")
    np.testing.assert_allclose(logged(tmp_path), one_device_losses, atol=1e-4, rtol=0)
    assert one_device_losses[-1] < one_device_losses[0] - 1


@pytest.mark.slow
def test_z_loss_and_smoothing_change_the_updates_but_not_the_logged_loss(
    tmp_path, one_device_losses
):
    run(tmp_path, "train.steps=2 loss.z_loss=0.1 loss.label_smoothing=0.2")
    first, second = logged(tmp_path)
    assert first == pytest.approx(one_device_losses[0], abs=1e-5)
    assert second != pytest.approx(one_device_losses[1], abs=1e-3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.train=missing.txt", "missing.txt"),
        ("data.train=null", "data.train: is not set"),
        ("model.vocab_size=300", "model.vocab_size: is 300, but the tokenizer has 384"),
        ("tpu.tpu_version=v5e tpu.simulate=false", "tpu.simulate=true"),
    ],
)
def test_a_run_that_cannot_start_says_why_and_leaves_nothing(tmp_path, capsys, overrides, message):
    assert main(["train", *settings(tmp_path / "run", overrides)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_users_own_config_yaml_is_never_overwritten(tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("# mine")
    assert main(["train", *settings(tmp_path)]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert (tmp_path / "config.yaml").read_text() == "# mine"


def test_the_example_task_learns_and_resumes_on_another_mesh(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(pathlib.Path(__file__).parents[2])
    command = ["train", "examples/spiral.yaml", f"run_dir={tmp_path}", "tpu.simulate=true"]
    assert main([*command, "train.steps=50", "tpu.num_cores=2", "mesh.fsdp=2"]) == 0
    assert main([*command, "tpu.num_cores=1"]) == 0
    assert "resuming from the checkpoint of step 50" in capsys.readouterr().err
    assert logged(tmp_path, "eval_accuracy")[-1] > 0.95
    assert main([*command, "task=examples.spiral:make_jb"]) == 2
    assert "Did you mean 'make_job'" in capsys.readouterr().err


@pytest.mark.slow
def test_the_quick_start_halves_its_loss(tmp_path):
    one_core = ["tpu.simulate=true", "tpu.num_cores=1", "train.steps=100"]
    assert main(["train", "quickstart", f"run_dir={tmp_path}", *one_core]) == 0
    assert logged(tmp_path, "eval_loss")[-1] < logged(tmp_path)[0] / 2
