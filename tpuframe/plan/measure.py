"""Times a compiled step on devices that are really there."""

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_WARM_UP_STEPS, TIMED_STEPS = 3, 20


class Measurement(NamedTuple):
    step_seconds: float
    steps: int
    device_kind: str


def measure(step: jax.stages.Compiled, device_kind: str) -> Measurement:
    """The mean time of a step on a state of zeros and a batch of ones, which has no padding."""
    (state_info, batch_info), _ = step.args_info
    (state_shardings, batch_shardings), _ = step.input_shardings
    state, batch = _filled(state_info, state_shardings, 0), _filled(batch_info, batch_shardings, 1)

    def run(state: Any, steps: int) -> Any:
        for _ in range(steps):
            state, _ = step(state, batch)
        return jax.block_until_ready(state)

    state = run(state, _WARM_UP_STEPS)
    start = time.perf_counter()
    run(state, TIMED_STEPS)
    return Measurement((time.perf_counter() - start) / TIMED_STEPS, TIMED_STEPS, device_kind)


def _filled(arrays: Any, shardings: Any, value: int) -> Any:
    def create() -> Any:
        return jax.tree.map(lambda x: jnp.full(x.shape, value, x.dtype), arrays)

    return jax.jit(create, out_shardings=shardings)()
