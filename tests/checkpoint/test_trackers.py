"""Both trackers with their real clients: offline, on a local store, or against a local socket."""

import json
import os
import pathlib
import socket
import subprocess
import sys
import time

import pytest

from tests.pods.processes import wait_until
from tpuframe.checkpoint.metrics_log import MetricsLog, read_metrics
from tpuframe.checkpoint.trackers import process, require_trackers
from tpuframe.checkpoint.trackers.secrets import public_settings, without_secrets
from tpuframe.errors import ConfigError
from tpuframe.storage import to_path

SECRET = "hunter2hunter2"


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "NO_PROXY": "127.0.0.1",
    } | {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(process, "_hung", set())
    monkeypatch.setattr(process, "CLOSING_SECONDS", 120)


@pytest.fixture
def run_dir(tmp_path):
    (tmp_path / "run").mkdir()
    return to_path(tmp_path / "run")


def leg(run_dir, tracker, resumed_step, steps, rate=0.1, outcome="finished"):
    config = {"optimizer": {"learning_rate": rate}, "task_args": {"api_key": SECRET}}
    log = MetricsLog(run_dir, resumed_step, [tracker], config)
    for step in steps:
        log.write(step, {"loss": step * rate, "recall@10": float("nan")})
    log.close(outcome)


def holds_secret(folder):
    return any(SECRET.encode() in x.read_bytes() for x in folder.rglob("*") if x.is_file())


@pytest.mark.slow
def test_mlflow_catches_up_after_an_outage_and_resumes_one_run(
    run_dir, tmp_path, monkeypatch, caplog
):
    mlflow = pytest.importorskip("mlflow")
    leg(run_dir, "mlflow", 0, [1, 2])
    with socket.socket() as unheard, monkeypatch.context() as outage:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        outage.setenv("MLFLOW_TRACKING_URI", f"http://me:{SECRET}@{address}")
        leg(run_dir, "mlflow", 2, [3])
    assert "mlflow: not taking metrics" in caplog.text and SECRET not in caplog.text
    leg(run_dir, "mlflow", 3, [4], rate=0.5)

    client = mlflow.MlflowClient((tmp_path / "run/trackers/mlruns").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("tpuframe").experiment_id])
    history = [(x.step, x.value) for x in client.get_metric_history(run.info.run_id, "loss")]
    assert history == [(line["step"], line["loss"]) for line in read_metrics(run_dir)]
    assert (len(history), run.info.status, run.info.run_name) == (4, "FINISHED", "run")
    key = "optimizer.learning_rate"
    assert (run.data.params[key], run.data.tags[key]) == ("0.1", "0.5")
    assert "recall_10" in run.data.metrics and not holds_secret(tmp_path)


def wandb_records(file):
    """A run's file is a 7-byte header, then records in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, start = file.read_bytes(), 7
    while start < len(content):
        end = start + 7 + int.from_bytes(content[start + 4 : start + 6], "little")
        yield Record.FromString(content[start + 7 : end])
        start = end


def wandb_history(file):
    for items in filter(None, (record.history.item for record in wandb_records(file))):
        yield {x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}


@pytest.mark.slow
def test_wandb_resumes_one_run(run_dir, tmp_path, caplog):
    pytest.importorskip("wandb")
    leg(run_dir, "wandb", 0, [1, 2, 3], outcome="failed")
    leg(run_dir, "wandb", 2, [3, 4], rate=0.5)
    files = sorted(tmp_path.glob("run/trackers/wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    sent = [(line["step"], line["loss"]) for file in files for line in wandb_history(file)]
    assert sent == [(1, 0.1), (2, 0.2), (3, 3 * 0.1), (3, 1.5), (4, 2)]
    exits = [x.exit.exit_code for file in files for x in wandb_records(file) if x.HasField("exit")]
    assert exits == [1, 0]
    assert b"optimizer.learning_rate" in files[0].read_bytes() and not holds_secret(tmp_path)
    assert [x.message for x in caplog.records if x.levelname == "WARNING"] == []


@pytest.mark.slow
def test_a_tracker_that_hangs_is_left_behind(run_dir, monkeypatch, caplog):
    pytest.importorskip("mlflow")
    monkeypatch.setattr(process, "CLOSING_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(120)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{mute.getsockname()[1]}")
        log = MetricsLog(run_dir, 0, ["mlflow"])
        with mute.accept()[0] as waiting:
            began = time.monotonic()
            for step in range(3000):  # More than a pipe would hold.
                log.write(step, {"loss": 1 / 3})
            log.close()
            assert time.monotonic() - began < 60  # The client would wait for 120 s.
            waiting.settimeout(30)
            while waiting.recv(1 << 16):  # It ends once the process is gone.
                pass
    assert "mlflow: no answer in time" in caplog.text and len(read_metrics(run_dir)) == 3000


@pytest.mark.slow
def test_a_run_that_is_killed_shows_as_killed(run_dir):
    mlflow = pytest.importorskip("mlflow")
    program = f"""
import os, signal
from tpuframe.checkpoint.metrics_log import MetricsLog
from tpuframe.storage import to_path
log = MetricsLog(to_path({str(run_dir)!r}), 0, ["mlflow"])
log.write(1, dict(loss=1.0))
log._trackers[0]._has_orders.wait()
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    store = pathlib.Path(run_dir, "trackers/mlruns")
    wait_until(lambda: any(store.glob("*/*/metrics/loss")))
    client = mlflow.MlflowClient(store.as_uri())
    experiments = [client.get_experiment_by_name("tpuframe").experiment_id]
    wait_until(lambda: client.search_runs(experiments)[0].info.end_time)
    assert client.search_runs(experiments)[0].info.status == "KILLED"


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name == "mlflow" or None)
    require_trackers(["mlflow"])
    with pytest.raises(ConfigError, match=r"train.trackers: .*pip install 'tpuframe\[wandb\]'"):
        require_trackers(["wandb", "mlflow"])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///runs.db")
    with pytest.raises(ConfigError, match="pip install sqlalchemy"):
        require_trackers(["mlflow"])


def test_secrets_are_hidden_and_other_settings_are_not(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    plain = {"tokenizer": "t5", "added_tokens": ["{"], "max_new_tokens": 5, "author": "me"}
    secret = {"hf_token": "a", "apiKey": "b", "db": {"password": 1}, "credentials": {"id": "c"}}
    found = public_settings({"data": plain, "task_args": secret, "urls": ["s://me:p@ss@h/a?sig=1"]})
    hidden = ("hf_token", "apiKey", "db.password", "credentials")
    assert found == {
        **{f"data.{key}": value for key, value in plain.items()},
        **{f"task_args.{key}": "***" for key in hidden},
        "urls": ["s://***@h/a?***"],
    }
    assert without_secrets(f"Bearer {SECRET}!") == "Bearer ***!"
