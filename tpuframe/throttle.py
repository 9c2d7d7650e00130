"""Paces the progress lines of long jobs, so that a log file stays short."""

import math
import time

SECONDS_BETWEEN_LINES = 5


class Throttle:
    """Says when the next progress line is due. With `at_once`, the first is due immediately."""

    def __init__(self, *, at_once: bool = False) -> None:
        self._started_at = time.monotonic()
        self._reported_at = -math.inf if at_once else self._started_at

    def is_due(self) -> bool:
        """True at most once in `SECONDS_BETWEEN_LINES`, and the caller then logs its line."""
        now = time.monotonic()
        if now - self._reported_at < SECONDS_BETWEEN_LINES:
            return False
        self._reported_at = now
        return True

    def per_second(self, count: float) -> float:
        """The rate of a job that has done `count` things since this throttle was made."""
        return count / max(time.monotonic() - self._started_at, 1e-3)
