"""Ends every host of a pod when one fails.

Left alone, the failed host would wait in JAX's exit barrier, and the others in a collective.
"""

import atexit
import contextlib
import json
import os
import re
import sys
import threading
import time
from typing import Any, NamedTuple, NoReturn

import jax

from tpuframe.errors import RunError, UserError

_KEY = "tpuframe/failure"
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 3
_LOST_CONTACT = re.compile(r"Gloo|[Cc]oordination ?[Ss]ervice|stopped sending heartbeats")


class _Failure(NamedTuple):
    host: int
    status: int
    message: str


class Watchdog:
    """Watches the coordinator's key-value store from a thread, until the process exits."""

    def __init__(self, client: Any, host: int) -> None:
        self._client, self._host = client, host
        self._own: _Failure | None = None
        self._exiting = threading.Event()
        self._leaving = threading.Lock()
        self._thread = threading.Thread(target=self._watch, name="tpuframe-watchdog", daemon=True)
        self._thread.start()
        atexit.register(self._at_exit)  # Later than JAX's handler, so it runs first.

    def announce(self, error: BaseException) -> BaseException:
        """Tells the other hosts that `error` ends this one, and returns the error to report."""
        is_known = isinstance(error, UserError | RunError | OSError)
        if not is_known and _LOST_CONTACT.search(str(error)):
            if first := self._first_failure():
                self._follow(first)
            error = RunError(
                "another host has died or cannot be reached; run the same command on every host "
                f"to resume. JAX said: {str(error).splitlines()[0][:300]}"
            )
        elif not is_known:
            return self._record(error, f"{type(error).__name__}: {error}")
        return self._record(error, str(error))

    def _record(self, error: BaseException, message: str) -> BaseException:
        self._own = _Failure(self._host, 2 if isinstance(error, UserError) else 1, message)
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another host was first.
            self._client.key_value_set(_KEY, json.dumps(self._own))
        return error

    def _first_failure(self) -> _Failure | None:
        try:
            return _Failure(*json.loads(self._client.key_value_try_get(_KEY)))
        except jax.errors.JaxRuntimeError:
            return None

    def _watch(self) -> None:
        while not self._exiting.wait(_POLL_SECONDS):
            # The pause lets this host report an error that it has met as well.
            if (failure := self._first_failure()) and not self._exiting.wait(_GRACE_SECONDS):
                self._follow(failure)

    def _at_exit(self) -> None:
        self._exiting.set()
        self._thread.join()
        if self._own is None and (uncaught := getattr(sys, "last_value", None)):
            self.announce(uncaught)
        if failure := self._own or self._first_failure():
            self._follow(failure)

    def _follow(self, failure: _Failure) -> NoReturn:
        self._leaving.acquire()  # A second thread to get here waits for the first to exit.
        if self._own is None:
            line = f"tpuframe: error: host {failure.host} stopped the run: {failure.message}"
            print(line, file=sys.stderr)
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._client.wait_at_barrier("tpuframe/leave", 2000 * _GRACE_SECONDS)
        if self._host == 0:
            time.sleep(1)  # JAX aborts any host that outlives the coordinator.
        exit_now((self._own or failure).status)


def exit_now(status: int) -> NoReturn:
    """Exits without JAX's exit barrier, which waits for every host."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def exit_with(launcher: int) -> None:
    """Ends this process once the process `launcher` has gone, even by SIGKILL."""

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="tpuframe-orphan", daemon=True).start()
