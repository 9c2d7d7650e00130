"""Watches the steps: their speed, their wait for input, their finiteness and their profile."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from etils import epath
from jax.sharding import Mesh

from tpuframe.errors import RunError
from tpuframe.parallel.chips import chip_for_device_kind

logger = logging.getLogger(__name__)

# Warn when the devices have waited for input this long, and for this share of the time.
_STARVED_SECONDS, _STARVED_SHARE = 2.0, 0.3


class Monitor:
    """Collects device scalars at each step, and reads them only when the trainer waits anyway."""

    def __init__(self, mesh: Mesh, flops_per_step: float | None, max_nonfinite_steps: int) -> None:
        chip = chip_for_device_kind(mesh.devices.flat[0].device_kind)
        peak = chip.flops_per_device * mesh.size if chip else None
        self._seconds_at_peak = flops_per_step / peak if flops_per_step and peak else None
        self._max_nonfinite_steps = max_nonfinite_steps
        self._unchecked: list[tuple[int, Any, Any]] = []
        self._tokens: list[Any] = []
        self._started = self._window_started = 0.0
        self._starved = 0.0
        self._warned_of_input = False
        self._is_finite = True
        self.has_diverged = False

    def record(
        self, step: int, tokens: jax.Array, streak: jax.Array, is_spike: jax.Array | bool = False
    ) -> None:
        """Notes a step without waiting for it. `streak` counts the non-finite steps in a row."""
        if not self._started:  # The clock starts once the first step has compiled.
            self._started = self._window_started = time.monotonic()
        self._tokens.append(tokens)
        self._unchecked.append((step, streak, is_spike))

    def waited_for_input(self, seconds: float) -> None:
        """Waiting costs nothing while the devices still have earlier steps to run."""
        if self._started and (not self._tokens or self._tokens[-1].is_ready()):
            self._starved += seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps the time of evaluating and saving out of the throughput."""
        began = time.monotonic()
        yield
        self._window_started += time.monotonic() - began

    def check_finite(self) -> bool:
        """Waits for the device. Returns whether the last step was finite; raises after a streak."""
        unchecked, self._unchecked = jax.device_get(self._unchecked), []
        if spikes := ", ".join(str(step) for step, _, is_spike in unchecked if is_spike):
            logger.warning("step %s: the gradient norm spiked, so the update was skipped", spikes)
        bad = [(step, streak) for step, streak, _ in unchecked if streak]
        for step, streak in bad:
            if streak >= self._max_nonfinite_steps:
                self.has_diverged = True
                raise RunError(
                    f"steps {step - streak + 1} to {step} were all not finite (NaN or infinity), "
                    "so the run has stopped; no such value is in the weights or a checkpoint. "
                    "Lower optimizer.learning_rate, set optimizer.clip_norm or train.skip_spikes, "
                    "or check the data."
                )
        if bad:
            steps = ", ".join(str(step) for step, _ in bad)
            logger.warning("step %s: not finite, so kept out of the weights", steps)
        if unchecked:
            self._is_finite = not unchecked[-1][1]
        return self._is_finite

    def throughput(self) -> dict[str, float]:
        """Waits for the device, and reports on the steps since the last call."""
        tokens, self._tokens = jax.device_get(self._tokens), []
        now = time.monotonic()
        seconds, self._window_started = max(now - self._window_started, 1e-9), now
        metrics = {"tokens_per_second": sum(map(float, tokens)) / seconds}
        if self._seconds_at_peak:
            metrics["mfu"] = len(tokens) * self._seconds_at_peak / seconds
        share = self._starved / (now - self._started)
        if (
            not self._warned_of_input
            and self._starved > _STARVED_SECONDS
            and share > _STARVED_SHARE
        ):
            self._warned_of_input = True
            logger.warning(
                "input is the bottleneck: the devices waited for data %.0f%% of the time. "
                "For T5, raise data.workers or tokenise once with `tpuframe prepare`.",
                100 * share,
            )
        return metrics


class Profiler:
    """Captures a profile from the first to the last of `train.profile_steps`, for TensorBoard."""

    def __init__(self, profile_steps: Sequence[int], run_dir: epath.Path | None) -> None:
        self._steps, self._run_dir = profile_steps, run_dir
        self._capture = contextlib.ExitStack()

    def before_step(self, step: int) -> None:
        if self._run_dir and self._steps and step == self._steps[0]:
            self._capture.enter_context(jax.profiler.trace(str(self._run_dir / "tensorboard")))

    def after_step(self, step: int, results: Any) -> None:
        if self._steps and step == self._steps[-1]:
            jax.block_until_ready(results)
            self.close()

    def close(self) -> None:
        self._capture.close()
