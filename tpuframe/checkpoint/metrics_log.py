"""metrics.jsonl and the TensorBoard events of a run."""

import contextlib
import json
import math
import pathlib
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from tpuframe.checkpoint.write_errors import write_failure
from tpuframe.errors import UserError
from tpuframe.storage import is_remote, write_atomically

METRICS_FILE = "metrics.jsonl"
_EVENTS_FOLDER = "tensorboard"
_UPLOAD_SECONDS = 60


def read_metrics(run_dir: epath.Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, less a last one that a crash has cut short."""
    path = run_dir / METRICS_FILE
    *complete, unfinished = (path.read_bytes() if path.exists() else b"").split(b"\n")
    lines = []
    for number, text in enumerate([*complete, unfinished], start=1):
        try:
            line = json.loads(text)
            line["step"] = int(line["step"])
            lines.append(line)
        except (ValueError, KeyError, TypeError):
            if text.strip() and number <= len(complete):
                message = "this is not a line of metrics; mend or remove it."
                raise UserError(f"{path}, line {number}: {message}") from None
    return lines


class MetricsLog:
    """Starts by forgetting the steps after `resumed_step`, which will be taken again.

    Cloud Storage cannot append, so a remote run logs to a local folder and uploads that.
    """

    def __init__(self, run_dir: epath.Path, resumed_step: int) -> None:
        # Slow to import, and only one host needs it. Its `SummaryWriter` hangs on a full disk.
        from tensorboardX.event_file_writer import EventsWriter

        self._run_dir = run_dir
        self._folder = pathlib.Path(tempfile.mkdtemp() if is_remote(run_dir) else run_dir)
        self._uploaded_at = time.monotonic()
        kept = [line for line in read_metrics(run_dir) if line["step"] <= resumed_step]
        with self._writing(METRICS_FILE) as path:
            write_atomically(path, "".join(f"{json.dumps(line)}\n" for line in kept))
        with self._writing(_EVENTS_FOLDER) as path:
            path.mkdir(exist_ok=True)
            self._events = EventsWriter(str(path / "events"), f".{time.time_ns()}")
        # TensorBoard drops what earlier files hold from this step on.
        self._add_event(resumed_step + 1, session_log={"status": "START"})

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """A metric that is not finite becomes null, since JSON has no NaN."""
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self._writing(METRICS_FILE) as path, open(path, "a") as file:
            file.write(json.dumps({"step": step, **line}) + "\n")
        values = [{"tag": name, "simple_value": x} for name, x in line.items() if x is not None]
        self._add_event(step, summary={"value": values})
        if time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Brings a remote run's copy up to date."""
        self._uploaded_at = time.monotonic()
        if is_remote(self._run_dir):
            for file in filter(pathlib.Path.is_file, self._folder.rglob("*")):
                name = str(file.relative_to(self._folder))
                with self._writing(name):
                    write_atomically(self._run_dir / name, file.read_bytes())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Each event was flushed, or has raised already.
            self._events.close()
        self.flush()
        if is_remote(self._run_dir):
            shutil.rmtree(self._folder)

    def _add_event(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with self._writing(_EVENTS_FOLDER):
            self._events.write_event(Event(wall_time=time.time(), step=step, **content))
            self._events.flush()

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[pathlib.Path]:
        try:
            yield self._folder / name
        except OSError as error:
            raise write_failure(self._run_dir / name, error) from error
