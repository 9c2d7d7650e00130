"""A tracker's process: sends each line that metrics.jsonl gains, until its input is closed.

It reads its orders as one line of JSON, and answers with a line for each thing to log. The
last of its input is the run's outcome, which a trainer that was killed never gets to write.
"""

import contextlib
import io
import json
import logging
import os
import pathlib
import signal
import threading
import time
from typing import Any, BinaryIO

from tpuframe.checkpoint.trackers.secrets import without_secrets
from tpuframe.checkpoint.trackers.writers import WRITERS, Outcome, TrackedRun, Writer

_POLL_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 60
_BYTES_AT_ONCE = 1 << 14


class _Follower:
    def __init__(self, orders: dict[str, Any], log: BinaryIO) -> None:
        self._name, self._run = orders["tracker"], TrackedRun(**orders["run"])
        self._state_file, self._sent = pathlib.Path(orders["state_file"]), orders["sent"]
        self._log = log
        self._writer: Writer | None = None
        self._is_failing = False
        self._parent = os.dup(1)
        os.dup2(2, 1)  # A client's own output is not meant for the parent.

    def catch_up(self, outcome: Outcome | None = None) -> bool:
        """Sends what the tracker lacks, and says whether it took it. An `outcome` ends the run."""
        try:
            if self._writer is None:
                self._writer = WRITERS[self._name](self._run)
                self._say(logging.INFO, f"tracking at {self._writer.location}")
            while lines := self._unsent_lines():
                self._writer.write([json.loads(line) for line in lines])
                self._sent += sum(map(len, lines))
                draft = self._state_file.with_suffix(".tmp")
                draft.write_text(json.dumps({"id": self._run.id, "sent": self._sent}))
                draft.replace(self._state_file)
            if outcome:
                self._writer.close(outcome)
        except Exception as error:  # Each client has errors of its own.
            if outcome or not self._is_failing:
                cause = without_secrets(f"{type(error).__name__}: {error}").partition("\n")[0]
                then = "the next resume sends the rest" if outcome else "training goes on"
                self._say(logging.WARNING, f"not taking metrics; {then}. {cause[:300]}")
            self._is_failing = True
            return False
        if self._is_failing:
            self._say(logging.INFO, "taking metrics again, and up to date")
        self._is_failing = False
        return True

    def _unsent_lines(self) -> list[bytes]:
        self._log.seek(self._sent)
        return [line for line in self._log.readlines(_BYTES_AT_ONCE) if line.endswith(b"\n")]

    def _say(self, level: int, message: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # The trainer may have been killed.
            os.write(self._parent, json.dumps([level, without_secrets(message)]).encode() + b"\n")


def main() -> None:
    # Unbuffered, or this would take the outcome too, and the thread would hold a lock at exit.
    trainer = io.FileIO(0, closefd=False)
    orders, ended = json.loads(trainer.readline()), threading.Event()
    outcome: Any = None

    def await_the_end() -> None:
        nonlocal outcome
        outcome = trainer.readall().decode() or "killed"
        ended.set()
        time.sleep(orders["closing_seconds"])  # The trainer may be dead, and unable to end us.
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=await_the_end, daemon=True).start()
    with open(orders["log_file"], "rb") as log:
        follower, pause = _Follower(orders, log), 0
        while not ended.wait(pause):
            has_worked = follower.catch_up()
            pause = _POLL_SECONDS if has_worked else min(2 * pause + 1, _LONGEST_PAUSE_SECONDS)
        follower.catch_up(outcome)


if __name__ == "__main__":
    main()
