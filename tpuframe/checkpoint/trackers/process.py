"""Starts and ends a tracker's process. The trainer never waits for it before the run's end."""

import contextlib
import dataclasses
import importlib.util
import json
import logging
import os
import pathlib
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from tpuframe.checkpoint.trackers.secrets import public_settings
from tpuframe.checkpoint.trackers.writers import Outcome, TrackedRun
from tpuframe.errors import ConfigError, UserError
from tpuframe.storage import is_remote, write_atomically

logger = logging.getLogger(__name__)

TRACKERS_FOLDER = "trackers"
CLOSING_SECONDS = 30
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")

# Trackers that have used up their time to close once. A loop over epochs must not wait each time.
_hung: set[str] = set()


def require_trackers(names: Sequence[str]) -> None:
    """Raises unless each tracker's packages are installed. It imports none of them."""
    needed = {name: (name, f"'tpuframe[{name}]'") for name in names}
    if "mlflow" in names and os.environ.get("MLFLOW_TRACKING_URI", "").startswith(_DATABASES):
        needed |= {x: ("a database in MLFLOW_TRACKING_URI", x) for x in ("sqlalchemy", "alembic")}
    problems = [
        ("train.trackers", f"{user} needs the package {module}; pip install {requirement}")
        for module, (user, requirement) in needed.items()
        if importlib.util.find_spec(module) is None
    ]
    if problems:
        raise ConfigError(problems)


class TrackerProcess:
    """Follows `log_file`, from where the tracker had got to in an earlier run."""

    def __init__(
        self, name: str, run_dir: epath.Path, log_file: pathlib.Path, config: Mapping[str, Any]
    ) -> None:
        self._name = name
        saved = run_dir / TRACKERS_FOLDER / f"{name}.json"
        self.state_file = log_file.parent / TRACKERS_FOLDER / saved.name
        self.state_file.parent.mkdir(exist_ok=True)
        run_id, sent = _read_state(saved)
        sent = min(sent, log_file.stat().st_size)
        for path in {str(saved), str(self.state_file)}:
            write_atomically(path, json.dumps({"id": run_id, "sent": sent}))
        folder = os.getcwd() if is_remote(run_dir) else str(self.state_file.parent)
        run = TrackedRun(run_id, run_dir.name, public_settings(config), folder)
        orders = {
            "tracker": name,
            "run": dataclasses.asdict(run),
            "log_file": str(log_file),
            "state_file": str(self.state_file),
            "sent": sent,
            "closing_seconds": CLOSING_SECONDS + 5,
        }
        # In a session of its own, a signal for the trainer leaves it time to send the last lines.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,
        )
        self._deadline: float | None = None
        self._has_orders = threading.Event()
        self._relay = threading.Thread(target=self._converse, args=(orders,), daemon=True)
        self._relay.start()

    def finish(self, outcome: Outcome) -> None:
        """Tells it that no more lines will come, and how the run has ended."""
        self._deadline = time.monotonic() + (1 if self._name in _hung else CLOSING_SECONDS)
        if self._has_orders.wait(CLOSING_SECONDS) and self._process.stdin:
            with contextlib.suppress(OSError):
                self._process.stdin.write(outcome.encode())
                self._process.stdin.close()

    def wait(self) -> None:
        """After `finish`, gives it a short while to send the rest."""
        try:
            self._process.wait(max((self._deadline or 0) - time.monotonic(), 0))
            _hung.discard(self._name)
        except subprocess.TimeoutExpired:
            _hung.add(self._name)
            logger.warning("%s: no answer in time; metrics.jsonl has every metric", self._name)
        finally:
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
        self._relay.join(1)

    def _converse(self, orders: Mapping[str, Any]) -> None:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError):
            self._process.stdin.write(json.dumps(orders).encode() + b"\n")
            self._process.stdin.flush()
        self._has_orders.set()
        with self._process.stdout as answers:
            for level, message in map(json.loads, answers):
                logger.log(level, "%s: %s", self._name, message)
        if self._deadline is None:
            logger.warning("%s: its process has ended; the next resume sends the rest", self._name)


def _read_state(path: epath.Path) -> tuple[str, int]:
    """The tracked run's id, and how many bytes of metrics.jsonl it has been sent."""
    if not path.exists():
        return uuid.uuid4().hex, 0
    try:
        state = json.loads(path.read_bytes())
        return str(state["id"]), int(state["sent"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is corrupt; remove it to start a new tracked run.") from None
