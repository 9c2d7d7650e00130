"""A text model as the trainer sees it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.checkpoint.reader import Arrays
from tpuframe.data import DataConfig
from tpuframe.layers import AuxiliaryLoss, Execution, take_auxiliary_loss
from tpuframe.layers.lora import FACTORS, LoraConfig, is_adapter, without_adapters
from tpuframe.models.added_rows import with_trainable_rows
from tpuframe.models.family import Architecture, SpecName
from tpuframe.models.registry import family_of
from tpuframe.objectives import FeatureGroup, LossContext, Objective
from tpuframe.pretrained.saved_run import FROZEN_MODEL
from tpuframe.training.gradients import Microbatches, checked_loss
from tpuframe.training.task import Loss, Rollout

_FROZEN_PREFIX = f"{FROZEN_MODEL}."


class FrozenModel(NamedTuple):
    """A model that the loss reads but does not train. By default, the model as it starts."""

    config: Architecture | None = None
    read: Callable[[Arrays], Arrays] | None = None


@dataclasses.dataclass(frozen=True)
class TextTask:
    """Builds a model of any family, and leaves its loss to the objective."""

    config: Architecture
    spec: SpecName = "auto"
    execution: Execution = dataclasses.field(default_factory=Execution)
    z_loss: float = 0.0
    label_smoothing: float = 0.0
    loss_chunks: int = 1
    lora: LoraConfig = dataclasses.field(default_factory=LoraConfig)
    read_pretrained: Callable[[Arrays], Arrays] | None = None
    """Gives the weights to start from, each placed as its `ShapeDtypeStruct` is."""
    added_ids: tuple[int, ...] = ()
    """Tokens whose rows of the embedding and the head are trained beside LoRA's adapters."""
    objective: Objective = dataclasses.field(default_factory=lambda: Objective(DataConfig()))
    frozen: FrozenModel | None = None
    rollout: Rollout | None = None

    # `Execution.gradient_dtype` does this inside the layers.
    compresses_gradients = True

    def build(self, rngs: nnx.Rngs) -> Any:
        build = family_of(self.config).build
        model = build(self.config, self.spec, self.execution, self.lora, rngs)
        if self.lora.rank and self.added_ids:
            model = with_trainable_rows(model, self.added_ids)
        if self.frozen and (shape := self.frozen.config):
            teacher = family_of(shape).build(shape, self.spec, self.execution, LoraConfig(), rngs)
            setattr(model, FROZEN_MODEL, teacher)
        elif self.frozen:
            setattr(model, FROZEN_MODEL, nnx.clone(model))
        return model

    def without_frozen(self) -> "TextTask":
        """For a command that only runs the model, and so needs no teacher or reference."""
        return dataclasses.replace(self, frozen=None)

    @property
    def trainable(self) -> nnx.filterlib.Filter:
        is_frozen = nnx.PathContains(FROZEN_MODEL)
        return is_adapter if self.lora.rank else nnx.All(nnx.Param, nnx.Not(is_frozen))

    def initial_weights(self, targets: Arrays) -> Arrays:
        own = {n: x for n, x in targets.items() if not n.startswith(_FROZEN_PREFIX)}
        stored = {name: x for name, x in own.items() if not name.endswith(FACTORS)}
        weights = self.read_pretrained(stored) if self.read_pretrained else {}
        if self.frozen is None:
            return weights
        rest = {n.removeprefix(_FROZEN_PREFIX): x for n, x in targets.items() if n not in own}
        frozen = self.frozen.read(rest) if self.frozen.read else weights
        return weights | {_FROZEN_PREFIX + name: x for name, x in frozen.items()}

    @property
    def groups(self) -> tuple[FeatureGroup, ...]:
        """The arrays of a batch, at the configured lengths."""
        return self.objective.packed_groups()

    def row_flops(self, lengths: Sequence[int]) -> float:
        """The matmul FLOPs of training on one row whose feature groups have these lengths."""
        lengths = self.objective.stack_lengths(lengths)
        flops = self.config.training_flops(*lengths)
        if self.frozen or self.objective.needs_reference:  # Its forward pass is a third of that.
            shape = (self.frozen and self.frozen.config) or self.config
            return flops + shape.training_flops(*lengths) / 3
        return flops

    def before_microbatches(self, microbatches: Microbatches) -> Mapping[str, jax.Array]:
        def call(function: Callable[..., Any], part: Any, key: jax.Array | None) -> Any:
            def with_context(model: Any, part: Any, key: jax.Array | None) -> Any:
                return function(model, part, self._context(model, part, key))

            return microbatches.call(with_context, part, key)

        return self.objective.before_microbatches(dataclasses.replace(microbatches, call=call))

    def loss(self, model: Any, batch: Mapping[str, jax.Array], key: jax.Array | None) -> Loss:
        """Sums over a batch of [rows, length] features. `key` is None in evaluation."""
        context = self._context(model, batch, key)
        total, weight, metrics = checked_loss(self.objective.loss(model, batch, context))
        metrics = {"loss": total, **metrics}
        if nnx.state(model, AuxiliaryLoss):
            metrics["auxiliary_loss"] = take_auxiliary_loss(model) * weight
            total += metrics["auxiliary_loss"]
        if key is not None and "tokens" not in metrics:
            metrics["tokens"] = sum(jnp.count_nonzero(batch[x.segment_ids]) for x in self.groups)
        return Loss(total, weight, metrics)

    def _context(
        self, model: Any, batch: Mapping[str, jax.Array], key: jax.Array | None
    ) -> LossContext:
        segment_ids = [batch[group.segment_ids] for group in self.groups]
        example_ids = batch.get("example_ids")
        # A repacked batch's `example_ids` is [rows, the most examples in a row]. In any other
        # batch, a row may hold as many examples as its shortest group has positions.
        bounds = segment_ids if example_ids is None else [example_ids]
        return LossContext(
            dropout_key=key,
            example_ids=example_ids,
            examples_per_row=min(x.shape[1] for x in bounds),
            z_loss=self.z_loss,
            label_smoothing=self.label_smoothing,
            loss_chunks=self.loss_chunks,
            gradient_dtype=self.execution.gradient_dtype,
            frozen=self._frozen_beside(model),
        )

    def _frozen_beside(self, model: Any) -> Any:
        """A copy in evaluation mode, so that nothing it writes reaches the trainer's state."""
        if not (self.frozen or self.objective.needs_reference):
            return None
        frozen = nnx.clone(getattr(model, FROZEN_MODEL)) if self.frozen else without_adapters(model)
        frozen.eval()
        return frozen
