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
TEXTS = [record["input"] for record in RECORDS]
needs_peers = pytest.mark.skipif(
    not PYTHON, reason="set TPUFRAME_TRANSFORMERS_PYTHON to a Python with PyTorch"
)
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


def from_the_cards(inputs, tmp_path):
    """The outputs for each folder's inputs, from each library that its card names."""
    (tmp_path / "requests").write_text(json.dumps({str(x): own for x, own in inputs.items()}))
    script = pathlib.Path(__file__).with_name("peer_side.py")
    command = [PYTHON, script, tmp_path / "requests", tmp_path / "answers"]
    # On so small a model, further threads only spin.
    subprocess.run(command, check=True, timeout=900, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return read_json(tmp_path / "answers")


@needs_peers
def test_transformers_and_ctranslate2_agree_as_the_model_card_shows(trained, tmp_path):
    runs = {trained(kind).parent / "export": trained(kind) for kind in KINDS}
    tpuframe("export", trained("prefix"), tmp_path / "mean", "--checkpoint", "40,60")
    runs[tmp_path / "mean"] = trained("prefix")
    inputs = {x: RECORDS if run == trained("template") else TEXTS for x, run in runs.items()}
    answers = from_the_cards(inputs, tmp_path)
    for folder, run in runs.items():
        expected = from_the_command(folder if folder.name == "mean" else run, run)
        assert answers[str(folder)] == {"transformers": expected, "CTranslate2": expected}, folder
    assert max(len(x.split()) for x in from_the_command(trained("prefix"), trained("prefix"))) > 20


@needs_peers
@pytest.mark.exhaustive
def test_peft_agrees_as_an_adapters_card_shows(trained, tmp_path):
    run = trained("lora")
    tpuframe("export", run, folder := tmp_path / "adapter", "--adapter")
    answers = from_the_cards({folder: TEXTS}, tmp_path)
    assert answers[str(folder)] == {"transformers": from_the_command(run, run)}
