import contextlib
import json
import os
import tracemalloc

import pytest

from tests.pods.emulator import BUCKET, Emulator
from tpuframe.checkpoint import metrics_log
from tpuframe.checkpoint.metrics_log import MetricsLog, read_metrics
from tpuframe.errors import UserError
from tpuframe.storage import to_path


@pytest.fixture
def emulator(monkeypatch):
    monkeypatch.setattr(metrics_log, "_RETRY_PAUSES", (0, 0))
    before = dict(os.environ)
    with contextlib.closing(Emulator()) as server:
        os.environ.update(server.environment)
        yield server
    os.environ.clear()
    os.environ.update(before)


def test_a_failed_upload_is_retried_and_then_only_a_warning(emulator, caplog, monkeypatch):
    run_dir, refusals = to_path(f"gs://{BUCKET}/run"), [True, True]
    log = MetricsLog(run_dir, 0)
    emulator.refuses = lambda method, path: method == "POST" and refusals and refusals.pop()
    log.write(1, {"loss": 1.0})
    assert log.flush() and not refusals and "could not be uploaded" not in caplog.text

    emulator.refuses = lambda method, path: method == "POST"
    monkeypatch.setattr(metrics_log, "_UPLOAD_SECONDS", 0)
    log.write(2, {"loss": 2.0})
    assert not log.flush() and "could not be uploaded" in caplog.text
    assert len(read_metrics(run_dir)) == 1

    emulator.refuses = lambda method, path: False
    log.close()
    assert [line["step"] for line in read_metrics(run_dir)] == [1, 2]


def test_metrics_that_never_got_uploaded_are_kept(emulator, caplog, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    log = MetricsLog(to_path(f"gs://{BUCKET}/run"), 0)
    emulator.refuses = lambda method, path: method == "POST"
    log.write(1, {"loss": 1.0})
    log.close()
    (folder,) = tmp_path.iterdir()
    assert f"only in {folder}" in caplog.text and len(read_metrics(to_path(folder))) == 1


def test_a_resume_does_not_hold_the_log_in_memory(tmp_path):
    run_dir, file = to_path(tmp_path), tmp_path / "metrics.jsonl"
    MetricsLog(run_dir, 0).close()  # Its imports are not counted.
    file.write_text("".join(json.dumps({"step": n, "x" * 400: 1}) + "\n" for n in range(10_000)))
    tracemalloc.start()
    MetricsLog(run_dir, 9000).close()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < file.stat().st_size / 4
    assert len(read_metrics(run_dir)) == 9001


def test_a_log_saved_by_an_editor_resumes_and_a_bad_line_changes_nothing(tmp_path):
    file = tmp_path / "metrics.jsonl"
    file.write_bytes(b'\xef\xbb\xbf{"step": 1}\r\n\r\n{"step": 2}\r\n{"step": 3, "lo')
    MetricsLog(to_path(tmp_path), 3).close()
    assert file.read_text() == '{"step": 1}\n{"step": 2}\n'
    file.write_text(text := '{"step": 1}\nnotes\n{"step": 2}\n')
    with pytest.raises(UserError, match="line 2: this is not a line of metrics"):
        MetricsLog(to_path(tmp_path), 1)
    assert file.read_text() == text and not list(tmp_path.glob(".*"))
