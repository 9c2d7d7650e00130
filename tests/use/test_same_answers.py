"""A model gives the same texts from the command, Python, its export and in other libraries."""

import json
import os
import pathlib
import subprocess

import pytest

from tests.pretrained.support import read_json
from tests.use.support import KINDS, MACHINE, RECORDS, tpuframe
from tpuframe import pipeline

PYTHON = os.environ.get("TPUFRAME_TRANSFORMERS_PYTHON")
pytestmark = pytest.mark.slow


def from_the_command(model, run):
    printed, _ = tpuframe("generate", model, "--input", run.parent / "records.jsonl", *MACHINE)
    return printed.splitlines()


@pytest.mark.parametrize("kind", KINDS)
def test_the_command_and_the_pipeline_agree_on_a_run_and_on_its_export(trained, kind):
    run = trained(kind)
    expected = from_the_command(run, run)
    assert len(set(expected)) > 4
    assert from_the_command(run.parent / "export", run) == expected
    for model in (run, run.parent / "export"):
        assert pipeline(model, overrides=MACHINE)(RECORDS) == expected


@pytest.mark.skipif(not PYTHON, reason="set TPUFRAME_TRANSFORMERS_PYTHON to a Python with PyTorch")
def test_transformers_and_ctranslate2_agree_as_the_model_card_shows(trained, tmp_path):
    texts = [record["input"] for record in RECORDS]
    models = {trained(kind).parent / "export": trained(kind) for kind in KINDS}
    inputs = {str(x): RECORDS if run == trained("template") else texts for x, run in models.items()}
    others = {"adapter": ("lora", "--adapter"), "mean": ("prefix", "--checkpoint", "40,60")}
    for name, (kind, *flags) in others.items():
        tpuframe("export", trained(kind), tmp_path / name, *flags)
        models[tmp_path / name], inputs[str(tmp_path / name)] = trained(kind), texts
    (tmp_path / "requests").write_text(json.dumps(inputs))
    script = pathlib.Path(__file__).with_name("peer_side.py")
    command = [PYTHON, script, tmp_path / "requests", tmp_path / "answers"]
    subprocess.run(command, check=True, timeout=900)

    answers = read_json(tmp_path / "answers")
    for folder, run in models.items():
        expected = from_the_command(folder if folder.name == "mean" else run, run)
        libraries = ["transformers"] + ["CTranslate2"] * (folder.name != "adapter")
        assert answers[str(folder)] == dict.fromkeys(libraries, expected), folder
    assert max(len(x.split()) for x in from_the_command(trained("prefix"), trained("prefix"))) > 20
