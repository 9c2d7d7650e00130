"""T5 as the trainer sees it."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.layers import Execution
from tpuframe.models.t5.config import T5Config
from tpuframe.models.t5.loss import LossSums, in_chunks, loss_sums
from tpuframe.models.t5.model import T5
from tpuframe.models.t5.specs import SpecName, block_specs
from tpuframe.training.task import Loss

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

    # `Execution.gradient_dtype` does this inside the layers.
    compresses_gradients = True

    def build(self, rngs: nnx.Rngs) -> T5:
        depths = self.config.num_encoder_layers, self.config.num_decoder_layers
        specs = block_specs(self.spec, *depths)
        return T5(self.config, *specs, execution=self.execution, rngs=rngs)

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
