"""What a release stored still opens. Each sample was written once, by that release.

A sample's `sample.yaml` is the config that it ran for 2 steps. The losses are those of an unbroken
run of 4 steps by the same release.
"""

import json
import pathlib
import shutil

import chex
import pytest
import safetensors.numpy

from tpuframe.cli import main
from tpuframe.data import load_tokenizer

LOSSES = {
    "v1": [6.980108, 6.051698, 5.643188, 5.104647],  # On a prepared corpus.
    "v1_lora": [5.080173, 5.019867, 4.973845, 4.829412],  # Its pretrained source is gone.
    "v1_recommender": [0.730146, 0.795341, 0.451289, 0.569743],  # Two of three tables are alike.
    "v1_tokenizer": [6.53451, 6.145049, 5.154574, 4.525545],  # Rebuilt from a tokenizer.json.
}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples = pathlib.Path(__file__).parent
    return lambda sample: shutil.copytree(samples / sample, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("sample", "config"),
    [("v1", "run/config.yaml"), *((sample, "sample.yaml") for sample in LOSSES if sample != "v1")],
)
def test_a_run_resumes_as_if_unbroken(sample, config, enter):
    enter(sample)
    stored = pathlib.Path("run/metrics.jsonl").read_text()
    assert main(["train", config, "train.steps=4"]) == 0
    lines = pathlib.Path("run/metrics.jsonl").read_text()
    assert lines.startswith(stored)
    losses = [json.loads(line)["loss"] for line in lines.splitlines()]
    assert losses == pytest.approx(LOSSES[sample], abs=1e-4)


def test_a_lora_run_generates_the_same(enter, capsys):
    enter("v1_lora")
    expected = list(map(json.loads, pathlib.Path("generated.jsonl").read_text().splitlines()))
    texts = [f"--text={line['input']}" for line in expected]
    assert main(["generate", "run", *texts, "--max-new-tokens=6", "--json"]) == 0
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert [{key: line[key] for key in expected[0]} for line in lines] == expected


def test_a_lora_run_exports_the_same(enter):
    enter("v1_lora")
    assert main(["export", "run", "export"]) == 0
    files = "export/model.safetensors", "exported.safetensors"
    chex.assert_trees_all_close(*map(safetensors.numpy.load_file, files), atol=1e-6)


def test_a_saved_tokenizer_gives_the_same_ids(enter):
    enter("v1_tokenizer")
    ids = load_tokenizer("run/tokenizer").encode(" the ﬁsh  ① <extra_id_0> cats 中")
    expected = "6 22 5 12 13 3 10 5 28 5 2 4 2 29 25 27 2 13 11 2 15 3 5 2"
    assert " ".join(map(str, ids)) == expected
