"""metrics.jsonl and the TensorBoard events of a run."""

import json
import math
import pathlib
import shutil
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from etils import epath

from tpuframe.errors import UserError
from tpuframe.storage import is_remote, write_atomically

METRICS_FILE = "metrics.jsonl"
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
        from tensorboardX import SummaryWriter  # Slow to import, and only one host needs it.

        self._remote = run_dir if is_remote(run_dir) else None
        self._folder = pathlib.Path(tempfile.mkdtemp() if self._remote else run_dir)
        kept = [line for line in read_metrics(run_dir) if line["step"] <= resumed_step]
        write_atomically(self._folder / METRICS_FILE, "".join(f"{json.dumps(x)}\n" for x in kept))
        self._board = SummaryWriter(
            str(self._folder / "tensorboard"),
            purge_step=resumed_step + 1,
            flush_secs=10,
            filename_suffix=f".{time.time_ns()}",
        )
        self._uploaded_at = time.monotonic()

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        """A figure that is not finite becomes null, since JSON has no NaN."""
        line = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        with open(self._folder / METRICS_FILE, "a") as file:
            file.write(json.dumps({"step": step, **line}) + "\n")
        for name, value in line.items():
            if value is not None:
                self._board.add_scalar(name, value, step)
        if time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._board.flush()
        self._upload()

    def close(self) -> None:
        self._board.close()
        self._upload()
        if self._remote:
            shutil.rmtree(self._folder)

    def _upload(self) -> None:
        self._uploaded_at = time.monotonic()
        if self._remote:
            for file in filter(pathlib.Path.is_file, self._folder.rglob("*")):
                write_atomically(self._remote / file.relative_to(self._folder), file.read_bytes())
