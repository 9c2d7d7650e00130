"""T5 with dropout follows one curve on 1, 2 and 4 processes, on a disk and on gs://."""

import contextlib
import json
import shutil

import numpy as np
import pytest

from tests.pods.emulator import BUCKET, Emulator
from tests.pods.processes import Processes, figures

pytestmark = pytest.mark.slow

CONFIG = """
tpu: {xla_optimization_level: none, mixed_precision: false, memory_optimization: speed}
model:
  {preset: tiny, num_encoder_layers: 1, num_decoder_layers: 1, d_model: 16, d_ff: 32, d_kv: 8,
   num_heads: 2, dropout_rate: 0.1}
data: {objective: seq2seq, input_length: 16, target_length: 16}
optimizer: {learning_rate: 0.01, schedule: constant, warmup_steps: 0}
train: {steps: 8, global_batch_size: 4, log_every: 1, eval_every: 4}
"""
WORDS = ["x" * (1 + n % 7) + str(n) for n in range(30)]


def records(count):
    return "".join(json.dumps({"input": w, "target": w[::-1]}) + "\n" for w in WORDS[:count])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host_counts")
    for count in (5, 30):
        (folder / f"{count}.jsonl").write_text(records(count))
    (folder / "t5.yaml").write_text(f"{CONFIG}data.train: {folder}/30.jsonl\n")
    return folder


@pytest.fixture(scope="module")
def on_one(folder, environment):
    """Eight steps on one process, with its data and its run directory on gs://."""
    with (
        contextlib.closing(Emulator()) as emulator,
        contextlib.closing(Processes(folder, environment | emulator.environment)) as processes,
    ):
        emulator.put("train/30.jsonl", records(30).encode())
        emulator.put("5.jsonl", records(5).encode())
        paths = {"run_dir": "run", "data.train": "train/*.jsonl", "data.eval": "5.jsonl"}
        words = [f"{key}=gs://{BUCKET}/{path}" for key, path in paths.items()]
        cache = {"JAX_COMPILATION_CACHE_DIR": "", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        processes.start("train", folder / "t5.yaml", *words, **cache).ends_with(0)
    return emulator


@pytest.fixture(scope="module")
def on_two(folder, environment):
    """The first four steps on two processes."""
    with contextlib.closing(Processes(folder, environment)) as processes:
        words = f"run_dir={folder}/two", f"data.eval={folder}/5.jsonl", "train.steps=4"
        processes.launch(folder / "t5.yaml", 2, "--max-restarts=0", *words).ends_with(0)
    return folder / "two"


def assert_follows(run_dir, on_one, name, lines):
    expected = figures(on_one.read("run/metrics.jsonl").decode(), name)[:lines]
    found = figures((run_dir / "metrics.jsonl").read_text(), name)
    assert len(found) == lines
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


def test_a_whole_run_lives_on_a_bucket_with_no_credential_lookup(on_one):
    entries = {name.partition("/")[0] for name in on_one.names("run/")}
    assert entries >= {
        "checkpoints",
        "compilation_cache",
        "config.yaml",
        "tensorboard",
        "tokenizer",
    }
    assert ".claim" not in entries
    assert on_one.strays == []


def test_two_processes_give_the_losses_of_one(on_one, on_two):
    assert_follows(on_two, on_one, "loss", lines=4)
    assert_follows(on_two, on_one, "eval_loss", lines=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("count", "mesh"), [(1, "{}"), (4, "{data: 1, fsdp: 2, tensor: 2}")])
def test_a_run_saved_on_two_continues_its_curve(
    processes, folder, on_one, on_two, tmp_path, count, mesh
):
    run_dir = shutil.copytree(on_two, tmp_path / "run")
    words = f"run_dir={run_dir}", f"mesh={mesh}", "--max-restarts=0"
    run = processes.launch(folder / "t5.yaml", count, *words).ends_with(0)
    assert "resuming from the checkpoint of step 4" in run.output
    assert_follows(run_dir, on_one, "loss", lines=8)
