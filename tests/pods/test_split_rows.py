"""A run with its rows split over devices and hosts follows the curve of one device."""

import json

import numpy as np
import pytest

from tests.models.test_split_rows import FAMILIES
from tests.pods.processes import figures
from tests.pods.test_host_counts import CONFIG
from tpuframe.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

LONG = "data.input_length=1100", "train.global_batch_size=1", "train.eval_every=3"


@pytest.fixture
def run(tmp_path):
    """The config's file and its data. Inputs are long enough to go round the ring."""
    rng = np.random.default_rng(0)
    texts = ("".join(rng.choice(list("abc "), n)) for n in (1090, 700, 300, 1000))
    lines = (json.dumps({"input": text, "target": text[:9]}) + "\n" for text in texts)
    (tmp_path / "pairs.jsonl").write_text("".join(lines))
    (tmp_path / "t5.yaml").write_text(CONFIG)
    return str(tmp_path / "t5.yaml"), *(
        f"data.{x}={tmp_path}/pairs.jsonl" for x in ("train", "eval")
    )


def simulated(devices):
    return "tpu.simulate=true", f"tpu.num_cores={devices}"


def assert_same_curve(one, other):
    for name in ("loss", "eval_loss"):
        curves = [figures((run / "metrics.jsonl").read_text(), name) for run in (one, other)]
        assert curves[0]
        np.testing.assert_allclose(*curves, atol=1e-4)


def test_a_run_resumes_with_another_ring(run, tmp_path, capsys):
    def train(name, devices, steps):
        words = f"run_dir={tmp_path / name}", f"train.steps={steps}", *simulated(devices)
        assert main(["train", *run, *LONG, "mesh.tensor=1", *words]) == 0

    train("one", 1, 6)
    train("split", 3, 3)
    train("split", 4, 6)
    assert "mesh.context was 3, and is now 4" in capsys.readouterr().err
    assert_same_curve(tmp_path / "one", tmp_path / "split")


@pytest.mark.parametrize("family", FAMILIES)
def test_two_hosts_share_a_row(family, run, processes, tmp_path):
    model = [f"model.{key}={json.dumps(value)}" for key, value in FAMILIES[family].items()]
    words = *run[1:], *LONG, *model, "model.vocab_size=384", "train.steps=3", "data.tokenizer=bytes"
    words += ("data.pack=false", "eval.samples=2", "generate.max_new_tokens=4") * (family == "t5")
    assert main(["train", run[0], *words, f"run_dir={tmp_path}/one", *simulated(1)]) == 0
    pod = f"run_dir={tmp_path}/pod", "mesh.context=4", "--max-restarts=0", "tpu.num_cores=4"
    processes.launch(run[0], 2, *words, *pod).ends_with(0)
    assert_same_curve(tmp_path / "one", tmp_path / "pod")
