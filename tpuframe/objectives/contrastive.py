"""`contrastive`: an encoder learns to give a query a vector that lies near its positive's."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpuframe.config import PositiveFloat
from tpuframe.data.features import Sequences, Side
from tpuframe.data.framing import never_empty
from tpuframe.data.text_lists import TextLists
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.layers.pooling import text_vectors, unit_length
from tpuframe.objectives.base import Framing, ObjectiveSettings, Ragged
from tpuframe.objectives.context import LossContext
from tpuframe.objectives.retrieval import RetrievalObjective, by_example, lists_of, text_numbers
from tpuframe.parallel.sharding import constrain
from tpuframe.training.gradients import Microbatches
from tpuframe.training.task import Loss

Batch = Mapping[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class ContrastiveConfig(ObjectiveSettings):
    temperature: PositiveFloat = 0.05
    """Cosines are divided by it."""


class Contrastive(RetrievalObjective):
    """Each query picks its positive out of all the positives and negatives of the global batch.

    An example's texts are its query, its positive and then its negatives.
    """

    section = "contrastive"
    trains_embedder = True
    token_features = ("is_prompt",)

    @property
    def texts_per_example(self) -> int:
        return 2 + self.most_negatives

    @property
    def row_length(self) -> int:
        return max(self.data.lengths())

    def default_target_length(self) -> int:
        return self.data.input_length

    def openings(self, prefix: str) -> tuple[str, str]:
        return prefix, self.data.document_prefix or ""

    def overlong(self, fields: Sequences, framing: Framing) -> dict[Side, np.ndarray]:
        def records(name: str, side: Side) -> np.ndarray:
            lists = lists_of(fields[name])
            room = room_for_text(framing.tokenizer, framing.lengths[side])
            return lists.owners[lists.texts.lengths > room]

        documents = np.union1d(records("target", "target"), records("negative", "target"))
        return {"input": records("input", "input"), "target": documents}

    def framed(
        self, queries: Ragged, positives: Ragged, negatives: TextLists, framing: Framing
    ) -> Sequences:
        def frame(texts: Ragged, side: Side) -> Ragged:
            return encoder_inputs(framing.tokenizer, texts, framing.lengths[side])

        return {
            "query": frame(queries, "input"),
            "positive": frame(positives, "target"),
            "negatives": TextLists.of(frame(negatives.texts, "target"), negatives.counts),
        }

    def features(self, examples: Sequences, framing: Framing) -> Sequences:
        features = super().features(examples, framing)
        numbers, positions = text_numbers(features)
        lengths = [prompt_length(framing.tokenizer, x) for x in self.openings(framing.prefix)]
        is_prompt = positions < np.where(numbers == 0, *lengths)
        return {**features, "is_prompt": Ragged(is_prompt, features["input_ids"].offsets)}

    def before_microbatches(self, microbatches: Microbatches) -> Batch:
        """The first half of GradCache (Gao and others, 2021).

        It finds every vector without keeping any activations, and the gradient of the whole
        batch's loss with respect to them. `loss` then takes each microbatch's share of that
        gradient back through the encoder.
        """
        batch = microbatches.batch

        def total(vectors: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            losses, hits = query_losses(vectors, batch, self.settings.temperature, microbatches)
            return losses.sum(), (losses, hits)

        gradients, (losses, hits) = jax.grad(total, has_aux=True)(microbatches.map(_vectors))
        return {**batch, "vector_gradients": gradients, "losses": losses, "hits": hits}

    def loss(self, model: Any, batch: Batch, context: LossContext) -> Loss:
        if "vector_gradients" not in batch:
            vectors = _vectors(model, batch, context)
            losses, hits = query_losses(vectors, batch, self.settings.temperature)
            total = losses.sum()
        else:
            total, hits = batch["losses"].sum(), batch["hits"]
            if context.dropout_key is not None:
                # A term whose value is 0, and whose gradient at the vectors is the cached one.
                product = jnp.sum(_vectors(model, batch, context) * batch["vector_gradients"])
                total += product - jax.lax.stop_gradient(product)
        queries = jnp.count_nonzero(batch["text_segment_ids"][:, 0])
        return Loss(total, queries, {"accuracy": hits.sum()})


def room_for_text(tokenizer: Tokenizer, length: int) -> int:
    """How many tokens of a text, its prefix included, fit in an input of `length`."""
    return length - len(tokenizer.input_start) - len(tokenizer.input_end)


def encoder_inputs(tokenizer: Tokenizer, texts: Ragged, length: int) -> Ragged:
    """Tokenised texts, cut to fit and with the tokenizer's special tokens around them."""
    cut = texts.truncate(room_for_text(tokenizer, length))
    return never_empty(cut.wrap(tokenizer.input_start, tokenizer.input_end), tokenizer)


def prompt_length(tokenizer: Tokenizer, prefix: str) -> int:
    """How many of an input's first tokens count as its prompt, as in sentence-transformers."""
    own = tokenizer.encode(prefix, sentinels=True)
    return len(tokenizer.input_start) + len(own) if prefix else 0


def _vectors(model: Any, batch: Batch, context: LossContext) -> jax.Array:
    """float32 [examples, texts, width], each of length 1."""
    states, segment_ids = context.encode(model, batch["input_ids"], batch["input_segment_ids"])
    is_prompt = batch["is_prompt"] != 0
    vectors = text_vectors(model, states, segment_ids, is_prompt, context.examples_per_row)
    return unit_length(by_example(vectors, batch))


@jax.named_scope("logits_and_loss")
def query_losses(
    vectors: jax.Array, batch: Batch, temperature: float, microbatches: Microbatches | None = None
) -> tuple[jax.Array, jax.Array]:
    """Each query's cross entropy, and whether its positive came first: two [examples] arrays.

    With `microbatches`, only the scores of one microbatch's queries exist at a time.
    """
    keys, is_present = batch["text_keys"], batch["text_segment_ids"] != 0
    count, documents_each = len(keys), keys.shape[1] - 1
    documents = constrain(vectors[:, 1:].reshape(-1, vectors.shape[2]), None, None)
    # Equal positives get one number. A document that is nobody's positive gets `count`.
    positives, document_keys = jnp.sort(keys[:, 1]), keys[:, 1:].ravel()
    numbers = jnp.searchsorted(positives, document_keys, method="sort")
    numbers = jnp.where(positives.at[numbers].get(mode="clip") == document_keys, numbers, count)

    def losses_of(queries: jax.Array, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        # A query may come several times with different positives, and all of those are its own.
        is_same_query = keys[:, :1] == keys[indices, 0]  # [examples, queries]
        owns = jax.ops.segment_max(is_same_query, numbers[::documents_each], count + 1)
        is_label = jnp.arange(len(documents)) == indices[:, None] * documents_each
        is_negative = is_present[:, 1:].ravel() & ~owns[numbers].T  # [queries, documents]
        scores = jnp.einsum("qw,dw->qd", queries, documents, precision="highest") / temperature
        scores = jnp.where(is_label | is_negative, scores, -jnp.inf)
        own = jnp.where(is_label, scores, 0).sum(axis=1)
        return jax.nn.logsumexp(scores, axis=1) - own, own >= scores.max(axis=1)

    queries = vectors[:, 0], jnp.arange(count)
    if microbatches is None:
        losses, hits = losses_of(*queries)
    else:
        in_turn = jax.checkpoint(lambda part: losses_of(*part))
        losses, hits = microbatches.join(jax.lax.map(in_turn, microbatches.split(queries)))
    return jnp.where(is_present[:, 0], losses, 0), hits & is_present[:, 0]
