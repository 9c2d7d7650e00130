"""What a release stored still opens. Each sample was written once, by that release."""

import json
import pathlib
import shutil

import pytest

from tpuframe.cli import main


@pytest.mark.parametrize(("version", "losses"), [("v1", [6.980108, 6.051698, 5.643188, 5.104647])])
def test_a_run_resumes_on_its_prepared_corpus_as_if_unbroken(
    version, losses, tmp_path, monkeypatch
):
    shutil.copytree(pathlib.Path(__file__).with_name(version), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    stored = pathlib.Path("run/metrics.jsonl").read_text()
    assert main(["train", "run/config.yaml", "train.steps=4"]) == 0
    lines = pathlib.Path("run/metrics.jsonl").read_text()
    assert lines.startswith(stored)
    assert [json.loads(x)["loss"] for x in lines.splitlines()] == pytest.approx(losses, abs=1e-4)
