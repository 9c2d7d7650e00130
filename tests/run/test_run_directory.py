"""What `tpuframe train` does to its folder, and how long it runs, on the toy task."""

import json
import re
import shutil

import jax
import pytest
import yaml

from tests.pods.processes import ROOT, TOY, figures
from tpuframe.checkpoint.run_directory import RUN_NAMES
from tpuframe.cli import main

SMALL = "tpu.simulate=true", "tpu.num_cores=1"


@pytest.fixture(autouse=True)
def _in_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


def train(run_dir, *words, config=TOY):
    return main(["train", str(config), f"run_dir={run_dir}", *SMALL, *words])


def snapshot(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


def read(file):
    return yaml.safe_load(file.read_text())


@pytest.fixture(scope="module")
def four_steps(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("four_steps")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        assert train(run_dir, "train.steps=4") == 0
    return run_dir


@pytest.fixture
def run_dir(four_steps, tmp_path):
    return shutil.copytree(four_steps, tmp_path / "run")


def test_the_names_that_a_run_writes_are_all_known(four_steps):
    assert {path.name for path in four_steps.iterdir()} <= {*RUN_NAMES, "run.json", "notes.txt"}


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "checkpoints/7/model.pt", "tensorboard/x", "samples/1", "notes.txt"]
)
def test_a_users_files_are_refused_untouched(tmp_path, capsys, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    assert train(tmp_path) == 2
    assert f"would overwrite its {name.partition('/')[0]}" in capsys.readouterr().err
    assert snapshot(tmp_path) == before


def test_a_rerun_that_trains_nothing_changes_nothing(run_dir, capsys):
    before = snapshot(run_dir)
    assert train(run_dir, "train.steps=4", "optimizer.learning_rate=0.5") == 0
    assert "these changes had no effect: optimizer.learning_rate" in capsys.readouterr().err
    assert snapshot(run_dir) == before


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_resume_names_and_records_its_changes(run_dir, capsys, is_edited):
    if is_edited:
        file = run_dir / "config.yaml"
        file.write_text(file.read_text().replace("learning_rate: 0.01", "learning_rate: 0.5"))
        assert train(run_dir, "train.steps=6", config=file) == 0
    else:
        shutil.rmtree(run_dir / "config_history")  # As in version 1, which had fewer keys too.
        file = run_dir / "config.yaml"
        file.write_text(file.read_text().replace("  keep_every: null\n", ""))
        assert (
            train(run_dir, "train.steps=6", "optimizer.learning_rate=0.5", "train.keep_every=9")
            == 0
        )
    log = capsys.readouterr().err
    assert "warning: from step 5" in log and "keep_every" not in log
    assert "optimizer.learning_rate was 0.01, and is now 0.5" in log
    history = (run_dir / "config_history").iterdir()
    rates = {file.name: read(file)["optimizer"]["learning_rate"] for file in history}
    assert rates == {"1.yaml": 0.01, "5.yaml": 0.5}


def test_a_lost_marker_is_named_with_its_remedy(run_dir, capsys):
    (run_dir / "run.json").unlink()
    assert train(run_dir, "train.steps=4") == 2
    file, line = re.search(r"create (\S+) with the one line (.*)", capsys.readouterr().err).groups()
    assert file == str(run_dir / "run.json")
    (run_dir / "run.json").write_text(line)
    assert train(run_dir, "train.steps=4") == 0


def test_a_finished_run_with_a_corrupt_checkpoint_takes_its_steps_again(run_dir, capsys):
    assert train(run_dir, "train.steps=6") == 0
    (run_dir / "checkpoints/6/state/_METADATA").write_text("{}")
    assert train(run_dir, "train.steps=6") == 0
    assert capsys.readouterr().err.count("checkpoints/6 is corrupt") == 1
    assert (run_dir / "damaged/6").exists() and (run_dir / "checkpoints/6").exists()


def test_a_resume_compiles_nothing_and_accounts_for_its_time(tmp_path, capsys):
    def count(event, *_, **__):
        events.append(event.rpartition("/")[2])

    events, outer_cache = [], jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    jax.monitoring.register_event_listener(count)
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        for steps in (1, 2):
            jax.clear_caches()
            events.clear()
            assert train(tmp_path, f"train.steps={steps}") == 0
    finally:
        jax.monitoring.unregister_event_listener(count)
        jax.monitoring.unregister_event_duration_listener(count)
        jax.config.update("jax_compilation_cache_dir", outer_cache)
    assert events.count("backend_compile_duration") == events.count("cache_hits") > 0
    assert re.search(
        r"first step after .* weights .*; meanwhile .* compiling", capsys.readouterr().err
    )


def test_epochs_set_the_steps_and_the_schedule(tmp_path, capsys):
    words = "task_args.steps_per_epoch=2.5", "optimizer.schedule=linear"
    assert train(tmp_path, *words, "train.epochs=3") == 0
    config = read(tmp_path / "config.yaml")
    assert (config["train"]["steps"], config["optimizer"]["decay_steps"]) == (8, 8)
    assert train(tmp_path, config=tmp_path / "config.yaml") == 0
    assert "is at step 8; raise train.epochs" in capsys.readouterr().err
    assert train(tmp_path, *words, "train.epochs=4") == 0
    rates = figures((tmp_path / "metrics.jsonl").read_text(), "learning_rate")
    assert len(rates) == 10 and rates[7][1] > 0 == rates[9][1]
    assert json.loads((tmp_path / "checkpoints/10/record.json").read_text())["step"] == 10


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train.epochs=2"], "gives no Job(steps_per_epoch=...)"),
        (["train.keep_best_mode=min"], "set train.keep_best too"),
    ],
)
def test_a_run_of_no_clear_length_or_best_is_refused(tmp_path, capsys, words, message):
    assert train(tmp_path / "runs/a", *words) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
