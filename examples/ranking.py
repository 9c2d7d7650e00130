"""An objective of your own: prefer one output to another, by a margin, as in SLiC-HF.

Each record has an `input`, a `better` output and a `worse` one. From this folder:

    tpuframe train finetune model.pretrained=google/flan-t5-small \
        data.objective=ranking:Ranking data.train=rankings.jsonl data.eval=held-out.jsonl
    tpuframe eval runs/finetune held-out.jsonl
    tpuframe export runs/finetune my-model
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from tpuframe import Loss
from tpuframe.objectives import FeatureGroup, Field, Framing, LossContext, Objective, Ragged

MARGIN = 1.0
# Without some ordinary likelihood in the loss, both outputs could become unlikely together.
LIKELIHOOD_WEIGHT = 0.1
OUTPUTS = ("better", "worse")


class Ranking(Objective):
    # Evaluation generates from the first input, and compares the text with the first target.
    fields = (Field("input", "input"), Field("better", "target"), Field("worse", "target"))

    def feature_groups(self, input_length: int, target_length: int) -> tuple[FeatureGroup, ...]:
        """Three sequences of different lengths, so each has segment ids of its own."""
        outputs = [
            FeatureGroup(f"{name}_segment_ids", target_length, (f"{name}_shifted", f"{name}_ids"))
            for name in OUTPUTS
        ]
        return (FeatureGroup("input_segment_ids", input_length, ("input_ids",)), *outputs)

    def features(self, examples: Mapping[str, Ragged], framing: Framing) -> dict[str, Ragged]:
        """The fields arrive tokenised, with the prefix and EOS. Packing comes after this."""
        features = {"input_ids": examples["input"]}
        for name in OUTPUTS:
            features[f"{name}_shifted"] = framing.decoder_inputs(examples[name])
            features[f"{name}_ids"] = examples[name]
        return features

    def loss(self, model: Any, batch: Mapping[str, jax.Array], context: LossContext) -> Loss:
        encoded = context.encode(model, batch["input_ids"], batch["input_segment_ids"])

        def log_probs(name: str) -> jax.Array:
            """The log-probability of each example's output: [rows, examples in a row]."""
            segment_ids = batch[f"{name}_segment_ids"]
            hidden = context.decode(model, encoded, batch[f"{name}_shifted"], segment_ids)
            of_tokens = context.token_log_probs(model, hidden, batch[f"{name}_ids"])
            return context.sum_by_example(of_tokens, segment_ids)

        better, worse = map(log_probs, OUTPUTS)
        losses = jnp.maximum(0, MARGIN - (better - worse)) - LIKELIHOOD_WEIGHT * better
        weights = context.example_weights(batch["input_segment_ids"])
        # These are sums. The trainer divides them by the weight, which here counts the examples.
        accuracy = jnp.sum((better > worse) * weights)
        return Loss(jnp.sum(losses * weights), weights.sum(), {"accuracy": accuracy})
