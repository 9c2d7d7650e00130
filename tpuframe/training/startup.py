"""The way to the first step: its compile, beside the rest, and where the time went."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tpuframe.kernels.recording import KernelCall, recording
from tpuframe.training.kernel_check import check_kernels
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

    def stop(self) -> None:
        """Called once the first step is done."""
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
    """Compiles the step for the next batch on a thread, while the caller reads the weights."""

    def __init__(
        self, program: TrainProgram, next_shapes: Callable[[], Any], stopwatch: Stopwatch
    ) -> None:
        self._program, self._stopwatch = program, stopwatch
        self._calls: list[KernelCall] = []
        worker = ThreadPoolExecutor(1, "tpuframe-compile")
        self._compiled = worker.submit(self._compile, next_shapes)
        worker.shutdown(wait=False)

    def wait(self) -> None:
        self._compiled.exception()

    def finish(self) -> None:
        """Raises what the compile did. On a TPU, the step's kernels must then prove themselves."""
        with self._stopwatch.phase("waiting"):
            self.wait()
            check_kernels(self._calls, self._program.mesh)  # First, as a kernel may be at fault.
        self._compiled.result()

    def _compile(self, next_shapes: Callable[[], Any]) -> None:
        with self._stopwatch.phase("first batch", overlaps=True):
            batch = next_shapes()
        if batch is None or not self._program.tpu.enable_xla:
            return
        with self._stopwatch.phase("tracing", overlaps=True), recording() as self._calls:
            lowered = self._program.lower(batch)
        with self._stopwatch.phase("compiling", overlaps=True):
            lowered.compile()
