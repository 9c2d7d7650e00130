"""Distillation: the model learns a frozen teacher's distribution over each target token."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import pydantic

from tpuframe.config import PositiveFloat, Problem
from tpuframe.generation.sampling import sample_outputs
from tpuframe.layers.loss import token_losses
from tpuframe.objectives.base import FeatureGroup, Objective, ObjectiveSettings
from tpuframe.objectives.context import LossContext
from tpuframe.training.task import Loss, Rollout

_Share = Annotated[float, pydantic.Field(ge=0, le=1, description="a number from 0 to 1")]
_Batch = Mapping[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class DistillConfig(ObjectiveSettings):
    teacher: str | None = None
    """A run directory, a Hugging Face folder or a hub name, with the student's tokenizer."""
    temperature: PositiveFloat = 1.0
    weight: _Share = 1.0
    """The teacher's share of the loss. The rest is the cross entropy of the targets."""
    on_policy: _Share = 0.0
    """The share of steps whose targets the student samples."""
    teacher_architecture: dict[str, Any] | None = dataclasses.field(default=None, hash=False)
    """A run writes it out, so that it resumes without the teacher's files."""

    def problems(self) -> Iterator[Problem]:
        if self.teacher is None and (self.temperature, self.weight, self.on_policy) != (1, 1, 0):
            yield "teacher", "is not set, so the other settings of distill would do nothing."
        if self.on_policy and not self.weight:
            yield "weight", "is 0, so nothing would correct the student's own samples; raise it."


class Distillation(Objective):
    """Replaces the loss of `taught`, which is any objective that trains by teacher forcing."""

    section = "distill"
    settings: DistillConfig

    def __init__(self, taught: Objective) -> None:
        super().__init__(taught.data)
        self.taught = taught

    @property
    def prompt(self) -> str | None:
        return self.taught.prompt

    @property
    def reference(self) -> str | None:
        return self.taught.reference

    def feature_groups(self, input_length: int, target_length: int) -> tuple[FeatureGroup, ...]:
        return self.taught.feature_groups(input_length, target_length)

    def rollout(self) -> Rollout | None:
        return OwnSamples(self.settings.on_policy) if self.settings.on_policy else None

    def loss(self, model: Any, batch: _Batch, context: LossContext) -> Loss:
        teacher, temperature = context.frozen, self.settings.temperature

        def losses_of(
            hidden: jax.Array, teacher_hidden: jax.Array, targets: jax.Array
        ) -> tuple[jax.Array, ...]:
            """For one chunk of tokens, so that neither model's logits are ever whole."""
            logits = model.logits(hidden)
            taught = jax.lax.stop_gradient(teacher.logits(teacher_hidden))
            divergence = _kl_divergence(taught / temperature, logits / temperature)
            smoothed, cross_entropy = token_losses(logits, targets, 0, context.label_smoothing)
            z_loss = context.z_loss * jnp.square(jax.nn.logsumexp(logits, axis=-1))
            return divergence, cross_entropy, smoothed - cross_entropy, z_loss

        hidden = context.hidden_states(model, batch)
        teachers_batch = _with_start_id(batch, model, teacher)
        teacher_hidden = context.without_dropout().hidden_states(teacher, teachers_batch)
        losses = context.map_tokens(
            losses_of, [model, teacher], hidden, teacher_hidden, batch["target_ids"]
        )
        is_real = batch["decoder_segment_ids"] != 0
        divergence, cross_entropy, smoothing, z_loss = (x.sum(where=is_real) for x in losses)

        # The factor T**2 keeps the size of the gradient about the same at any temperature.
        weight = self.settings.weight
        loss = weight * temperature**2 * divergence + (1 - weight) * cross_entropy
        metrics = {"loss": loss, "kl": divergence, "cross_entropy": cross_entropy}
        return Loss(loss + (1 - weight) * smoothing + z_loss, is_real.sum(), metrics)


@dataclasses.dataclass(frozen=True)
class OwnSamples(Rollout):
    """In a share of the steps, the student's own outputs replace the targets, as in GKD."""

    share: float

    def step_batch(self, step: int, batch: _Batch, sample: Callable[[_Batch], _Batch]) -> _Batch:
        is_due = math.floor(step * self.share) > math.floor((step - 1) * self.share)
        return sample(batch) if is_due else batch

    def sample(self, model: Any, batch: _Batch, key: jax.Array) -> _Batch:
        inputs = batch["input_ids"], batch["input_segment_ids"]
        outputs = sample_outputs(model, *inputs, key, count=1, length=batch["target_ids"].shape[1])
        return {
            **batch,
            "target_ids": outputs.ids[:, 0],
            "decoder_input_ids": outputs.decoder_input_ids[:, 0],
            "decoder_segment_ids": outputs.segment_ids[:, 0],
        }


def _kl_divergence(teacher_logits: jax.Array, logits: jax.Array) -> jax.Array:
    """KL(teacher, student) for each token of [rows, length, vocabulary] logits.

    The two tables may have different numbers of spare rows after the tokenizer's ids. The student
    learns to give no probability to those that the teacher lacks.
    """
    shared = min(teacher_logits.shape[-1], logits.shape[-1])
    taught = jax.nn.log_softmax(teacher_logits[..., :shared])
    learned = jax.nn.log_softmax(logits)[..., :shared]
    return jnp.sum(jnp.exp(taught) * (taught - learned), axis=-1)


def _with_start_id(batch: _Batch, student: Any, teacher: Any) -> _Batch:
    """Two models with one tokenizer may still start their decoders with different ids."""
    start = teacher.config.token_ids.start
    if start == student.config.token_ids.start:
        return batch
    is_first = jnp.diff(batch["decoder_segment_ids"], prepend=0) > 0
    return {**batch, "decoder_input_ids": jnp.where(is_first, start, batch["decoder_input_ids"])}
