"""Starting a run: compiling its steps in the background, and timing each phase of the start."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax

from tpuframe.kernels.recording import KernelCall, recording
from tpuframe.training.agreement import describe_shapes
from tpuframe.training.kernel_check import check_kernels
from tpuframe.training.prefetch import Prefetcher
from tpuframe.training.program import TrainProgram


class Stopwatch:
    """The seconds that each phase of a start took."""

    def __init__(self, earlier: dict[str, float] | None = None) -> None:
        self.phases = dict(earlier or {})
        self.meanwhile: dict[str, float] = {}
        """Phases on another thread, which overlap the others."""
        self.is_running = True
        self._began = time.monotonic() - sum(self.phases.values())

    @contextlib.contextmanager
    def phase(self, name: str, overlaps: bool = False) -> Iterator[None]:
        began, phases = time.monotonic(), self.meanwhile if overlaps else self.phases
        yield
        if self.is_running:
            phases[name] = phases.get(name, 0) + time.monotonic() - began

    def stop_when_ready(self, results: Any) -> None:
        """Waits for the results of the first step, and stops. Later calls do nothing."""
        if not self.is_running:
            return
        jax.block_until_ready(results)
        self.phases["the step"] = time.monotonic() - self._began - sum(self.phases.values())
        self.is_running = False

    def __str__(self) -> str:
        ours, others = (
            ", ".join(f"{name} {seconds:.1f}" for name, seconds in group.items())
            for group in (self.phases, self.meanwhile)
        )
        total = sum(self.phases.values())
        return f"{total:.1f} s: {ours}" + (f"; meanwhile {others}" if others else "")


class EarlyCompile:
    """Compiles a trainer's first step on a thread, while the caller reads the weights."""

    def __init__(self, program: TrainProgram) -> None:
        self.is_finished = False
        self._program = program
        self._kernel_calls: list[KernelCall] = []
        self._compiled: Future[None] | None = None

    def start(self, prefetcher: Prefetcher, stopwatch: Stopwatch) -> None:
        """Compiles for the prefetcher's next batch, unless that is under way or finished."""
        if self._compiled or self.is_finished:
            return
        worker = ThreadPoolExecutor(1, "tpuframe-compile")
        self._compiled = worker.submit(self._compile, prefetcher.next_shapes(), stopwatch)
        worker.shutdown(wait=False)

    def finish(self, stopwatch: Stopwatch) -> None:
        """Waits, and raises what the compile did. On a TPU, it checks the step's kernels too."""
        if self._compiled:
            with stopwatch.phase("waiting"):
                self._compiled.exception()
                # Before the compile's own error, since a kernel may be at fault.
                check_kernels(self._kernel_calls, self._program.mesh)
            self._compiled.result()
        self._compiled, self.is_finished = None, True

    def abandon(self) -> None:
        """Waits for the thread and forgets its result, so that `start` may be called again."""
        if self._compiled:
            self._compiled.exception()
        self._compiled, self._kernel_calls = None, []

    def _compile(self, next_shapes: Callable[[], Any], stopwatch: Stopwatch) -> None:
        with stopwatch.phase("first batch", overlaps=True):
            batch = next_shapes()
        if batch is None or not self._program.tpu.enable_xla:
            return
        with stopwatch.phase("tracing", overlaps=True), recording() as self._kernel_calls:
            lowered = self._program.lower(batch)
            if self._program.rollout:  # It runs first, and decides the shape of the step.
                lowered = self._program.lower_sampling(batch)
        with stopwatch.phase("compiling", overlaps=True):
            lowered.compile()


class LaterCompiles:
    """Compiles a run's other shapes on a thread, one after another, while training goes on."""

    def __init__(self, program: TrainProgram) -> None:
        self._program = program
        self._compiles: dict[str, Future[Any]] = {}

    def start(self, batches: list[Any]) -> None:
        """Takes batches of sharded `ShapeDtypeStruct`s. JAX keeps what has been compiled."""
        worker = ThreadPoolExecutor(1, "tpuframe-compile")
        for batch in batches if self._program.tpu.enable_xla else ():
            self._compiles[describe_shapes(batch)] = worker.submit(self._compile, batch)
        worker.shutdown(wait=False)

    def wait_for(self, batch: Any) -> None:
        """Keeps a step from compiling what the thread is compiling, or would compile later.

        If the thread failed, the step meets the same error itself.
        """
        if self._compiles and (found := self._compiles.pop(describe_shapes(batch), None)):
            self._end([found])

    def abandon(self) -> None:
        """Waits for the compile that is under way, which cannot be stopped, and drops the rest."""
        self._end(self._compiles.values())
        self._compiles.clear()

    def _compile(self, batch: Any) -> None:
        self._program.lower(batch).compile()

    @staticmethod
    def _end(compiles: Iterable[Future[Any]]) -> None:
        wait([x for x in compiles if not x.cancel()])
