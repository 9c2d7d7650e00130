"""Group relative policy optimisation (GRPO): make an input's better-rewarded outputs more likely.

Before each step, the model samples a group of outputs for each input, and the host rewards them.
`tasks/text/rewards.py` has the host's part.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax.experimental.multihost_utils import process_allgather

from tpuframe.config import NonNegativeFloat, PositiveFloat
from tpuframe.data.features import Sequences
from tpuframe.generation.batching import bucket
from tpuframe.generation.sampling import Outputs, sample_outputs
from tpuframe.objectives.base import FeatureGroup, Field, Framing, Objective, ObjectiveSettings
from tpuframe.objectives.context import LossContext
from tpuframe.training.task import Loss, Rollout

_GroupSize = Annotated[int, pydantic.Field(ge=2, le=1024, description="a whole number, 2 to 1024")]
_Batch = Mapping[str, jax.Array]
# A record's 64-bit key travels in a batch as two int32 features.
_KEY_HALVES = ("record_key_low", "record_key_high")
_OUTPUT_FEATURES = ("output_ids", "output_shifted", "output_segment_ids")
_SHORTEST, _SHORTEST_ON_A_TPU = 16, 128

Rewarder = Callable[[int, list[int], list[list[np.ndarray]]], np.ndarray]
"""From the step, each row's record key and each output's ids to the rewards, [rows, group]."""


@dataclasses.dataclass(frozen=True)
class GrpoConfig(ObjectiveSettings):
    reward: str = "chrf"
    """A metric's name, or `package.module:function`, called as `function(outputs, records)`."""
    group_size: _GroupSize = 8
    kl_weight: NonNegativeFloat = 0.04
    """The penalty for leaving the starting model. With 0, that model is neither kept nor run."""
    temperature: PositiveFloat = 1.0
    """Of the distribution that is sampled and trained."""


class GRPO(Objective):
    fields = (Field("input", "input"), Field("target", "record"))
    section = "grpo"
    settings: GrpoConfig

    @property
    def needs_reference(self) -> bool:  # type: ignore[override]
        return self.settings.kl_weight > 0

    def feature_groups(self, input_length: int, target_length: int) -> tuple[FeatureGroup, ...]:
        return (FeatureGroup("input_segment_ids", input_length, ("input_ids",), _KEY_HALVES),)

    def features(self, examples: Sequences, framing: Framing) -> Sequences:
        inputs, halves = examples["input"], examples["target"].values.view("<i4").reshape(-1, 2)
        keys = {name: inputs.filled_with(halves[:, i]) for i, name in enumerate(_KEY_HALVES)}
        return {"input_ids": inputs, **keys}

    def stack_lengths(self, lengths: Sequence[int]) -> tuple[int, int]:
        return lengths[0], self.settings.group_size * self.data.lengths()[1]

    def rollout(self) -> "GroupSamples":
        return GroupSamples(self.settings, self.data.lengths()[1])

    def loss(self, model: Any, batch: _Batch, context: LossContext) -> Loss:
        """Each sample is used for one update, so PPO's ratio is 1 and there is nothing to clip."""
        inputs = batch["input_ids"], batch["input_segment_ids"]
        outputs = Outputs(*(batch[name] for name in _OUTPUT_FEATURES))
        lengths, temperature = outputs.segment_ids.sum(-1), self.settings.temperature

        # Tokens are summed, not averaged, or each token of a long output would count for less.
        log_probs = context.output_log_probs(model, *inputs, outputs, temperature)
        losses = -batch["advantages"] * log_probs.sum(-1)  # [rows, group]
        of_outputs = {"reward": batch["rewards"], "length": lengths}
        if self.needs_reference:
            gap = context.output_log_probs(context.frozen, *inputs, outputs, temperature)
            gap -= log_probs
            divergence = jnp.sum(jnp.expm1(gap) - gap, axis=-1)  # It estimates the KL, and is >= 0.
            losses += self.settings.kl_weight * divergence
            of_outputs["kl"] = divergence / lengths

        sums = {name: values.sum() for name, values in of_outputs.items()}
        sums["tokens"] = lengths.sum() + jnp.count_nonzero(batch["input_segment_ids"])
        return Loss(losses.sum(), losses.size, sums)


def advantages(rewards: np.ndarray) -> np.ndarray:
    """How much better each output is than the mean of its group, for [rows, group] rewards.

    The whole batch shares one scale. That makes a reward's unit irrelevant, and unlike a scale for
    each group it does not blow up a group whose rewards hardly differ.
    """
    relative = rewards - rewards[:, :1]  # Exactly 0 for equal rewards, whose mean may be rounded.
    relative -= relative.mean(axis=1, keepdims=True)
    return relative / (relative.std() or 1)


@dataclasses.dataclass(frozen=True)
class GroupSamples(Rollout):
    """Turns a batch of inputs into one of rewarded outputs."""

    settings: GrpoConfig
    length: int
    rewarder: Rewarder | None = None
    """None where the step is only planned."""

    def sample(self, model: Any, batch: _Batch, key: jax.Array) -> _Batch:
        inputs = {name: batch[name] for name in ("input_ids", "input_segment_ids")}
        count, temperature = self.settings.group_size, self.settings.temperature
        outputs = sample_outputs(
            model,
            inputs["input_ids"],
            inputs["input_segment_ids"],
            key,
            count=count,
            length=self.length,
            temperature=temperature,
        )
        unknown = dict.fromkeys(("rewards", "advantages"), jnp.zeros(outputs.ids.shape[:2]))
        return inputs | dict(zip(_OUTPUT_FEATURES, outputs, strict=True)) | unknown

    def step_batch(self, step: int, batch: _Batch, sample: Callable[[_Batch], _Batch]) -> _Batch:
        assert self.rewarder is not None
        on_devices = sample(batch)
        sampled, halves = process_allgather((on_devices, [batch[x] for x in _KEY_HALVES]), True)
        keys = np.stack([half[:, 0] for half in halves], axis=1).view("<i8").ravel().tolist()
        lengths = sampled["output_segment_ids"].sum(-1)
        ids = [
            [output[:length] for output, length in zip(*row, strict=True)]
            for row in zip(sampled["output_ids"], lengths, strict=True)
        ]
        rewards = self.rewarder(step, keys, ids)
        sampled |= {"rewards": np.float32(rewards), "advantages": np.float32(advantages(rewards))}

        # The step computes on no more padding than a few lengths allow. Each is compiled once.
        is_tpu = next(iter(batch["input_ids"].devices())).platform == "tpu"
        for name, values in sampled.items():
            if name.startswith(("input_", "output_")):
                longest = sampled[name.partition("_")[0] + "_segment_ids"].sum(-1).max()
                width = bucket(int(longest), _SHORTEST_ON_A_TPU if is_tpu else _SHORTEST)
                sampled[name] = values[..., :width]
        return {
            name: jax.make_array_from_callback(x.shape, on_devices[name].sharding, x.__getitem__)
            for name, x in sampled.items()
        }
