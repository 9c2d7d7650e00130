"""monoT5's score of how relevant a document is to a query."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpuframe.generation.batching import for_host
from tpuframe.generation.scoring import map_inputs
from tpuframe.objectives import rerank
from tpuframe.tasks.text.embedder import TextScorer


class Reranker(TextScorer):
    def scores(
        self,
        model: Any,
        queries: Sequence[str],
        documents: Sequence[str],
        where: Sequence[str] | None = None,
    ) -> np.ndarray:
        """float32 [pairs], for `queries[i]` with `documents[i]`. Higher is more relevant."""
        tokenizer, limit = self.tokenizer, self.data.input_length
        opening = self.data.prefix + rerank.BEFORE_QUERY
        parts = [opening + x for x in queries], [rerank.BEFORE_DOCUMENT + x for x in documents]
        first, second = (tokenizer.encode_many(texts, sentinels=True) for texts in parts)
        room = rerank.room_for_pair(tokenizer, limit)
        self.check_lengths(first.lengths + second.lengths, room, limit, where)
        inputs = list(rerank.pair_inputs(tokenizer, first, second, limit))
        options = self.batch_size, self.compiler_options
        return map_inputs(model, _scores, rerank.answer_ids(tokenizer), inputs, *options)


def _scores(
    model: Any, answers: tuple[int, int], inputs: jax.Array, segment_ids: jax.Array
) -> jax.Array:
    starts = jnp.full((len(inputs), 1), model.config.token_ids.start)
    hidden = model.hidden_states(inputs, starts, segment_ids, jnp.ones_like(starts), None)
    return for_host(rerank.relevance(model, hidden, jnp.array(answers))[:, 0])
