"""Four optimizer steps of each method, against the same steps in PyTorch."""

import json
import os
import pathlib
import subprocess

import numpy as np
import pytest
import safetensors.numpy

from tests.post_training.support import LEARNING_RATE, METHODS, ONE, RECORDS, SEVERAL, logged, train
from tests.pretrained.support import read_json, tpuframe
from tpuframe.tasks.text.rewards import GroupRewards
from tpuframe.tasks.text.trained import TrainedTextModel

PYTHON = os.environ.get("TPUFRAME_TRANSFORMERS_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="set TPUFRAME_TRANSFORMERS_PYTHON")
DEVICES = {"one": ONE, "several": SEVERAL, "context": "tpu.num_cores=2 mesh.context=2"}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("several", marks=pytest.mark.slow),
        pytest.param("one", marks=pytest.mark.exhaustive),
        pytest.param("context", marks=pytest.mark.exhaustive),
    ],
)
def devices(request):
    """Trains each method in both libraries. Ours stops half way, and resumes."""
    samples, rewarded = [], GroupRewards.__call__

    def recording(self, step, keys, ids):
        rewards = rewarded(self, step, keys, ids)
        samples.append(
            [
                {"input": self.prompts[key].input, "outputs": group, "rewards": own}
                for key, group, own in zip(keys, ids, rewards, strict=True)
            ]
        )
        return rewards

    requests = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GroupRewards, "__call__", recording)
        for method in METHODS:
            name = f"{method}-{request.param}"
            for steps in (2, 4):
                train(method, name, DEVICES[request.param], f"train.steps={steps}")
            tpuframe("export", name, f"{name}.ours")
            requests[f"{name}.theirs"] = {
                "method": method,
                "frozen": "teacher" if method == "distill" else "student",
                "learning_rate": LEARNING_RATE,
                "records": RECORDS,
                "samples": samples if method == "grpo" else [None] * 4,
            }
    assert len({len(x) for step in samples for group in step for x in group["outputs"]}) > 3
    pathlib.Path("requests.json").write_text(json.dumps(requests, default=np.ndarray.tolist))
    script = pathlib.Path(__file__).with_name("torch_side.py")
    subprocess.run([PYTHON, script, "requests.json"], check=True, timeout=900)
    return request.param


@pytest.mark.parametrize("method", METHODS)
def test_losses_and_weights_match(method, devices):
    name = f"{method}-{devices}"
    expected = read_json(pathlib.Path(f"{name}.theirs/losses.json"))
    np.testing.assert_allclose(logged(name, "loss"), expected, rtol=0, atol=1e-4)
    start, ours, theirs = (
        safetensors.numpy.load_file(f"{folder}/model.safetensors")
        for folder in ("student", f"{name}.ours", f"{name}.theirs")
    )
    assert ours.keys() == start.keys()
    for key in start:
        np.testing.assert_allclose(ours[key], theirs[key], rtol=0, atol=1e-4, err_msg=key)
    assert max(np.abs(ours[key] - start[key]).max() for key in start) > 0.005


def test_a_command_loads_the_model_without_its_reference(devices):
    model, _ = TrainedTextModel(f"dpo-{devices}", [ONE, "tpu.simulate=true"]).load()
    assert hasattr(model, "decoder") and not hasattr(model, "frozen_model")
