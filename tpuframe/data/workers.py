"""Makes windows, in this process or in a pool of others."""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tpuframe.data.corpus.base import Fetched
from tpuframe.data.streams import Stream, Window, WindowTask
from tpuframe.errors import RunError

# The threads that fetch blocks from remote storage. Each waits for one window's requests.
_THREADS = 16

_worker_streams: list[Stream] = []


class WindowMaker:
    """With `workers=0`, `start` makes the window at once. Otherwise a worker process does."""

    def __init__(self, streams: Sequence[Stream], workers: int) -> None:
        self._streams = streams
        self._pool = None
        self._threads = ThreadPoolExecutor(_THREADS, "tpuframe-reader")
        if workers:
            # Forking a process in which JAX has started its threads can deadlock.
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(workers, context, _start_worker, (streams,))

    def fetch(self, task: WindowTask) -> Future[Fetched]:
        """Asks remote storage for a window's blocks."""
        return self._threads.submit(self._streams[task.stream].blocks.fetch, task.blocks)

    def start(self, task: WindowTask, fetching: Future[Fetched] | None) -> Callable[[], Window]:
        """Starts on a window, and returns the function that waits for it."""
        if self._pool is None:
            window = _make(self._streams, task, fetching and fetching.result())
            return lambda: window
        with _reporting_death():
            future = self._pool.submit(_make_in_worker, task)
        return _reporting_death()(future.result)

    def close(self) -> None:
        for executor in filter(None, (self._pool, self._threads)):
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


def _make(streams: Sequence[Stream], task: WindowTask, fetched: Fetched = None) -> Window:
    return streams[task.stream].window(task.shard, task.number, task.blocks, fetched)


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
