"""T5 as the trainer sees it."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.layers import Execution
from tpuframe.models.t5.config import T5Config
from tpuframe.models.t5.lora import FACTORS, LoraConfig, is_adapter, with_adapters
from tpuframe.models.t5.loss import LossSums, in_chunks, loss_sums
from tpuframe.models.t5.model import T5
from tpuframe.models.t5.specs import SpecName, block_specs
from tpuframe.training.task import Loss
from tpuframe.training.weights import Arrays

INPUT_KEYS = ("input_ids", "input_segment_ids")
TARGET_KEYS = ("decoder_input_ids", "decoder_segment_ids", "target_ids")


@dataclasses.dataclass(frozen=True)
class T5Task:
    """Teacher-forced training on batches with the arrays in `INPUT_KEYS` and `TARGET_KEYS`."""

    config: T5Config
    spec: SpecName = "auto"
    execution: Execution = dataclasses.field(default_factory=Execution)
    z_loss: float = 0.0
    label_smoothing: float = 0.0
    loss_chunks: int = 1
    lora: LoraConfig = dataclasses.field(default_factory=LoraConfig)
    read_pretrained: Callable[[Arrays], Arrays] | None = None
    """Gives the weights to start from, each placed as its `ShapeDtypeStruct` is."""

    # `Execution.gradient_dtype` does this inside the layers.
    compresses_gradients = True

    def build(self, rngs: nnx.Rngs) -> T5:
        depths = self.config.num_encoder_layers, self.config.num_decoder_layers
        encoder, decoder = block_specs(self.spec, *depths)
        if self.lora.rank:
            encoder, decoder = with_adapters(encoder, self.lora), with_adapters(decoder, self.lora)
        return T5(self.config, encoder, decoder, execution=self.execution, rngs=rngs)

    @property
    def trainable(self) -> nnx.filterlib.Filter:
        return is_adapter if self.lora.rank else nnx.Param

    def initial_weights(self, targets: Arrays) -> Arrays:
        if self.read_pretrained is None:
            return {}
        return self.read_pretrained({n: x for n, x in targets.items() if not n.endswith(FACTORS)})

    def loss(self, model: T5, batch: Mapping[str, jax.Array], key: jax.Array | None) -> Loss:
        hidden = model.hidden_states(
            batch["input_ids"],
            batch["decoder_input_ids"],
            batch["input_segment_ids"],
            batch["decoder_segment_ids"],
            dropout_key=key,
        )
        weights = (batch["decoder_segment_ids"] != 0).astype(jnp.float32)

        def sums_of(hidden: jax.Array, targets: jax.Array, weights: jax.Array) -> LossSums:
            logits = model.logits(hidden)
            return loss_sums(logits, targets, weights, self.z_loss, self.label_smoothing)

        with jax.named_scope("logits_and_loss"):
            sums = in_chunks(sums_of, self.loss_chunks, hidden, batch["target_ids"], weights)
        metrics = {"loss": sums.cross_entropy}
        if key is not None:
            metrics["tokens"] = weights.sum() + jnp.count_nonzero(batch["input_segment_ids"])
        return Loss(sums.objective, weights.sum(), metrics)
