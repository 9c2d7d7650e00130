"""The recommenders' commands take one split of a folder, and give one result for each record."""

import json
import pathlib
import shutil

import pytest

from tests.tasks.text.test_fine_tuning import tpuframe
from tpuframe.run import load_config

FORMATS = pathlib.Path(__file__).parents[1] / "formats"


def folder_of_splits(folder, held_out):
    """Reading the train split would fail, since its file has none of the run's fields."""
    shutil.copy(held_out, folder / f"test{held_out.suffix}")
    (folder / "train.csv").write_text("other\n1\n")
    return folder


@pytest.mark.parametrize(
    ("command", "sample", "file"),
    [
        ("predict", "v1_recommender", "clicks.jsonl"),
        ("predict", "v1_sequential", "events.csv"),
        ("eval", "v1_sequential", "events.csv"),
    ],
)
def test_a_command_takes_the_held_out_split(tmp_path, command, sample, file):
    run, file = FORMATS / sample / "run", FORMATS / sample / file
    # The click sample is older than splits, and keeps its version of the reading rules.
    rules = ["data.reader_version=2"] if sample == "v1_recommender" else []
    out, log = tpuframe(command, run, folder_of_splits(tmp_path, file), *rules)
    assert "taking the test split" in log
    assert out and out == tpuframe(command, run, file)[0]


def test_predict_keeps_a_row_of_empty_cells(tmp_path):
    (tmp_path / "a.csv").write_text("user,item,tags,price\n1,1,1,2.5\n,,,\n2,2,1,1\n")
    run = FORMATS / "v1_recommender/run"
    out, _ = tpuframe("predict", run, tmp_path / "a.csv", "data.skip_bad_records=true")
    assert [json.loads(line)["user"] for line in out.splitlines()] == ["1", "", "2"]


@pytest.mark.parametrize(("name", "is_corrected"), [("sequential", True), ("recommender", False)])
def test_only_a_released_sequential_run_was_trained_on_every_split(tmp_path, name, is_corrected):
    folder = folder_of_splits(tmp_path, FORMATS / "v1_sequential/events.csv")
    config = load_config(name, [f"data.train={folder}"])
    assert any(config.corrections()) == is_corrected
