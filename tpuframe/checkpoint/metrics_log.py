"""metrics.jsonl, the TensorBoard events and the trackers of a run."""

import contextlib
import json
import logging
import math
import os
import pathlib
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from etils import epath

from tpuframe.checkpoint.trackers import Outcome, TrackerProcess
from tpuframe.checkpoint.write_errors import root_cause, write_failure
from tpuframe.errors import UserError
from tpuframe.storage import cloud, is_remote

logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"
_EVENTS_FOLDER = "tensorboard"
_UPLOAD_SECONDS = 60
_RETRY_PAUSES = (0.5, 2)
_UPLOAD_CHUNK_BYTES = 1 << 23


def read_metrics(run_dir: epath.Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, less a last one that a crash has cut short."""
    path = run_dir / METRICS_FILE
    return list(_parsed(path.read_bytes().splitlines(True), path)) if path.exists() else []


def _parsed(texts: Iterable[bytes], path: epath.Path) -> Iterator[dict[str, Any]]:
    for number, text in enumerate(texts, start=1):
        try:
            line = json.loads(text)
            line["step"] = int(line["step"])
        except (ValueError, KeyError, TypeError):
            if text.strip() and text.endswith(b"\n"):
                message = "this is not a line of metrics; mend or remove it."
                raise UserError(f"{path}, line {number}: {message}") from None
        else:
            yield line


class MetricsLog:
    """Starts by forgetting the steps after `resumed_step`, which will be taken again.

    Once it has started, no failure to write stops the run. Cloud Storage cannot append, so a remote
    run logs to a local folder and uploads that. `config` is shown in the `trackers`.
    """

    def __init__(
        self,
        run_dir: epath.Path,
        resumed_step: int,
        trackers: Sequence[str] = (),
        config: Mapping[str, Any] | None = None,
    ) -> None:
        # Slow to import, and only one host needs it. Its `SummaryWriter` hangs on a full disk.
        from tensorboardX.event_file_writer import EventsWriter

        self._run_dir = run_dir
        self._folder = pathlib.Path(tempfile.mkdtemp() if is_remote(run_dir) else run_dir)
        self._file = self._folder / METRICS_FILE
        self._unwritten = b""
        self._failing: set[str] = set()
        self._uploader = ThreadPoolExecutor(1, "tpuframe-metrics")
        self._uploading: Future[bool] | None = None
        self._uploaded_at = time.monotonic()
        with self._starting(METRICS_FILE):
            self._keep_until(resumed_step)
        with self._starting(_EVENTS_FOLDER):
            events = self._folder / _EVENTS_FOLDER
            events.mkdir(exist_ok=True)
            self._events = EventsWriter(str(events / "events"), f".{time.time_ns()}")
            # TensorBoard drops what earlier files hold from this step on.
            self._add_event(resumed_step + 1, session_log={"status": "START"})
        self._trackers = [
            TrackerProcess(name, run_dir, self._file, config or {})
            for name in dict.fromkeys(trackers)
        ]

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """A metric that is not finite becomes null, since JSON has no NaN."""
        line = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._unwritten += json.dumps({"step": step, **line}).encode() + b"\n"
        self._append()
        values = [{"tag": name, "simple_value": x} for name, x in line.items() if x is not None]
        with self._or_warn(_EVENTS_FOLDER):
            self._add_event(step, summary={"value": values})
        is_due = time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS
        if is_due and (self._uploading is None or self._uploading.done()):
            self._start_upload()

    def flush(self) -> bool:
        """Brings a remote run's copy up to date, and says whether it could."""
        self._start_upload()
        return self._uploading is None or self._uploading.result()

    def close(self, outcome: Outcome = "finished") -> None:
        self._append()
        with contextlib.suppress(OSError):  # Each event was flushed, or has been warned of.
            self._events.close()
        with self._uploader, contextlib.ExitStack() as waits:
            for tracker in self._trackers:
                tracker.finish(outcome)
                waits.callback(tracker.wait)
            if self._trackers:  # A pre-empted host may not outlive the wait.
                self.flush()
            waits.close()
            if not self.flush():
                logger.warning("the newest metrics are only in %s", self._folder)
            elif is_remote(self._run_dir):
                shutil.rmtree(self._folder)

    def _keep_until(self, step: int) -> None:
        """A line at a time, since a long run's log is large."""
        source = self._run_dir / METRICS_FILE
        if is_remote(source) and source.exists():
            cloud().get_file(str(source), str(self._file))
        self._file.touch()
        draft = self._folder / f".{METRICS_FILE}.tmp"
        try:
            with open(self._file, "rb") as old, open(draft, "w") as new:
                kept = (line for line in _parsed(old, source) if line["step"] <= step)
                new.writelines(f"{json.dumps(line)}\n" for line in kept)
                new.flush()
                os.fsync(new.fileno())
            draft.replace(self._file)
        finally:
            draft.unlink(missing_ok=True)

    def _append(self) -> None:
        """What a full disk does not take waits for the next line."""
        with self._or_warn(METRICS_FILE), open(self._file, "ab", buffering=0) as file:
            while self._unwritten:
                self._unwritten = self._unwritten[file.write(self._unwritten) :]

    def _add_event(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._events.write_event(Event(wall_time=time.time(), step=step, **content))
        self._events.flush()

    def _start_upload(self) -> None:
        self._uploaded_at = time.monotonic()
        if is_remote(self._run_dir):
            self._uploading = self._uploader.submit(self._upload)

    def _upload(self) -> bool:
        for pause in (0, *_RETRY_PAUSES):
            time.sleep(pause)
            try:
                events = (self._folder / _EVENTS_FOLDER).iterdir()
                for file in (self._file, *events, *(x.state_file for x in self._trackers)):
                    self._upload_file(file)
                return True
            except Exception as error:  # gcsfs and aiohttp each have errors of their own.
                cause = root_cause(error)
        logger.warning("the metrics could not be uploaded to %s for now: %s", self._run_dir, cause)
        return False

    def _upload_file(self, file: pathlib.Path) -> None:
        with tempfile.NamedTemporaryFile() as copy:  # The original grows meanwhile.
            shutil.copyfile(file, copy.name)
            target = self._run_dir / str(file.relative_to(self._folder))
            cloud().put_file(copy.name, str(target), chunksize=_UPLOAD_CHUNK_BYTES)

    @contextlib.contextmanager
    def _starting(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise write_failure(self._run_dir / name, error) from error

    @contextlib.contextmanager
    def _or_warn(self, name: str) -> Iterator[None]:
        try:
            yield
            self._failing.discard(name)
        except OSError as error:
            if name not in self._failing:
                logger.warning("%s cannot be written for now: %s", self._folder / name, error)
            self._failing.add(name)
