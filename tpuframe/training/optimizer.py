"""Optimizers and learning-rate schedules from an `OptimizerConfig`."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax
from pydantic import Field

from tpuframe.config import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Problem,
    Section,
)
from tpuframe.config.imports import import_named, is_import_path
from tpuframe.errors import ConfigError, suggestion

_BUILT_IN = ("adafactor", "adamw")
_SMALLEST_WEIGHT_SIZE = 1e-3  # Adafactor's second epsilon, which lets a weight leave zero.

LearningRate = Annotated[
    float, Field(ge=0, lt=math.inf, description="a number above 0, or 0 to change no weight")
]


@dataclasses.dataclass(frozen=True)
class OptimizerConfig(Section):
    name: str = "adafactor"
    """`adafactor`, `adamw`, or a factory such as `optax:lion`."""
    learning_rate: LearningRate = 0.01
    """The peak."""
    schedule: Literal["constant", "rsqrt", "cosine", "linear", "wsd"] = "rsqrt"
    warmup_steps: NonNegativeInt = 10_000
    warmup: Literal["linear", "constant"] = "linear"
    """Climb to the peak, or stay at it as T5's pretraining does."""
    decay_steps: PositiveInt | None = None
    """The step at which `cosine`, `linear` and `wsd` reach zero."""
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = None
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    decay_fraction: PositiveFloat = 0.1
    """The share of `decay_steps`, at their end, over which `wsd` falls."""
    args: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """Keyword arguments for a factory."""

    @property
    def decays_to_zero(self) -> bool:
        return self.schedule in ("cosine", "linear", "wsd")

    def named_modules(self) -> Iterator[tuple[str, str]]:
        if is_import_path(self.name):
            yield "optimizer.name", self.name.partition(":")[0]

    def checks(self) -> list[Iterator[Problem]]:
        return [self.problems(), self._schedule_problems()]

    def problems(self) -> Iterator[Problem]:
        if self.name.lower() in _BUILT_IN:  # Like any other choice, it may be written `AdamW`.
            object.__setattr__(self, "name", self.name.lower())
            if self.args:
                yield "args", "only a factory takes them, such as optimizer.name=optax:adamw."
        elif not is_import_path(self.name):
            hint = suggestion(self.name.lower(), _BUILT_IN)
            if callable(getattr(optax, self.name.lower(), None)):
                hint += f" For optax's, write 'optax:{self.name.lower()}'."
            expected = "one of adafactor, adamw, or package.module:factory"
            yield "name", f"expected {expected}, got {self.name!r}.{hint}"
        elif self.weight_decay:
            yield "weight_decay", "a factory does its own; set optimizer.args.weight_decay instead."
        if "learning_rate" in self.args:
            yield (
                "args.learning_rate",
                "the factory gets the schedule; set optimizer.learning_rate.",
            )
        for key in ("beta1", "beta2"):
            if self.name != "adamw" and getattr(self, key) != getattr(OptimizerConfig, key):
                yield key, "only adamw uses it; remove it, or set optimizer.name=adamw."

    def _schedule_problems(self) -> Iterator[Problem]:
        if self.decay_fraction > 1:
            yield "decay_fraction", f"expected a share up to 1, got {self.decay_fraction}."
        elif self.schedule != "wsd" and self.decay_fraction != OptimizerConfig.decay_fraction:
            yield "decay_fraction", "only wsd uses it; remove it, or set optimizer.schedule=wsd."


class StackingOptimizer(optax.GradientTransformationExtraArgs):
    """One that can also update a stack of layers as it would each of them."""

    for_stacks: Callable[[Mapping[str, int]], optax.GradientTransformation]
    """Takes the number of layers under each name that is a stack."""
    is_bounded: bool
    """Whether a finite gradient is sure to leave a finite weight finite."""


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
            start = config.warmup_steps
            if config.schedule == "wsd":
                falling = max(round(config.decay_fraction * config.decay_steps), 1)
                start = max(start, config.decay_steps - falling)
            span = float(max(config.decay_steps - start, 1))
            done = jnp.clip((step - 1 - float(start)) / span, 0.0, 1.0)
            factor *= (1 + jnp.cos(jnp.pi * done)) / 2 if config.schedule == "cosine" else 1 - done
        return config.learning_rate * factor

    return schedule


def make_optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    """The state's structure depends on the name alone, so other settings may change on resume."""
    if config.name not in _BUILT_IN:
        return optax.named_chain(("clip", _clip(config)), ("factory", _from_factory(config)))
    optimizer = StackingOptimizer(*_built_in(config, {}))
    optimizer.for_stacks = functools.partial(_built_in, config)
    # Adam's direction is at most a gradient over its epsilon, which is far below float32's limit.
    is_tame = max(config.learning_rate, config.weight_decay) <= 1 and config.beta2 > 0
    optimizer.is_bounded = config.name == "adamw" and is_tame
    return optimizer


def _built_in(config: OptimizerConfig, depths: Mapping[str, int]) -> Any:
    if config.name == "adamw":
        direction = optax.scale_by_adam(config.beta1, config.beta2)
    else:
        # T5's Adafactor: no momentum, and each update clipped, then scaled by its weight's size.
        direction = optax.chain(
            optax.scale_by_factored_rms(),
            optax.clip_by_block_rms(1.0),
            optax.stateless_with_tree_map(_scale_by_weight_size),
        )
    decay = optax.stateless(lambda updates, params: _decay(updates, params, config))
    return optax.named_chain(
        ("clip", _clip(config)),
        (config.name, _layer_by_layer(direction, depths)),
        ("decay", _layer_by_layer(decay, depths)),
        ("rate", optax.scale_by_learning_rate(make_schedule(config))),
    )


def _clip(config: OptimizerConfig) -> optax.GradientTransformation:
    return optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()


def _from_factory(config: OptimizerConfig) -> optax.GradientTransformation:
    factory = import_named("optimizer.name", config.name)
    arguments = {"learning_rate": make_schedule(config), **config.args}
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        call = ", ".join(f"{name}=..." for name in arguments)
        message = f"{config.name} cannot be called with ({call}): {error}."
        raise ConfigError(
            [("optimizer.args" if config.args else "optimizer.name", message)]
        ) from None
    optimizer = factory(**arguments)
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not isinstance(optimizer, optax.GradientTransformation):
        message = f"must return an optax optimizer, not a {type(optimizer).__name__}."
        raise ConfigError([("optimizer.name", f"{config.name} {message}")])
    return optimizer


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


def _layer_by_layer(
    inner: optax.GradientTransformation, depths: Mapping[str, int]
) -> optax.GradientTransformation:
    """Applies `inner`, which must treat each weight apart, to each layer of the stacked weights.

    `depths` has the number of layers in each stack. Stacks of equal depth share one `jax.vmap`.
    """

    def is_by_weight(x: Any) -> bool:
        return isinstance(x, dict)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        results = []
        for depth in sorted({depths.get(name, 0) for name in updates}):
            names = [name for name in updates if depths.get(name, 0) == depth]
            part = jax.tree.map(
                lambda x, names=names: {name: x[name] for name in names} if is_by_weight(x) else x,
                (updates, state, params),
                is_leaf=is_by_weight,
            )
            axes = jax.tree.map(
                lambda x: 0 if is_by_weight(x) else None, part, is_leaf=is_by_weight
            )
            apply = jax.vmap(inner.update, axes, axes[:2]) if depth else inner.update
            results.append(apply(*part))
        return jax.tree.map(
            lambda *xs: {k: v for x in xs for k, v in x.items()} if is_by_weight(xs[0]) else xs[0],
            *results,
            is_leaf=is_by_weight,
        )

    return optax.GradientTransformation(inner.init, update) if depths else inner
