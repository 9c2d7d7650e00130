"""A family that another package registers works through every command."""

import json
import pathlib
import pickle

import pytest

from tpuframe import load_pretrained
from tpuframe.cli import main
from tpuframe.errors import ConfigError
from tpuframe.run import load_config

PAIRS = {"a": "xy", "b": "z"}
TRAIN = [
    *("train", "finetune", "model.preset=toy-small", "model.width=16", "run_dir=run"),
    *("data.train=pairs.jsonl", "data.input_length=8", "data.target_length=8"),
    *("optimizer.learning_rate=0.1", "tpu.batch_size_per_core=1"),
]


@pytest.fixture(autouse=True)
def _installed(tmp_path, monkeypatch):
    package = tmp_path / "toy-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[tpuframe.families]\ntoy = tests.models.toy_family:FAMILY\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    lines = (json.dumps({"input": x, "target": y}) + "\n" for x, y in PAIRS.items())
    pathlib.Path("pairs.jsonl").write_text("".join(lines))


@pytest.mark.slow
def test_it_trains_resumes_evaluates_and_generates(capsys):
    assert main([*TRAIN, "train.steps=20"]) == 0
    assert main([*TRAIN, "train.steps=60"]) == 0
    assert "resuming from the checkpoint of step 20" in capsys.readouterr().err
    assert main(["eval", "run", "pairs.jsonl", "--metrics", "exact_match", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["exact_match"] == 100
    assert main(["generate", "run", "--input", "pairs.jsonl", "--beams", "2"]) == 0
    assert capsys.readouterr().out.split() == list(PAIRS.values())
    assert load_pretrained("run").head.kernel.shape == (16, 384)
    assert main(["export", "run", "out"]) == 2
    assert "no form of a toy model" in capsys.readouterr().err


def test_the_family_decides_which_keys_exist():
    config = load_config("quickstart", ["model.preset=toy-small"]).resolved()
    assert (config.model.family, config.model.width) == ("toy", 8)
    assert pickle.loads(pickle.dumps(config)) == config
    for words, problem in [
        (["model.preset=toy-small", "model.d_ff=8"], "model.d_ff: unknown key"),
        (["model.width=8"], "model.width: unknown key"),
        (["model.preset=toy-smal"], "Did you mean 'toy-small'"),
        (["model.family=toi"], "Did you mean 'toy'"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            load_config("quickstart", words)
