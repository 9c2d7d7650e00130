"""`rerank`: a model reads a query together with each document, and learns which is relevant.

The inputs and the score are monoT5's (Nogueira and others, 2020), and the loss is listwise.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpuframe.config import Problem
from tpuframe.data.features import Sequences, Side
from tpuframe.data.text_lists import TextLists, end_to_end
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.errors import ConfigError, UserError
from tpuframe.objectives.base import FeatureGroup, Framing, Ragged
from tpuframe.objectives.context import LossContext
from tpuframe.objectives.retrieval import RetrievalObjective, by_example, lists_of
from tpuframe.training.task import Loss

# An input is "Query: ... Document: ... Relevant:". Its three parts are tokenised apart, so that
# the document can be cut. Each starts a word, so their tokens are those of the whole text.
BEFORE_QUERY, BEFORE_DOCUMENT, _CLOSING = "Query: ", " Document: ", " Relevant:"
_ANSWERS = ("true", "false")


class Rerank(RetrievalObjective):
    """Each query picks its positive out of its own positive and negatives.

    An example's texts are the input for its positive, and then those for its negatives.
    """

    @property
    def texts_per_example(self) -> int:
        return 1 + self.most_negatives

    @property
    def row_length(self) -> int:
        return self.data.input_length

    def openings(self, prefix: str) -> tuple[str, str]:
        return prefix + BEFORE_QUERY, BEFORE_DOCUMENT

    def problems(self, lengths: tuple[int, int], num_sentinels: int) -> Iterator[Problem]:
        if not self.data.has_negatives:
            yield "negative_field", "is not set; name the field with each query's wrong documents"

    def overlong(self, fields: Sequences, framing: Framing) -> dict[Side, np.ndarray]:
        documents = TextLists.joined([lists_of(fields[name]) for name in ("target", "negative")])
        lengths = fields["input"].lengths[documents.owners] + documents.texts.lengths
        room = room_for_pair(framing.tokenizer, framing.lengths["input"])
        return {"input": np.unique(documents.owners[lengths > room])}

    def framed(
        self, queries: Ragged, positives: Ragged, negatives: TextLists, framing: Framing
    ) -> Sequences:
        def frame(queries: Ragged, documents: Ragged) -> Ragged:
            return pair_inputs(framing.tokenizer, queries, documents, framing.lengths["input"])

        wrong = frame(queries.take(negatives.owners), negatives.texts)
        return {
            "positive": frame(queries, positives),
            "negatives": TextLists.of(wrong, negatives.counts),
        }

    def feature_groups(self, input_length: int, target_length: int) -> tuple[FeatureGroup, ...]:
        answers = FeatureGroup("answer_segment_ids", len(_ANSWERS), (), ("answer_ids",))
        return (*super().feature_groups(input_length, target_length), answers)

    def features(self, examples: Sequences, framing: Framing) -> Sequences:
        answers = Ragged.from_lengths(np.array(answer_ids(framing.tokenizer)), [len(_ANSWERS)])
        for_each = answers.take(np.zeros(len(examples["positive"]), np.int64))
        return {**super().features(examples, framing), "answer_ids": for_each}

    def loss(self, model: Any, batch: Mapping[str, jax.Array], context: LossContext) -> Loss:
        encoded = context.encode(model, batch["input_ids"], batch["input_segment_ids"])
        # The decoder has one position for each input of a row.
        shape = len(batch["input_ids"]), context.examples_per_row
        segment_ids = jnp.broadcast_to(jnp.arange(1, shape[1] + 1), shape)
        starts = jnp.full(shape, model.config.token_ids.start)
        hidden = context.decode(model, encoded, starts, segment_ids)
        answers = batch["answer_ids"].max(axis=0)  # Rows of padding hold zeros.
        answers = jnp.broadcast_to(answers, (*shape, len(_ANSWERS)))
        scores = context.map_tokens(functools.partial(relevance, model), [model], hidden, answers)
        scores = by_example(scores, batch)  # [examples, texts]

        keys, is_present = batch["text_keys"], batch["text_segment_ids"] != 0
        is_negative = is_present & (keys != keys[:, :1])
        scores = jnp.where(is_negative | (jnp.arange(keys.shape[1]) == 0), scores, -jnp.inf)
        losses = jax.nn.logsumexp(scores, axis=1) - scores[:, 0]
        hits = (scores[:, 0] >= scores.max(axis=1)) & is_present[:, 0]
        return Loss(losses.sum(), is_present[:, 0].sum(), {"accuracy": hits.sum()})


def relevance(model: Any, hidden: jax.Array, answers: jax.Array) -> jax.Array:
    """The logit of "true" less that of "false", for [rows, length, d_model] decoder outputs.

    The last axis of `answers` holds the two ids.
    """
    logits = model.logits(hidden)
    is_true, is_false = (jnp.arange(logits.shape[-1]) == answers[..., i, None] for i in (0, 1))
    return jnp.sum(logits * is_true - logits * is_false, axis=-1)


def answer_ids(tokenizer: Tokenizer) -> tuple[int, int]:
    """The first tokens of "true" and "false". T5's vocabulary has one token for each word."""
    true, false = (int(tokenizer.encode(word)[0]) for word in _ANSWERS)
    if true == false:
        raise UserError(
            "a reranker compares the first tokens of 'true' and 'false', and this tokenizer gives "
            """both the same one; train with 'data.added_tokens=["true", "false"]'."""
        )
    return true, false


def room_for_pair(tokenizer: Tokenizer, length: int) -> int:
    """How many tokens of a query and a document, with the words before them, fit in `length`."""
    room = length - len(tokenizer.input_start) - len(_closing(tokenizer))
    if room <= len(tokenizer.encode(BEFORE_QUERY + BEFORE_DOCUMENT)):
        message = f"{length} leaves no room for a query and a document; raise it."
        raise ConfigError([("data.input_length", message)])
    return room


def pair_inputs(tokenizer: Tokenizer, queries: Ragged, documents: Ragged, length: int) -> Ragged:
    """One input for each pair, from texts that were tokenised with the words before them.

    In an input that is too long, the document is cut. The query is cut only if it would leave the
    document less than half of the room.
    """
    room = room_for_pair(tokenizer, length)
    of_query = np.minimum(queries.lengths, room - np.minimum(documents.lengths, room // 2))
    of_document = np.minimum(documents.lengths, room - of_query)
    pairs = end_to_end(
        Ragged.from_slices(queries.values, queries.starts, of_query),
        Ragged.from_slices(documents.values, documents.starts, of_document),
    )
    return pairs.wrap(tokenizer.input_start, _closing(tokenizer))


def _closing(tokenizer: Tokenizer) -> list[int]:
    return [*tokenizer.encode(_CLOSING), *tokenizer.input_end]
