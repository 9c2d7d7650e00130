"""examples/ranking.py, an objective from outside the package, through the command line."""

import json
import pathlib
import shutil
import sys

import jax
import numpy as np
import pytest

from tests.data.support import BYTES, write_lines
from tests.pretrained.support import tpuframe
from tpuframe import load_pretrained
from tpuframe.run import load_config

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples/ranking.py"
RECORDS = [
    {"input": f"count {n}" + "!" * (n % 3), "better": "y" * (1 + n % 4), "worse": "n" * (1 + n % 5)}
    for n in range(16)
]
QUICK = ["tpu.xla_optimization_level=none", "tpu.simulate=true", "tpu.mixed_precision=false"]
SETTINGS = """quickstart data.objective=ranking:Ranking data.train=data.jsonl data.eval=data.jsonl
    model.num_encoder_layers=1 model.num_decoder_layers=1 model.dropout_rate=0 data.input_length=24
    data.target_length=16 train.global_batch_size=8 train.log_every=1 optimizer.warmup_steps=0
    optimizer.learning_rate=0.01 eval.samples=0""".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def _in_a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    shutil.copy(EXAMPLE, tmp_path)
    write_lines(tmp_path / "data.jsonl", map(json.dumps, RECORDS))
    yield
    sys.modules.pop("ranking", None)


def train(run_dir, steps, devices):
    words = [f"run_dir={run_dir}", f"train.steps={steps}", f"tpu.num_cores={devices}"]
    tpuframe("train", *SETTINGS, *QUICK, *words)
    lines = map(json.loads, pathlib.Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return {(line["step"], key): value for line in lines for key, value in line.items()}


def loss_by_definition(model):
    """In float64, with one example a row."""

    def rows(key, width):
        ids = [[*BYTES.encode(record[key]), 1] for record in RECORDS]
        return np.array([x + [0] * (width - len(x)) for x in ids])

    def log_probs(key):
        targets = rows(key, 8)
        shifted = np.pad(targets, [(0, 0), (1, 0)])[:, :-1]
        logits = np.float64(forward(model, rows("input", 16), shifted))
        normalised = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        return (np.take_along_axis(normalised, targets[..., None], -1)[..., 0] * (targets > 0)).sum(
            1
        )

    forward = jax.jit(lambda model, inputs, shifted: model(inputs, shifted))
    better, worse = log_probs("better"), log_probs("worse")
    return np.mean(np.maximum(0, 1 - (better - worse)) - 0.1 * better)


@pytest.mark.slow
def test_it_trains_resumes_evaluates_and_exports_on_one_device_and_on_eight(tmp_path):
    unbroken = train("one", 4, devices=1)
    train("eight", 2, devices=8)
    resumed = train("eight", 4, devices=8)
    for key in [(1, "loss"), (4, "loss"), (4, "accuracy"), (4, "eval_loss")]:
        assert resumed[key] == pytest.approx(unbroken[key], rel=1e-3), key
    assert unbroken[4, "loss"] < unbroken[1, "loss"] and unbroken[4, "eval_accuracy"] == 1

    for run, devices in [("one", 1), ("eight", 8)]:
        words = [
            "--json",
            "--metrics=chrf",
            f"tpu.num_cores={devices}",
            "generate.max_new_tokens=8",
        ]
        found = json.loads(tpuframe("eval", run, "data.jsonl", *words, *QUICK)[0])
        assert found["loss"] == pytest.approx(unbroken[4, "eval_loss"], rel=1e-3)
        assert (found["accuracy"], found["examples"]) == (1, 16) and found["chrf"] > 0

    # Only training and evaluation need the objective's file.
    (tmp_path / "ranking.py").unlink()
    del sys.modules["ranking"]
    for run in ("one", "eight"):
        tpuframe("export", run, f"{run}.export")
        expected = loss_by_definition(load_pretrained(f"{run}.export"))
        assert unbroken[4, "eval_loss"] == pytest.approx(expected, rel=1e-3)
    words = ["--text", "count 3", "generate.max_new_tokens=8", "tpu.num_cores=1"]
    assert tpuframe("generate", "one", *words, *QUICK)[0].startswith("y")


def test_a_launch_ships_its_module():
    config = load_config(SETTINGS[0], SETTINGS[1:])
    assert ("data.objective", "ranking") in config.named_modules()


@pytest.mark.slow
def test_it_is_planned():
    words = ["--json", "tpu.tpu_version=v5e", "tpu.pod_topology=2x2", "model.spec=local"]
    plan = json.loads(tpuframe("plan", *SETTINGS, *words)[0])
    assert plan["fits"] and plan["collective_bytes"] > 0
