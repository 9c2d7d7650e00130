"""The programs in examples/ use public names only, and learn on one device and on eight."""

import ast
import importlib
import json
import pathlib
import re
import string

import jax
import numpy as np
import pytest
from flax import nnx

from examples import decoder_only, distil, embedder, spiral
from tests.models.t5.tiny_checkpoints import make_tensors, write_checkpoint
from tpuframe import TPUConfig, Trainer, cli, load_pretrained
from tpuframe.data import load_tokenizer

ROOT = pathlib.Path(__file__).parents[1]
PROGRAMS = sorted(ROOT.glob("examples/*.py"))


@pytest.fixture(autouse=True)
def _quick_compiles():
    """Compiling is most of the time, also outside the trainer."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(params=[1, 8])
def tpu(request):
    quick = {"mixed_precision": False, "xla_optimization_level": "none"}
    return TPUConfig(simulate=True, num_cores=request.param, **quick)


@pytest.fixture
def pretrained(tmp_path):
    return write_checkpoint(tmp_path / "pretrained", make_tensors())


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def before_and_after(capsys):
    return map(float, re.findall(r"(?:before|after): (\S+)", capsys.readouterr().out))


def weights(module):
    return jax.device_get(nnx.to_pure_dict(nnx.state(module, nnx.Param)))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.name)
def test_public_names_only(program):
    names = []
    for node in ast.walk(ast.parse(program.read_text())):
        if isinstance(node, ast.Import):
            # `import tpuframe` would reach any name through its attributes.
            assert not any(alias.name.startswith("tpuframe") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("tpuframe"):
            names += [(node.module, alias.name) for alias in node.names]
    assert names
    assert [(m, name) for m, name in names if name not in importlib.import_module(m).__all__] == []


@pytest.mark.exhaustive
def test_a_decoder_learns_to_finish_a_line(tpu, tmp_path):
    text = write_lines(tmp_path / "text.txt", ["abcdefgh", "12345"] * 8)
    sizes = "--steps=40 --batch-size=8 --length=8 --width=16 --layers=1 --learning-rate=0.05"
    arguments = [f"--text={text}", "--prompt=abc", "--temperature=0", *sizes.split()]
    arguments.append(f"--run-dir={tmp_path}/run")
    assert decoder_only.main(arguments, tpu) == "abcdefgh"
    if tpu.num_cores == 1:  # With no learning, only the saved model can know the other line.
        assert decoder_only.main([*arguments, "--prompt=123", "--learning-rate=0"], tpu) == "12345"


@pytest.mark.slow
def test_the_spirals_run_classifies_new_points(tmp_path):
    config = str(ROOT / "examples/spiral.yaml")
    assert cli.main(["train", config, f"run_dir={tmp_path}", "task_args.width=32"]) == 0
    angles = 2 + 2 * np.pi * np.arange(3) / 3  # The middle of each arm, at a radius of 1.
    points = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    assert spiral.classify(str(tmp_path), points).tolist() == [0, 1, 2]


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [1, 8])
def test_experts_train_resume_evaluate_and_generate(devices, tmp_path, monkeypatch, capsys):
    trainers, steps = [], Trainer.steps
    monkeypatch.setattr(Trainer, "steps", lambda *a, **k: trainers.append(a[0]) or steps(*a, **k))
    pairs = write_lines(tmp_path / "pairs.csv", ["input,target", "a,yes", "b,no"])
    run = tmp_path / "run"
    machine = f"tpu.simulate=true tpu.num_cores={devices} tpu.xla_optimization_level=none".split()
    machine += ["mesh.data=2", "mesh.fsdp=2", "mesh.tensor=2"] if devices > 1 else []
    settings = """
        model.d_model=16 model.d_ff=16 model.num_heads=2 train.global_batch_size=8
        data.objective=seq2seq data.eval=null data.input_length=8 data.target_length=8
        optimizer.name=adamw optimizer.learning_rate=0.03 optimizer.schedule=constant
        optimizer.warmup_steps=0 train.steps=40
    """
    train = ["train", str(ROOT / "examples/moe.yaml"), f"run_dir={run}", f"data.train={pairs}"]
    train += settings.split() + machine

    def logged():
        return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]

    assert cli.main(train) == 0
    assert logged()[-1]["loss"] < 0.1 < 5 < logged()[0]["loss"]
    # Four layers give 0.01 each if balanced, and 0.02 if all tokens choose the same two experts.
    assert all(0.03 < line["auxiliary_loss"] < 0.08 for line in logged())
    up = trainers[0].model.decoder.layers[1].mlp.up[...]
    assert up.sharding.shard_shape(up.shape)[0] == (2 if devices > 1 else 4)
    if devices > 1:
        return  # The rest takes as long again.

    assert cli.main([*train, "train.steps=50"]) == 0
    assert [line["step"] for line in logged()] == [1, 10, 20, 30, 40, 50]
    capsys.readouterr()
    assert cli.main(["eval", str(run), str(pairs), *machine]) == 0
    assert float(re.search(r"loss\W+([\d.e-]+)", capsys.readouterr().out)[1]) < 0.1
    assert cli.main(["generate", str(run), *machine, "--text=b", "--text=a"]) == 0
    assert capsys.readouterr().out == "no\nyes\n"


@pytest.mark.exhaustive
def test_an_embedder_learns_which_halves_belong_together(tpu, pretrained, tmp_path, capsys):
    # The halves share no token, and the held-out ones have lengths that training never saw.
    pairs = list(zip(string.ascii_lowercase[:8], string.ascii_uppercase, strict=False))
    files = [
        write_lines(tmp_path / f"{name}.txt", [a * n + b * n for a, b in pairs])
        for name, n in [("train", 5), ("eval", 4)]
    ]
    arguments = [f"--model={pretrained}", f"--train={files[0]}", f"--eval={files[1]}"]
    sizes = "--steps=30 --batch-size=8 --length=8 --size=8 --learning-rate=0.01"
    trainer = embedder.main([*arguments, f"--out={tmp_path}/out", *sizes.split()], tpu)
    before, after = before_and_after(capsys)
    assert before < 0.5 and after > 0.8
    assert trainer.mesh.size == tpu.num_cores
    found, source = weights(trainer.model.backbone), weights(load_pretrained(pretrained))
    assert found.keys() == {"embedding", "encoder"}
    # Row 300 is in no batch, so it is as it was loaded.
    (table,), (loaded,) = found["embedding"].values(), source["embedding"].values()
    np.testing.assert_array_equal(table[300], loaded[300])
    assert not np.array_equal(table, loaded)
    if tpu.num_cores == 1:
        ids = np.array([[*load_tokenizer(pretrained).encode("aaaa"), 1]])
        expected = jax.jit(lambda model: model(ids, np.ones_like(ids)))(trainer.model)
        np.testing.assert_allclose(embedder.load(f"{tmp_path}/out")(["aaaa"]), expected, atol=1e-5)


@pytest.mark.exhaustive
def test_a_student_learns_and_its_teacher_stays(tpu, pretrained, tmp_path, capsys):
    text = write_lines(tmp_path / "text.txt", ["abcabcabcabcabcab"] * 8)
    arguments = [f"--teacher={pretrained}", f"--train={text}", f"--eval={text}"]
    sizes = "--steps=20 --batch-size=8 --length=16 --layers=1 --learning-rate=0.01"
    trainer = distil.main([*arguments, f"--out={tmp_path}/out", *sizes.split()], tpu)
    before, after = before_and_after(capsys)
    assert after < before / 2
    assert trainer.mesh.size == tpu.num_cores
    np.testing.assert_equal(weights(trainer.model.teacher), weights(load_pretrained(pretrained)))
    saved = load_pretrained(tmp_path / "out")
    np.testing.assert_equal(weights(saved), weights(trainer.model.student))
