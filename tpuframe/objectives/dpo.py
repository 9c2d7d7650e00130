"""Direct preference optimisation (DPO): prefer each input's chosen output to its rejected one."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpuframe.config import NonNegativeFloat, PositiveFloat
from tpuframe.data.features import Sequences
from tpuframe.generation.sampling import Outputs
from tpuframe.objectives.base import FeatureGroup, Field, Framing, Objective, ObjectiveSettings
from tpuframe.objectives.context import LossContext
from tpuframe.training.task import Loss

_OUTPUTS = ("chosen", "rejected")


@dataclasses.dataclass(frozen=True)
class DpoConfig(ObjectiveSettings):
    beta: PositiveFloat = 0.1
    """The larger it is, the nearer the model stays to where it started."""
    sft_weight: NonNegativeFloat = 0.0
    """Adds this much of the chosen output's cross entropy, a mean over its tokens."""


class DPO(Objective):
    fields = (Field("input", "input"), Field("chosen", "target"), Field("rejected", "target"))
    section = "dpo"
    settings: DpoConfig
    needs_reference = True
    left_out_because = "the chosen and the rejected output are equal"

    def feature_groups(self, input_length: int, target_length: int) -> tuple[FeatureGroup, ...]:
        outputs = [
            FeatureGroup(f"{name}_segment_ids", target_length, (f"{name}_shifted", f"{name}_ids"))
            for name in _OUTPUTS
        ]
        return (FeatureGroup("input_segment_ids", input_length, ("input_ids",)), *outputs)

    def features(self, examples: Sequences, framing: Framing) -> Sequences:
        pairs = zip(examples["chosen"], examples["rejected"], strict=True)
        kept = np.flatnonzero([not np.array_equal(*pair) for pair in pairs])
        features = {"input_ids": examples["input"].take(kept)}
        for name in _OUTPUTS:
            features[f"{name}_ids"] = ids = examples[name].take(kept)
            features[f"{name}_shifted"] = framing.decoder_inputs(ids)
        return features

    def stack_lengths(self, lengths: Sequence[int]) -> tuple[int, int]:
        return lengths[0], 2 * max(lengths[1:])

    def loss(self, model: Any, batch: Mapping[str, jax.Array], context: LossContext) -> Loss:
        inputs = batch["input_ids"], batch["input_segment_ids"]
        outputs = Outputs(*(_both(batch, x) for x in ("ids", "shifted", "segment_ids")))

        def by_pair(of_tokens: jax.Array) -> list[jax.Array]:
            """From [rows, 2, length] to the chosen and the rejected sums, [rows, pairs] each."""
            segment_ids = outputs.segment_ids
            return [context.sum_by_example(of_tokens[:, i], segment_ids[:, i]) for i in (0, 1)]

        log_probs = context.output_log_probs(model, *inputs, outputs)
        at_start = context.output_log_probs(context.frozen, *inputs, outputs)
        chosen_reward, rejected_reward = by_pair(self.settings.beta * (log_probs - at_start))
        margin = chosen_reward - rejected_reward
        chosen_length = by_pair(jnp.ones_like(log_probs))[0]
        of_pairs = {
            "loss": -jax.nn.log_sigmoid(margin),
            "chosen_reward": chosen_reward,
            "rejected_reward": rejected_reward,
            "margin": margin,
            "accuracy": margin > 0,
            "cross_entropy": -by_pair(log_probs)[0] / jnp.maximum(chosen_length, 1),
        }
        weights = context.example_weights(batch["input_segment_ids"])
        sums = {name: jnp.sum(values * weights) for name, values in of_pairs.items()}
        total = sums["loss"] + self.settings.sft_weight * sums["cross_entropy"]
        return Loss(total, weights.sum(), sums)


def _both(batch: Mapping[str, jax.Array], feature: str) -> jax.Array:
    """A feature of the two outputs as [rows, 2, length], so that the decoder runs only once."""
    arrays = [batch[f"{name}_{feature}"] for name in _OUTPUTS]
    length = max(x.shape[1] for x in arrays)
    return jnp.stack([jnp.pad(x, [(0, 0), (0, length - x.shape[1])]) for x in arrays], axis=1)
