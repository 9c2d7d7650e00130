"""What to change in a run that does not fit."""

from collections.abc import Iterator

from tpuframe.plan.planner import Plan
from tpuframe.plan.search import Candidates, overrides
from tpuframe.plan.text import hbm_size
from tpuframe.run import RunConfig


def advice(plan: Plan, config: RunConfig) -> Iterator[str]:
    candidates = Candidates(plan.step.config, plan.chip)
    candidates.learn(plan)
    if candidates.remaining:
        words = " ".join(overrides(config, candidates.remaining[0]))
        yield f"Try these, which keep the batch; --fit checks such settings: {words}"
    if plan.memory.state_fits:
        yield from _for_activations(plan, config)
    yield from _for_state(plan, config)
    yield "Take a larger tpu.pod_topology at the same global batch, or a chip with more HBM."


def _for_activations(plan: Plan, config: RunConfig) -> Iterator[str]:
    memory = plan.memory
    if plan.step.attention not in (None, "flash") and plan.chip.name not in ("v2", "v3"):
        yield "Set model.spec=flash, whose memory grows only linearly with the length."
    if memory.weights + memory.optimizer < memory.activations:
        is_global = config.train.global_batch_size
        key = "train.global_batch_size" if is_global else "tpu.batch_size_per_core"
        yield f"Lower {key}, or shorten the sequences."


def _for_state(plan: Plan, config: RunConfig) -> Iterator[str]:
    memory = plan.memory
    size = hbm_size(memory.optimizer) if memory.optimizer > memory.shortfall / 2 else None
    remedies = list(config.state_advice(size, plan.step.has_tables))
    yield from remedies
    if not remedies and not memory.state_fits:
        yield "The weights and the optimizer's state alone are too large; take a smaller model."
