"""Texts to vectors, with a model's own pooling, dense layers and prefixes."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpuframe.data import DataConfig, Tokenizer
from tpuframe.errors import DataError
from tpuframe.generation.batching import FIRST_BUCKET, for_host
from tpuframe.generation.scoring import map_inputs
from tpuframe.layers.pooling import text_vectors
from tpuframe.objectives.contrastive import encoder_inputs, prompt_length, room_for_text


@dataclasses.dataclass(frozen=True)
class TextScorer:
    """What an embedder and a reranker share."""

    data: DataConfig
    tokenizer: Tokenizer
    batch_size: int
    compiler_options: Mapping[str, Any] | None = None
    #: How many texts each message applies to.
    warnings: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    #: An embedder pads its texts to at least this length.
    shortest: int = FIRST_BUCKET

    def check_lengths(
        self, lengths: np.ndarray, room: int, limit: int, where: Sequence[str] | None
    ) -> None:
        """Counts the inputs that will be cut to `limit`, or refuses the first of them."""
        overlong = np.flatnonzero(lengths > room)
        if len(overlong) and self.data.overlong == "error":
            first = overlong[0]
            raise DataError(
                f"{where[first] if where else f'input {first + 1}'}: {lengths[first]} tokens do "
                f"not fit in {room}. Raise data.input_length, or set data.overlong=truncate."
            )
        self.warnings[f"inputs are cut to fit data.input_length={limit}"] += len(overlong)


class Embedder(TextScorer):
    """Each method gives float32 [texts, width]. `where` names each text's place, for errors."""

    def queries(
        self, model: Any, texts: Sequence[str], where: Sequence[str] | None = None
    ) -> np.ndarray:
        return self.vectors(model, texts, self.data.prefix, where)

    def documents(
        self, model: Any, texts: Sequence[str], where: Sequence[str] | None = None
    ) -> np.ndarray:
        return self.vectors(model, texts, self.data.document_prefix or "", where)

    def vectors(
        self, model: Any, texts: Sequence[str], prefix: str, where: Sequence[str] | None = None
    ) -> np.ndarray:
        tokenizer, limit = self.tokenizer, text_limit(self.data)
        # As in sentence-transformers, the prefix and the text are tokenised as one.
        encoded = tokenizer.encode_many([prefix + text for text in texts], sentinels=True)
        self.check_lengths(encoded.lengths, room_for_text(tokenizer, limit), limit, where)
        inputs, static = encoder_inputs(tokenizer, encoded, limit), prompt_length(tokenizer, prefix)
        options = self.batch_size, self.compiler_options, self.shortest
        return map_inputs(model, _vectors, static, list(inputs), *options)


def text_limit(data: DataConfig) -> int:
    """An embedder has one limit. That of a run which trains one is the longer of its two."""
    return max(data.lengths()) if data.objective == "contrastive" else data.input_length


def _vectors(model: Any, prompt: int, inputs: jax.Array, segment_ids: jax.Array) -> jax.Array:
    is_prompt = jnp.broadcast_to(jnp.arange(inputs.shape[1]) < prompt, inputs.shape)
    states = model.encode(inputs, segment_ids)
    return for_host(text_vectors(model, states, segment_ids, is_prompt)[:, 0])
