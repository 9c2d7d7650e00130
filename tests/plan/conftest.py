import json

import pytest

from tpuframe.cli import main

LINEAR_TASK = """
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tpuframe import Job, Loss

class Linear:
    def __init__(self, width):
        self.width = width

    def build(self, rngs):
        return nnx.Linear(8, self.width, rngs=rngs)

    def loss(self, model, batch, key):
        return Loss(jnp.sort(model(batch["x"])).sum(), len(batch["x"]))

def job(context):
    batch = {"x": np.ones((context.local_batch_size, 8), np.float32)}
    return Job(task=Linear(context.args["width"]), batches=[batch])
"""


@pytest.fixture(autouse=True)
def _private_schedule_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def plan(capsys):
    def run(*words, status=0):
        assert main(["plan", *map(str, words)]) == status
        output = capsys.readouterr()
        if status:
            return output.err
        return json.loads(output.out) if "--json" in words else output.out

    return run


@pytest.fixture
def linear(tmp_path, monkeypatch):
    """The config of a task that compiles in a moment."""
    (tmp_path / "planned_task.py").write_text(LINEAR_TASK)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "linear.yaml").write_text("task: planned_task:job\ntask_args: {width: 16}\n")
    return tmp_path / "linear.yaml"
