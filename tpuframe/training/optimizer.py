"""Optimizers and learning-rate schedules from an `OptimizerConfig`."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from tpuframe.config import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Problem,
    Section,
)

_SMALLEST_WEIGHT_SIZE = 1e-3  # Adafactor's second epsilon, which lets a weight leave zero.


@dataclasses.dataclass(frozen=True)
class OptimizerConfig(Section):
    name: Literal["adafactor", "adamw"] = "adafactor"
    learning_rate: PositiveFloat = 0.01
    """The peak."""
    schedule: Literal["constant", "rsqrt", "cosine", "linear"] = "rsqrt"
    warmup_steps: NonNegativeInt = 10_000
    warmup: Literal["linear", "constant"] = "linear"
    """Climb to the peak, or stay at it as T5's pretraining does."""
    decay_steps: PositiveInt | None = None
    """The step at which `cosine` and `linear` reach zero."""
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = None
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999

    @property
    def decays_to_zero(self) -> bool:
        return self.schedule in ("cosine", "linear")

    def problems(self) -> Iterator[Problem]:
        for key in ("beta1", "beta2"):
            if self.name != "adamw" and getattr(self, key) != getattr(OptimizerConfig, key):
                yield key, "only adamw uses it; remove it, or set optimizer.name=adamw."


def make_schedule(config: OptimizerConfig) -> optax.Schedule:
    """The learning rate of the update that follows `count` earlier ones."""
    warmup = float(max(config.warmup_steps, 1))
    if config.decays_to_zero and config.decay_steps is None:
        raise ValueError(f"the {config.schedule} schedule needs decay_steps.")

    def schedule(count: Any) -> jax.Array:
        step = jnp.asarray(count, jnp.float32) + 1
        factor = jnp.minimum(step / warmup, 1.0) if config.warmup == "linear" else jnp.ones(())
        if config.schedule == "rsqrt":
            factor *= jnp.sqrt(warmup / jnp.maximum(step, warmup))
        elif config.decays_to_zero and config.decay_steps:
            span = float(max(config.decay_steps - config.warmup_steps, 1))
            done = jnp.clip((step - 1 - float(config.warmup_steps)) / span, 0.0, 1.0)
            factor *= 1 - done if config.schedule == "linear" else (1 + jnp.cos(jnp.pi * done)) / 2
        return config.learning_rate * factor

    return schedule


def make_optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    """The state's structure depends on the name alone, so other settings may change on resume."""
    if config.name == "adamw":
        direction = optax.scale_by_adam(config.beta1, config.beta2)
    else:
        # T5's Adafactor: no momentum, and each update clipped, then scaled by its weight's size.
        direction = optax.chain(
            optax.scale_by_factored_rms(),
            optax.clip_by_block_rms(1.0),
            optax.stateless_with_tree_map(_scale_by_weight_size),
        )
    return optax.named_chain(
        (
            "clip",
            optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        ),
        (config.name, direction),
        ("decay", optax.stateless(lambda updates, params: _decay(updates, params, config))),
        ("rate", optax.scale_by_learning_rate(make_schedule(config))),
    )


def _scale_by_weight_size(update: Any, weight: Any) -> jax.Array:
    """`optax.scale_by_param_block_rms`, which reads every weight twice, in one pass."""
    return update * jnp.maximum(jnp.sqrt(jnp.mean(jnp.square(weight))), _SMALLEST_WEIGHT_SIZE)


def _decay(updates: Any, params: Any, config: OptimizerConfig) -> Any:
    """Decoupled weight decay, which spares vectors such as norm scales."""
    if not config.weight_decay:
        return updates
    return jax.tree.map(
        lambda update, param: update + config.weight_decay * param if param.ndim > 1 else update,
        updates,
        params,
    )
