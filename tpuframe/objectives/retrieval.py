"""What `contrastive` and `rerank` share: examples of a query, a positive and some negatives."""

import abc
import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpuframe.data.config import SourceConfig
from tpuframe.data.features import Sequences
from tpuframe.data.ragged import positions_in
from tpuframe.data.templates import Template
from tpuframe.data.text_lists import TextLists
from tpuframe.data.text_rows import TEXT_LENGTHS, row_group
from tpuframe.objectives.base import FeatureGroup, Field, Framing, Objective, Ragged
from tpuframe.parallel.sharding import constrain

_NO_TEXT = Template(("",), ())


class RetrievalObjective(Objective):
    """An example is a list of texts for the encoder, and a step packs the texts of all examples.

    Beside the packed rows, a batch has two [examples, texts] arrays. `text_segment_ids` is 0 where
    an example has no more texts, and `text_keys` is equal for equal texts.
    """

    fields = (Field("input", "text"), Field("target", "texts"), Field("negative", "texts"))
    prompt = reference = None
    #: Further integer features with one value for each token.
    token_features: tuple[str, ...] = ()

    @abc.abstractmethod
    def openings(self, prefix: str) -> tuple[str, str]:
        """What precedes a query and a document. They are tokenised with it, as one text."""

    @abc.abstractmethod
    def framed(
        self, queries: Ragged, positives: Ragged, negatives: TextLists, framing: Framing
    ) -> Sequences:
        """Each example's texts as the encoder reads them, cut to fit. The negatives come last."""

    @property
    @abc.abstractmethod
    def texts_per_example(self) -> int:
        """The most texts in one example."""

    @property
    @abc.abstractmethod
    def row_length(self) -> int:
        """The most tokens in one of those texts."""

    @property
    def most_negatives(self) -> int:
        return self.data.max_negatives if self.data.has_negatives else 0

    def template(self, name: str, entry: SourceConfig) -> Template:
        if name == "negative" and not (entry.negative_field or self.data.negative_field):
            return _NO_TEXT
        template = super().template(name, entry)
        of_query, of_document = self.openings(
            self.data.prefix if entry.prefix is None else entry.prefix
        )
        first, *others = template.literals
        opening = of_query if name == "input" else of_document
        return dataclasses.replace(template, literals=(opening + first, *others))

    def examples(self, fields: Sequences, framing: Framing, rng: np.random.Generator) -> Sequences:
        """One for each of a record's positives, with a fresh draw of the record's negatives."""
        positives, negatives = lists_of(fields["target"]), lists_of(fields["negative"])
        order = np.arange(len(positives.texts))
        if positives.counts.max(initial=0) > 1:  # Or one query would fill a whole batch.
            order = rng.permutation(order)
        records = positives.owners[order]
        drawn = negatives.sample(records, self.most_negatives, rng)
        queries = fields["input"].take(records)
        return self.framed(queries, positives.texts.take(order), drawn, framing)

    def feature_groups(self, input_length: int, target_length: int) -> tuple[FeatureGroup, ...]:
        texts = self.texts_per_example
        return (
            FeatureGroup(
                "input_segment_ids", texts * self.row_length, ("input_ids",), self.token_features
            ),
            FeatureGroup("text_segment_ids", texts, (), (TEXT_LENGTHS, "text_keys")),
        )

    def features(self, examples: Sequences, framing: Framing) -> Sequences:
        lists = TextLists.joined([lists_of(x) for x in examples.values()])
        keys = np.array([zlib.crc32(ids.tobytes()) for ids in lists.texts], np.uint32)
        return {
            "input_ids": lists,
            TEXT_LENGTHS: Ragged.from_lengths(lists.texts.lengths, lists.counts),
            "text_keys": Ragged.from_lengths(keys.view(np.int32), lists.counts),
        }

    def packed_groups(self) -> tuple[FeatureGroup, ...]:
        return (row_group(super().packed_groups()),)

    def stack_lengths(self, lengths: Sequence[int]) -> tuple[int, int]:
        return lengths[0], 0

    def identity(self) -> dict[str, Any]:
        return {"data.max_negatives": self.most_negatives}


def lists_of(sequences: Ragged) -> TextLists:
    """A field that is not a list counts as a list of one text."""
    return sequences if isinstance(sequences, TextLists) else TextLists.of(sequences)


def text_numbers(features: Sequences) -> tuple[np.ndarray, np.ndarray]:
    """For each token of `input_ids`: which of its example's texts it is in, and where in that."""
    lengths = features[TEXT_LENGTHS]
    return np.repeat(positions_in(lengths.lengths), lengths.values), positions_in(lengths.values)


def by_example(values: jax.Array, batch: Mapping[str, jax.Array]) -> jax.Array:
    """Moves [rows, texts in a row, ...] values to [examples, texts, ...]. An absent text gets 0."""
    shape, segments = batch["text_keys"].shape, jnp.arange(1, values.shape[1] + 1)
    belongs = batch["input_segment_ids"][:, None, :] == segments[:, None]
    places = jnp.where(belongs, batch["places"][:, None, :], -1).max(axis=2)
    flat = values.reshape(-1, *values.shape[2:])
    moved = jax.ops.segment_sum(flat, places.ravel(), num_segments=shape[0] * shape[1])
    moved = moved.reshape(*shape, *values.shape[2:])
    return constrain(moved, "batch", *[None] * (moved.ndim - 1))
