"""The step that `train` would run, lowered for devices that need not be there."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from tpuframe.parallel.sharding import batch_sharding
from tpuframe.tasks.config import RunConfig, StepInputs
from tpuframe.training.optimizer import make_optimizer
from tpuframe.training.program import State, TrainProgram


@dataclasses.dataclass(frozen=True)
class Step:
    config: RunConfig
    """With the mesh sizes and the global batch size written out."""
    mesh: Mesh
    state: State
    """Sharded `ShapeDtypeStruct`s under `model`, `optimizer` and `counters`."""
    compiler_options: dict[str, Any]
    attention: str | None
    tokens_per_step: int | None
    flops_per_step: float | None
    has_tables: bool
    table_slots: tuple[str, ...]
    """The arrays under `model` that are the state of an embedding table's optimizer."""
    lower_sampling: Callable[[], jax.stages.Lowered] | None = None
    """Lowers the program that samples before a step, if the task has one."""

    @property
    def weights(self) -> list[jax.ShapeDtypeStruct]:
        return [x for name, x in self.state["model"].items() if name not in self.table_slots]

    @property
    def optimizer_state(self) -> list[jax.ShapeDtypeStruct]:
        slots = [self.state["model"][name] for name in self.table_slots]
        return jax.tree.leaves(self.state["optimizer"]) + slots


@dataclasses.dataclass(frozen=True)
class _Lowered:
    lowered: jax.stages.Lowered
    """It carries its compiler options: call `compile()` with no arguments."""


@dataclasses.dataclass(frozen=True)
class LoweredStep(Step, _Lowered):
    """`lowered`, and then the fields of a `Step`."""


def lower_train_step(config: RunConfig, devices: Sequence[jax.Device]) -> LoweredStep:
    config, mesh, _ = config.placed_on(devices)
    return lower_step(config, mesh)


def lower_step(config: RunConfig, mesh: Mesh, inputs: StepInputs | None = None) -> LoweredStep:
    """The step of a placed config, for `inputs` or else for its largest batch."""
    step, program, batch = describe_step(config, mesh, inputs)
    return LoweredStep(program.lower(batch), **vars(step))


def describe_step(
    config: RunConfig, mesh: Mesh, inputs: StepInputs | None = None
) -> tuple[Step, TrainProgram, Any]:
    """The step of a placed config, its program and the shapes of its batch, without lowering."""
    inputs = inputs or config.step_inputs(config.context(mesh, config.train.global_batch_size or 0))
    decay_steps = config.optimizer.decay_steps or config.train.steps
    program = TrainProgram(
        inputs.task,
        make_optimizer(dataclasses.replace(config.optimizer, decay_steps=decay_steps)),
        mesh,
        config.tpu,
        config.memory_settings,
        config.train.microbatches,
        config.seed,
        config.mesh.rules,
        spike_sigmas=config.train.spike_limit,
    )
    batch = jax.tree.map(
        lambda x: x.update(sharding=x.sharding or batch_sharding(mesh, x.shape)), inputs.batch
    )
    variables = program.layout.variables
    sparse = [name for name, variable in variables.items() if getattr(variable, "sparse", False)]
    step = Step(
        config,
        mesh,
        program.abstract_state,
        program.compiler_options,
        inputs.attention,
        inputs.tokens_per_step,
        inputs.flops_per_step,
        has_tables=bool(sparse),
        table_slots=tuple(name for name in sparse if not isinstance(variables[name], nnx.Param)),
        lower_sampling=functools.partial(program.lower_sampling, batch)
        if program.rollout
        else None,
    )
    return step, program, batch
