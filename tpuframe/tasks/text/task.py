"""A text model as the trainer sees it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.checkpoint.reader import Arrays
from tpuframe.layers import AuxiliaryLoss, Execution, take_auxiliary_loss
from tpuframe.layers.lora import FACTORS, LoraConfig, is_adapter
from tpuframe.layers.loss import TokenLosses, token_losses
from tpuframe.layers.loss_chunks import chunks_for, map_tokens
from tpuframe.models.added_rows import with_trainable_rows
from tpuframe.models.family import Architecture, SpecName
from tpuframe.models.registry import family_of
from tpuframe.training.task import Loss

INPUT_KEYS = ("input_ids", "input_segment_ids")
TARGET_KEYS = ("decoder_input_ids", "decoder_segment_ids", "target_ids")


@dataclasses.dataclass(frozen=True)
class TextTask:
    """Teacher-forced training on batches with the arrays in `INPUT_KEYS` and `TARGET_KEYS`."""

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

    def loss(self, model: Any, batch: Mapping[str, jax.Array], key: jax.Array | None) -> Loss:
        hidden = model.hidden_states(
            batch["input_ids"],
            batch["decoder_input_ids"],
            batch["input_segment_ids"],
            batch["decoder_segment_ids"],
            dropout_key=key,
            **({"example_ids": batch["example_ids"]} if "example_ids" in batch else {}),
        )
        weights = (batch["decoder_segment_ids"] != 0).astype(jnp.float32)

        def losses_of(hidden: jax.Array, targets: jax.Array) -> TokenLosses:
            return token_losses(model.logits(hidden), targets, self.z_loss, self.label_smoothing)

        targets = batch["target_ids"]
        chunks = chunks_for(self.loss_chunks, (*targets.shape, self.config.vocab_size))
        with jax.named_scope("logits_and_loss"):
            losses = map_tokens(
                losses_of,
                chunks,
                hidden,
                targets,
                models=[model],
                gradient_dtype=self.execution.gradient_dtype,
            )
            total, cross_entropy = (jnp.sum(each * weights) for each in losses)
        metrics = {"loss": cross_entropy}
        if nnx.state(model, AuxiliaryLoss):
            metrics["auxiliary_loss"] = take_auxiliary_loss(model) * weights.sum()
            total += metrics["auxiliary_loss"]
        if key is not None:
            metrics["tokens"] = weights.sum() + jnp.count_nonzero(batch["input_segment_ids"])
        return Loss(total, weights.sum(), metrics)
