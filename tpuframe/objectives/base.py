"""The base of every objective. As it stands it is `seq2seq`: write the target, given the input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tpuframe.config import Section
from tpuframe.data.converter import FeatureConverter
from tpuframe.data.features import DOCUMENT_FIELDS, PAIR_FIELDS, Sequences
from tpuframe.data.features import FeatureGroup as FeatureGroup
from tpuframe.data.features import Field as Field
from tpuframe.data.framing import Framing as Framing
from tpuframe.data.ragged import Ragged as Ragged

if TYPE_CHECKING:
    import jax

    from tpuframe.models.family import TextModel
    from tpuframe.objectives.context import LossContext
    from tpuframe.training.gradients import Microbatches
    from tpuframe.training.task import Loss, Rollout


class ObjectiveSettings(Section):
    """A top-level section of the config, such as `dpo`, that only one objective reads."""


class Objective(FeatureConverter):
    """What a run learns: the fields of a record, the features of a batch, and the loss.

    Subclass it, override what differs from teacher forcing on pairs, and name the subclass in
    `data.objective`. docs/architecture.md has a whole example.
    """

    fields: ClassVar[tuple[Field, ...]] = PAIR_FIELDS
    #: The name of this objective's own section of the config, if it has one.
    section: ClassVar[str | None] = None
    #: That section. Only the objective that computes the loss has it, not those of input workers.
    settings: Any = None
    #: Whether `loss` compares with the model as it started, which is then `context.frozen`.
    needs_reference: bool = False
    #: Whether the run keeps only the model's encoder, and trains its vectors.
    trains_embedder: ClassVar[bool] = False

    def feature_groups(self, input_length: int, target_length: int) -> tuple[FeatureGroup, ...]:
        return (
            FeatureGroup("input_segment_ids", input_length, ("input_ids",)),
            FeatureGroup("decoder_segment_ids", target_length, ("decoder_input_ids", "target_ids")),
        )

    def features(self, examples: Sequences, framing: Framing) -> Sequences:
        return {
            "input_ids": examples["input"],
            "decoder_input_ids": framing.decoder_inputs(examples["target"]),
            "target_ids": examples["target"],
        }

    def loss(self, model: TextModel, batch: Mapping[str, jax.Array], context: LossContext) -> Loss:
        """Sums over a batch of [rows, length] features. It is traced, for training and evaluation.

        The trainer divides the total and each metric by the weight of the whole global batch.
        """
        return context.cross_entropy(model, batch)

    def rollout(self) -> Rollout | None:
        """What samples from the current model before a step, if anything does."""
        return None

    def before_microbatches(self, microbatches: Microbatches) -> Mapping[str, jax.Array]:
        """The step's batch, to which a loss that spans the microbatches may add arrays.

        `microbatches.map` takes a function with the arguments of `loss`.
        """
        return microbatches.batch

    def packed_groups(self) -> tuple[FeatureGroup, ...]:
        """The groups whose rows the model computes, at the configured lengths."""
        return self.feature_groups(*self.data.lengths())

    def stack_lengths(self, lengths: Sequence[int]) -> tuple[int, int]:
        """The positions that the encoder and the decoder compute for one row, for cost estimates.

        `lengths` are those of the feature groups. By default, the encoder reads only the first.
        """
        return lengths[0], sum(lengths[1:])

    def mixes_with(self, other: FeatureConverter) -> bool:
        has_same_loss = type(self).loss is getattr(type(other), "loss", None)
        return has_same_loss and super().mixes_with(other)

    @property
    def spans_microbatches(self) -> bool:
        return type(self).before_microbatches is not Objective.before_microbatches

    @property
    def has_own_loss(self) -> bool:
        return type(self).loss is not Objective.loss


class DocumentObjective(Objective):
    """Teacher forcing on inputs and targets that `examples` cuts out of running text."""

    fields = DOCUMENT_FIELDS
    prompt = "input"
    reference = "target"
