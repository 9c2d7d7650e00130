"""examples/finetune.ipynb in a real kernel, with every cell run twice."""

import ast
import json
import pathlib
import types
from unittest import mock

import nbclient
import nbformat
import pytest

from tpuframe.cli import main

NOTEBOOK = pathlib.Path(__file__).parents[1] / "examples" / "finetune.ipynb"


@pytest.mark.parametrize(
    ("devices", "packages", "extras"),
    [
        ([], ["jax", "jax_cuda12_plugin", "jax-cuda12-pjrt"], ["cuda12"]),
        ([], ["jax-cuda13-plugin"], ["cuda13"]),
        (["/dev/accel0"], ["jax"], ["tpu"]),
        ([], ["jax"], []),
    ],
)
def test_the_accelerators_plugin_follows_the_new_jax(devices, packages, extras):
    (cell,) = (x.source for x in nbformat.read(NOTEBOOK, 4).cells if "def run(" in x.source)
    installed = [types.SimpleNamespace(name=name) for name in packages]
    with (
        mock.patch("glob.glob", return_value=devices),
        mock.patch("importlib.metadata.distributions", return_value=installed),
        mock.patch("importlib.metadata.version", return_value="9.9"),
        mock.patch("importlib.util.find_spec", return_value=None),
        mock.patch("subprocess.Popen") as pip,
    ):
        pip.return_value.__enter__.return_value.returncode = 0
        exec(cell, {"SOURCE": "./tpuframe"})
    asked = [call.args[0][-1] for call in pip.call_args_list]
    assert asked == ["./tpuframe", *(f"jax[{extra}]==9.9" for extra in extras)]


@pytest.mark.exhaustive
def test_the_notebook_fine_tunes_generates_and_survives_a_second_run(tmp_path, monkeypatch):
    source = ["train", "quickstart", "train.steps=1", "data.eval=null", f"run_dir={tmp_path}/tiny"]
    assert main(source) == 0
    monkeypatch.setenv("TPUFRAME_MODEL", f"{tmp_path}/tiny")
    monkeypatch.setenv("TPUFRAME_STEPS", "20")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = [nbformat.v4.new_code_cell(text) for text in code for _ in range(2)]
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)

    trained, again, *generated = (
        "".join(output.text for output in cell.outputs) for cell in notebook.cells[-4:]
    )
    assert "saved step 20" in trained and "is at step 20" in again
    lines = map(json.loads, (tmp_path / "runs/dates/metrics.jsonl").read_text().splitlines())
    losses = [line["loss"] for line in lines if "loss" in line]
    assert len(losses) == 3 and losses[-1] < losses[0]
    first, second = (ast.literal_eval(text.splitlines()[-1]) for text in generated)
    assert first == second and len(first) == 2 and all(first)
