"""A text model as the trainer sees it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.checkpoint.reader import Arrays
from tpuframe.data import DataConfig
from tpuframe.layers import AuxiliaryLoss, Execution, take_auxiliary_loss
from tpuframe.layers.lora import FACTORS, LoraConfig, is_adapter
from tpuframe.models.added_rows import with_trainable_rows
from tpuframe.models.family import Architecture, SpecName
from tpuframe.models.registry import family_of
from tpuframe.objectives import FeatureGroup, LossContext, Objective
from tpuframe.training.gradients import checked_loss
from tpuframe.training.task import Loss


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

    # `Execution.gradient_dtype` does this inside the layers.
    compresses_gradients = True

    def build(self, rngs: nnx.Rngs) -> Any:
        build = family_of(self.config).build
        model = build(self.config, self.spec, self.execution, self.lora, rngs)
        has_rows = self.lora.rank and self.added_ids
        return with_trainable_rows(model, self.added_ids) if has_rows else model

    @property
    def trainable(self) -> nnx.filterlib.Filter:
        return is_adapter if self.lora.rank else nnx.Param

    def initial_weights(self, targets: Arrays) -> Arrays:
        if self.read_pretrained is None:
            return {}
        return self.read_pretrained({n: x for n, x in targets.items() if not n.endswith(FACTORS)})

    @property
    def groups(self) -> tuple[FeatureGroup, ...]:
        """The arrays of a batch, at the configured lengths."""
        return self.objective.feature_groups(*self.objective.data.lengths())

    def row_flops(self, lengths: Sequence[int]) -> float:
        """The matmul FLOPs of training on one row whose feature groups have these lengths."""
        return self.config.training_flops(*self.objective.stack_lengths(lengths))

    def loss(self, model: Any, batch: Mapping[str, jax.Array], key: jax.Array | None) -> Loss:
        """Sums over a batch of [rows, length] features. `key` is None in evaluation."""
        segment_ids = [batch[group.segment_ids] for group in self.groups]
        example_ids = batch.get("example_ids")
        # A repacked batch's `example_ids` is [rows, the most examples in a row]. In any other
        # batch, a row may hold as many examples as its shortest group has positions.
        bounds = segment_ids if example_ids is None else [example_ids]
        context = LossContext(
            dropout_key=key,
            example_ids=example_ids,
            examples_per_row=min(x.shape[1] for x in bounds),
            z_loss=self.z_loss,
            label_smoothing=self.label_smoothing,
            loss_chunks=self.loss_chunks,
            gradient_dtype=self.execution.gradient_dtype,
        )
        total, weight, metrics = checked_loss(self.objective.loss(model, batch, context))
        metrics = {"loss": total, **metrics}
        if nnx.state(model, AuxiliaryLoss):
            metrics["auxiliary_loss"] = take_auxiliary_loss(model) * weight
            total += metrics["auxiliary_loss"]
        if key is not None and "tokens" not in metrics:
            metrics["tokens"] = sum(map(jnp.count_nonzero, segment_ids))
        return Loss(total, weight, metrics)
