"""A language model with no encoder: an embedding, a causal stack and a head."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from tpuframe.generation.decoding import TokenIds
from tpuframe.layers import (
    Embed,
    LayerConfig,
    TransformerBlock,
    TransformerBlockSubmodules,
    decoding,
)
from tpuframe.layers.dense import matmul, weight_matrix
from tpuframe.layers.embed import check_inputs
from tpuframe.layers.kv_cache import Cursor
from tpuframe.parallel.sharding import constrain, whole_lengths

__all__ = ["DecoderOnly"]


@dataclasses.dataclass(frozen=True)
class _Config:
    vocab_size: int
    token_ids: TokenIds


class DecoderOnly(nnx.Module):
    """`generate` continues its inputs, which are ids or their [length, d_model] vectors."""

    continues_input = True

    def __init__(
        self,
        config: LayerConfig,
        spec: TransformerBlockSubmodules,
        *,
        vocab_size: int,
        eos_id: int = 1,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = _Config(vocab_size, TokenIds(eos=eos_id))
        self.embedding = Embed(config, vocab_size, rngs=rngs)
        self.decoder = TransformerBlock(config, submodules=spec, rngs=rngs)
        for layer in self.decoder.layers:
            if getattr(layer, "reads_memory", False):
                raise ValueError("there is no encoder to attend to; drop the cross attention.")
            if not getattr(getattr(layer, "self_attention", None), "causal", True):
                raise ValueError("each token would see the next; give attention causal=True.")
        shape = config.d_model, vocab_size
        values = nnx.initializers.lecun_normal()(rngs.params(), shape, jnp.float32)
        self.lm_head = weight_matrix(values, ("embed", "vocab"), config.execution)

    def __call__(
        self,
        input_ids: ArrayLike,
        segment_ids: ArrayLike | None = None,
        dropout_key: jax.Array | None = None,
        *,
        return_hidden_states: bool = False,
    ) -> Any:
        """Float32 logits for what follows each token, and if asked the stack's hidden states."""
        segments = None if segment_ids is None else jnp.asarray(segment_ids)
        x = self.encode(jnp.asarray(input_ids), segments)
        found = self.decoder(
            x, segments, dropout_key=dropout_key, return_hidden_states=return_hidden_states
        )
        return (self.logits(found[0]), found[1]) if return_hidden_states else self.logits(found)

    def embed(self, ids: jax.Array) -> jax.Array:
        return self.embedding(ids)

    def logits(self, hidden: jax.Array) -> jax.Array:
        logits = matmul(hidden, self.lm_head[...], self.decoder.config.execution, jnp.float32)
        return constrain(logits, "batch", "length", "vocab")

    def encode(self, inputs: jax.Array, segment_ids: jax.Array | None = None) -> jax.Array:
        """The inputs as vectors."""
        check_inputs("input_ids", inputs, segment_ids, self.decoder.config.d_model)
        return inputs if inputs.ndim == 3 else self.embed(inputs)

    def prefill(
        self, prompt: jax.Array, segment_ids: jax.Array, hypotheses: int, length: int
    ) -> tuple[Any, Any]:
        """Caches all of a prompt but its last token, which the first step reads."""
        last = jnp.maximum(jnp.count_nonzero(segment_ids, axis=1) - 1, 0)
        before = (jnp.arange(prompt.shape[1]) < last[:, None]).astype(jnp.int32)
        fixed, cache = decoding.prefill(self.decoder, prompt, before, hypotheses, length, True)
        return (fixed, prompt[jnp.arange(len(prompt)), last]), cache

    @whole_lengths()
    def decode_next(
        self, ids: jax.Array, memory: Any, cache: Any, cursor: Cursor
    ) -> tuple[jax.Array, Any]:
        fixed, last = memory
        x = jnp.where((cursor.position == 0)[:, None, None], last[:, None], self.embed(ids))
        hidden, cache = decoding.decode_next(self.decoder, x, fixed, cache, cursor, True)
        return self.logits(hidden), cache
