"""Makes windows, in this thread, in others or in a pool of processes."""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tpuframe.data.streams import Stream, Window, WindowTask
from tpuframe.errors import RunError

# They only wait for the network. Each has a window's requests in flight.
_THREADS = 16

_worker_streams: list[Stream] = []


class WindowMaker:
    def __init__(self, streams: Sequence[Stream], workers: int) -> None:
        self._streams = streams
        self._pool = self._threads = None
        if not workers and any(stream.corpus.is_remote for stream in streams):
            self._threads = ThreadPoolExecutor(_THREADS, "tpuframe-reader")
        if workers:
            # Forking a process in which JAX has started its threads can deadlock.
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(workers, context, _start_worker, (streams,))

    def is_in_background(self, stream: int) -> bool:
        return self._pool is not None or self._streams[stream].corpus.is_remote

    def start(self, task: WindowTask) -> Callable[[], Window]:
        """Starts on a window, and returns the function that waits for it."""
        if self._threads and self.is_in_background(task.stream):
            return self._threads.submit(_make, self._streams, task).result
        if self._pool is None:
            window = _make(self._streams, task)
            return lambda: window
        with _reporting_death():
            future = self._pool.submit(_make_in_worker, task)
        return _reporting_death()(future.result)

    def close(self) -> None:
        if executor := self._pool or self._threads:
            executor.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _reporting_death() -> Iterator[None]:
    try:
        yield
    except BrokenProcessPool as error:
        raise RunError(
            "an input worker died. If memory ran out, lower data.workers. A script of your own "
            'must start training under `if __name__ == "__main__":`'
        ) from error


def _make(streams: Sequence[Stream], task: WindowTask) -> Window:
    return streams[task.stream].window(task.shard, task.number, task.blocks)


def _make_in_worker(task: WindowTask) -> Window:
    return _make(_worker_streams, task)


def _start_worker(streams: Sequence[Stream]) -> None:
    # Ctrl-C and a group's SIGTERM are for the trainer, which needs batches until it has saved.
    os.setpgrp()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _worker_streams[:] = streams


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
