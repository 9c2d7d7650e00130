"""Whole runs on repacked steps, and on data as it ships."""

import json
import os
import shutil

import pytest
import yaml

from tests.data.support import numbered_lines, numbered_pairs, write_lines, write_pairs
from tests.data.test_shipped import RECIPES, SHIPPED
from tests.pods.processes import Processes, child_environment
from tpuframe.checkpoint.metrics_log import read_metrics
from tpuframe.checkpoint.reader import saved_steps
from tpuframe.cli import main
from tpuframe.data import TrainingBatches
from tpuframe.data.corpus import opening, streamed
from tpuframe.storage import to_path

pytestmark = pytest.mark.slow

SMALL = [
    "model.preset=tiny",
    "model.num_encoder_layers=1",
    "model.num_decoder_layers=1",
    "eval.samples=0",
    "tpu.mixed_precision=false",
    "tpu.xla_optimization_level=none",
    "tpu.memory_optimization=speed",
    "train.log_every=1",
    "optimizer.learning_rate=0.01",
]
ONE_DEVICE = ("tpu.simulate=true", "tpu.num_cores=1")


def train(run_dir, *words, status=0):
    assert main(["train", "finetune", f"run_dir={run_dir}", *SMALL, *words]) == status
    return figures(run_dir)


def figures(run_dir):
    lines = read_metrics(to_path(run_dir))
    names = ("loss", "grad_norm")
    return {(x["step"], key): x[key] for x in lines for key in x if key.endswith(names)}


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    path = write_pairs(tmp_path_factory.mktemp("pairs") / "a.jsonl", numbered_pairs(150))
    lengths = "data.input_length=32 data.target_length=32 train.global_batch_size=64 train.steps=3"
    return [f"data.train={path}", "data.holdout=0.2", *lengths.split()]


@pytest.fixture(scope="module")
def padded(tmp_path_factory, words):
    return train(
        tmp_path_factory.mktemp("padded") / "run", *words, *ONE_DEVICE, "data.repack=false"
    )


def test_repacking_changes_no_loss_on_eight_devices(tmp_path, words, padded, capsys):
    assert train(tmp_path / "run", *words, "train.microbatches=2") == pytest.approx(padded, 1e-4)
    assert len(padded) == 7 and "64 examples are packed" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_repacking_changes_no_loss_on_two_hosts(tmp_path, words, padded):
    processes = Processes(tmp_path, child_environment(tmp_path / "bytecode"))
    try:
        run = processes.launch("finetune", 2, f"run_dir={tmp_path / 'run'}", *SMALL, *words)
        assert "64 examples are packed" in run.ends_with(0).output
    finally:
        processes.close()
    assert figures(tmp_path / "run") == pytest.approx(padded, 1e-4)


@pytest.mark.exhaustive
def test_an_examples_dropout_is_the_same_in_any_row_on_any_mesh_and_after_a_resume(
    tmp_path, words, padded
):
    words = [*words, "model.dropout_rate=0.3", "data.holdout=null"]
    one = train(tmp_path / "one", *words, *ONE_DEVICE, "data.repack=false")
    eight = train(tmp_path / "eight", *words)
    train(tmp_path / "parts", *words, "train.steps=2")
    assert train(tmp_path / "parts", *words) == eight
    assert one == pytest.approx(eight, 1e-4)
    assert one[3, "loss"] > 1.01 * padded[3, "loss"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RECIPES)
def test_a_published_data_set_fine_tunes_from_one_command(tmp_path, name):
    words = [f"data.{key}={value}" for key, value in RECIPES[name].items()]
    words += [f"data.train={SHIPPED / name}", "train.global_batch_size=2", "train.epochs=4"]
    words += [f"data.eval={json.dumps([{'path': str(SHIPPED / name), 'name': name}])}"]
    found = train(tmp_path / "run", *words, *ONE_DEVICE, f"train.keep_best={name}_loss")
    assert found[6, f"eval_{name}_loss"] == pytest.approx(found[6, "eval_loss"])
    assert found[6, "loss"] < found[1, "loss"] / 2 and (7, "loss") not in found


def test_a_run_from_before_splits_resumes_on_its_whole_folder(tmp_path, capsys):
    folder, run_dir = tmp_path / "sst2", tmp_path / "run"
    shutil.copytree(SHIPPED / "sst2", folder)
    words = [f"data.train={folder}", "data.input_field=sentence", "data.target_field=label"]
    train(run_dir, *words, *ONE_DEVICE, "data.reader_version=1", "train.steps=1")
    config = yaml.safe_load((run_dir / "config.yaml").read_text())
    del config["data"]["reader_version"]
    (run_dir / "config.yaml").write_text(yaml.safe_dump(config))
    for steps in (2, 3):
        capsys.readouterr()
        assert (steps, "loss") in train(run_dir, *words, *ONE_DEVICE, f"train.steps={steps}")
        assert "records    6\n" in capsys.readouterr().err


def test_a_run_saves_and_stops_when_its_file_is_replaced(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(opening, "SMALL_BYTES", 0)
    monkeypatch.setattr(streamed, "_BLOCK_BYTES", 128)
    path, get_state = write_lines(tmp_path / "a.txt", numbered_lines(99)), TrainingBatches.get_state

    def replacing_the_file(self):
        os.replace(write_lines(tmp_path / "new", numbered_lines(99)[::-1]), path)
        return get_state(self)

    monkeypatch.setattr(TrainingBatches, "get_state", replacing_the_file)
    words = [f"data.train={path}", "data.objective=span_corruption", "data.pack=true"]
    train(tmp_path / "run", *words, "data.input_length=32", *ONE_DEVICE, status=2)
    assert f"{path} has been changed or replaced" in capsys.readouterr().err
    assert 0 < max(saved_steps(to_path(tmp_path / "run"))) < 200
