"""Turns SIGTERM, Ctrl-C and their like into a request to save and stop, on all hosts at once."""

import contextlib
import logging
import os
import signal
import threading
from typing import Any, Self

import jax
from jax.experimental import multihost_utils

logger = logging.getLogger(__name__)

# A closed terminal, and the warnings of batch schedulers. Each would end the process.
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


class StopRequest:
    """Listens while its `with` block runs. A second Ctrl-C interrupts at once."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        # JAX's runtime already listens for SIGTERM, and a handler of ours would silence it.
        self._in_pod = jax.distributed.is_initialized()
        self._requested = False
        self._replaced: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if self._enabled and threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT] if self._in_pod else [signal.SIGINT, signal.SIGTERM]
            # Not one that nohup ignores, or that the program handles itself.
            numbers += [n for n in _OTHER_SIGNALS if signal.getsignal(n) == signal.SIG_DFL]
            for number in numbers:
                self._replaced[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def is_due(self, step: int) -> bool:
        """Every host must ask at every step."""
        if self._enabled and self._in_pod:
            return multihost_utils.reached_preemption_sync_point(step)
        return self._requested

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._requested and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._requested = True
        if number == signal.SIGHUP:
            _leave_dead_terminal()
        with contextlib.suppress(OSError, RuntimeError):  # It may have interrupted a write.
            logger.info("stopping after this step to save a checkpoint")
        if self._in_pod:
            os.kill(os.getpid(), signal.SIGTERM)


def _leave_dead_terminal() -> None:
    """Every write to a terminal that has hung up would raise."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
